"""What a dry run of `segment` reports, scaled up from a few small samples of the volume."""

import dataclasses
import math
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from volnet.geometry import Box
from volnet.jobs.copying import write_volume
from volnet.jobs.executors.local import run_stage
from volnet.jobs.job import TemporaryJob
from volnet.jobs.stages import Cost
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import VolumeOutput
from volnet.segmentation import budget
from volnet.segmentation.cuts import cut, labelling
from volnet.segmentation.joining import Records, join
from volnet.segmentation.source import Source
from volnet.volumes.names import SUFFIXES

_SAMPLE = (64, 128, 128)


def _sampled(
    part: Source, levels: Mapping[float, list[float]], outputs: Sequence[VolumeOutput], saves_graph: bool
) -> np.ndarray:
    """For each voxel: the seconds of the three stages, and the stored bytes, fragments and contacts."""
    tiling, times, method = Tiling(part.box, part.box.shape), [time.perf_counter()], part.method
    with TemporaryJob() as job:
        run_stage(labelling(job, part, tiling, list(levels)))
        times.append(time.perf_counter())
        for level, served in levels.items():
            joined = join(part, Records(job, tiling, level), budget.MemoryLimit(None, ""))
            cuts = list(cut(joined, served, method, method.merge(joined, None) if saves_graph else None))
        times.append(time.perf_counter())
        painting = 0.0
        for index, output in enumerate(outputs):
            started = time.perf_counter()
            labels = (cuts[0].labels() if cuts else joined.read(part.box)).astype(output.info.dtype)
            painting += (
                time.perf_counter() - started + _seconds_to_write(labels, output, job.folder / f"{index}")
            )
        records = [dict(record) for level in levels for _, record in Records(job, tiling, level).each("")]
    stored = sum(array.nbytes for record in records for array in record.values())
    counts = (max(len(record.get(name, ())) for record in records) for name in ("sizes", "contacts_0"))
    return np.array([*np.diff(times), painting, stored, *counts]) / part.box.size


def _seconds_to_write(labels: np.ndarray, like: VolumeOutput, stem: Path) -> float:
    """In the format of an output, without the time that any file takes, however small."""
    seconds: list[float] = []
    for array in (labels[:1, :1, :1], labels):
        started = time.perf_counter()
        write_volume(f"{stem}-{len(seconds)}{SUFFIXES.get(like.format, SUFFIXES['tiff'])[0]}", array)
        seconds.append(time.perf_counter() - started)
    return max(seconds[1] - seconds[0], 0)


def estimate(
    source: Source,
    tiling: Tiling,
    written: Tiling,
    levels: Mapping[float, list[float]],
    outputs: Sequence[VolumeOutput],
    saves_graph: bool,
    saved_rows: int | None,
) -> tuple[Cost, Cost, Cost]:
    """The costs of the stages "fragments", "graph" and "labels". `saved_rows` are those of `--graph`."""
    whole, unmasked = source.box, dataclasses.replace(source, mask=None)
    shape = np.minimum(_SAMPLE, whole.shape)
    boxes = [Box.of(shape, (np.subtract(whole.shape, shape) * at).astype(int)) for at in (0.5, 0.25, 0.75)]
    # The first loads or compiles the kernels, and does not count.
    parts = map(unmasked.cropped, (boxes[0], *dict.fromkeys(boxes)))
    samples = [_sampled(part, levels, outputs, saves_graph) for part in parts]
    seconds, merging, painting, stored, fragments, contacts = np.mean(samples[1:], axis=0) * whole.size
    # Sorting and the queue of merges take n log n.
    merging *= math.log(contacts + 2) / math.log(contacts * boxes[0].size / whole.size + 2)

    cuts = np.subtract(tiling.counts, 1) / whole.shape  # the faces along each axis, for each voxel
    read = math.prod(1 + cuts * source.margin)
    pieces = fragments + 2 * cuts.sum() * whole.size * source.method.split_faces * (not source.fragments)
    narrow = whole.size < 2**32  # about where the edges of all contacts outgrow 32 bits
    each = budget.contact_bytes(source.method, narrow=narrow, saved=saves_graph)
    graph = budget.graph_bytes(fragments, pieces, contacts, each)
    if saved_rows is not None:
        contacts, graph = saved_rows, budget.saved_graph_bytes(fragments, pieces, saved_rows)
    memory = max(pieces * budget.PIECE_BYTES, graph)
    return (
        Cost(
            seconds * read,
            budget.with_libraries(budget.block_bytes(source, tiling.block)),
            int(stored * pieces / fragments),
            len(tiling) * len(levels),
        ),
        Cost(
            merging,
            budget.with_libraries(int(memory)),
            int(4 * pieces * len(outputs) + 80 * contacts * saves_graph),
            len(levels) + len(outputs) + saves_graph,
        ),
        Cost(painting, budget.with_libraries(math.prod(written.block) * budget.WRITTEN_BYTES)),
    )
