"""The job that writes a project's labels: one task gives each fragment its id, and others paint blocks."""

import functools
import logging
import math
import time
from collections.abc import Callable, Sequence

import numpy as np

from volnet.files.recipe import Recipe
from volnet.geometry import Triple, triple
from volnet.jobs.job import Job
from volnet.jobs.stages import Cost, Stage, block_stage
from volnet.jobs.tiling import Tiling
from volnet.segmentation.budget import LIBRARY_BYTES
from volnet.volumes import Name, WriteOptions, open_volume
from volnet.volumes.cutting import piece_shape

_IDS = "ids.npy"
_BLOCK_BYTES = 32 << 20

log = logging.getLogger(__name__)


def open_job(
    fragments: str,
    output: Name,
    ids: Callable[[], np.ndarray],
    digest: str,
    protected: Sequence[Name | None],
    writing: WriteOptions,
    block: Triple | None,
    job: Job,
) -> list[Stage]:
    """`ids` gives the segment of each fragment, and `digest` stands for them."""
    volume = job.enter(open_volume(fragments))
    info, recipe = volume.info, Recipe("proofread", 1, {"fragments": volume, "answers": digest})
    labels = job.output(
        output, info.replace(chunks=None), recipe=recipe, protected=protected, options=writing, block=block
    )
    if job.finished:
        return []
    grain = triple(-(-np.array(info.chunks or 1) // job.grain) * job.grain)
    plan = job.plan(
        lambda: {"block": block or piece_shape(info.shape, info.voxel_bytes, grain, _BLOCK_BYTES)}
    )
    table = functools.cache(lambda: np.load(job.folder / _IDS, mmap_mode="r"))

    def save_ids(*_: object) -> None:
        with job.saving(_IDS) as file:
            np.save(file, ids().astype(info.dtype))

    def report() -> None:
        log.info("%s has %d segments.", labels.name, np.count_nonzero(np.bincount(table())[1:]))

    tiling = Tiling(info.box, triple(plan["block"]))
    painting = block_stage(
        "labels",
        "Writing labels",
        tiling,
        read=volume.read,
        compute=lambda box, block: table()[block],
        write=labels.write,
        cost=lambda: _cost(tiling, volume.read),
    )
    return [Stage("answers", "Applying answers", 1, compute=save_ids, after=report), painting]


def _cost(tiling: Tiling, read: Callable[..., np.ndarray]) -> Cost:
    """Looking a block up, and writing it, each take about as long as reading it."""
    started = time.perf_counter()
    block = read(tiling[len(tiling) // 2])
    seconds = 3 * (time.perf_counter() - started) * tiling.box.size / block.size
    return Cost(seconds, LIBRARY_BYTES + 8 * math.prod(tiling.block) * block.itemsize)
