"""What a dry run of `segment` reports, scaled up from a few small samples of the volume."""

import dataclasses
import math
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from volnet.geometry import Box
from volnet.jobs.stages import Cost
from volnet.jobs.tiling import Tiling
from volnet.segmentation import budget
from volnet.segmentation.blockwise import block_cuts, whole_graph
from volnet.segmentation.joining import Records, join
from volnet.segmentation.pieces import make_pieces
from volnet.segmentation.source import Source
from volnet.volumes import Output, crop, write_volume
from volnet.volumes.names import SUFFIXES

_SAMPLE = (64, 128, 128)
_BROKEN = 0.25  # the share of the voxels on a block's faces whose paths leave it, which each makes a piece


def _sampled(
    source: Source,
    box: Box,
    levels: Mapping[float, list[float]],
    outputs: Sequence[Output],
    saves_graph: bool,
) -> np.ndarray:
    """For each voxel of a box: the seconds of the three stages, and the stored bytes, fragments and contacts.

    No mask is applied.
    """
    fragments = source.fragments and crop(source.fragments, box)
    part = dataclasses.replace(source, first=crop(source.first, box), mask=None, fragments=fragments)
    tiling, times = Tiling(part.box, box.shape), [time.perf_counter()]
    with tempfile.TemporaryDirectory(prefix="volnet-") as folder:
        data = part.read(part.box)
        records = [make_pieces(part, tiling, 0, data, level) for level in levels]
        paths = [Path(folder, f"{index}.npz") for index in range(len(records))]
        for path, record in zip(paths, records, strict=True):
            np.savez(path, **record)  # type: ignore[arg-type]
        times.append(time.perf_counter())
        for path, served in zip(paths, levels.values(), strict=True):
            joined = join(part, Records(tiling, [path].__getitem__), budget.Room(None, ""))
            graph = whole_graph(joined, part.settings) if saves_graph else None
            cuts = list(block_cuts(joined, served, part.settings, graph))
        times.append(time.perf_counter())
        ids = joined.ids if not cuts or cuts[0].ids is None else cuts[0].ids[joined.ids]
        painting = 0.0
        for index, output in enumerate(outputs):
            started = time.perf_counter()
            labels = joined.records.read(part.box, joined.starts, ids, output.info.dtype)
            painting += (
                time.perf_counter() - started + _seconds_to_write(labels, output, Path(folder, f"{index}"))
            )
    stored = sum(array.nbytes for record in records for array in record.values())
    counts = (max(len(record.get(name, ())) for record in records) for name in ("sizes", "contacts_0"))
    return np.array([*np.diff(times), painting, stored, *counts]) / box.size


def _seconds_to_write(labels: np.ndarray, like: Output, stem: Path) -> float:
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
    outputs: Sequence[Output],
    saves_graph: bool,
    saved_rows: int | None,
) -> tuple[Cost, Cost, Cost]:
    """The costs of the stages "fragments", "graph" and "labels". `saved_rows` are those of `--graph`."""
    whole, settings = source.box, source.settings
    shape = np.minimum(_SAMPLE, whole.shape)
    boxes = [Box.of(shape, (np.subtract(whole.shape, shape) * at).astype(int)) for at in (0.5, 0.25, 0.75)]
    # The first loads or compiles the kernels, and does not count.
    samples = [
        _sampled(source, box, levels, outputs, saves_graph) for box in (boxes[0], *dict.fromkeys(boxes))
    ]
    labelling, merging, painting, stored, fragments, contacts = np.mean(samples[1:], axis=0) * whole.size
    # Sorting and the queue of merges take n log n.
    merging *= math.log(contacts + 2) / math.log(contacts * boxes[0].size / whole.size + 2)

    cuts = np.subtract(tiling.counts, 1) / whole.shape  # the faces along each axis, for each voxel
    read = math.prod(1 + cuts * (np.add(*source.halo) + 2 * np.array(source.context)))
    climbs = settings.method in ("agglomerate", "watershed") and not source.fragments
    pieces = fragments + 2 * cuts.sum() * whole.size * _BROKEN * climbs
    narrow = whole.size < 2**32  # about where the edges of all contacts outgrow 32 bits
    each = budget.contact_bytes(settings, narrow=narrow, kept=saves_graph)
    graph = budget.graph_bytes(fragments, pieces, contacts, each)
    if saved_rows is not None:
        contacts, graph = saved_rows, budget.saved_graph_bytes(fragments, pieces, saved_rows)
    memory = max(pieces * budget.PIECE_BYTES, graph)
    return (
        Cost(
            labelling * read,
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
        Cost(
            painting,
            budget.with_libraries(math.prod(written.block) * budget.WRITTEN_BYTES),
        ),
    )
