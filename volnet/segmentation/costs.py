"""What a dry run of `segment` reports, scaled up from a few small samples of the volume."""

import dataclasses
import math
import time
from collections.abc import Sequence

import numpy as np

from volnet.blocks.stages import Cost
from volnet.blocks.tiling import Tiling
from volnet.geometry import Box
from volnet.segmentation import budget
from volnet.segmentation.pieces import make_pieces
from volnet.segmentation.source import Source
from volnet.volumes import VolumeInfo, crop

_SAMPLE = (64, 128, 128)
# The seconds of the steps that a sample is too small to show, as measured on two cores of an AMD EPYC.
_PIECE_SECONDS, _CONTACT_SECONDS, _WRITTEN_BYTE_SECONDS = 1e-7, 3.3e-6, 6e-9
_BROKEN = 0.25  # the share of the voxels on a block's faces whose paths leave it, which each makes a piece


def _sampled(source: Source, box: Box, levels: Sequence[float]) -> np.ndarray:
    """For each voxel of a box: the seconds, stored bytes, fragments and contacts. No mask is applied."""
    fragments = source.fragments and crop(source.fragments, box)
    part = dataclasses.replace(source, first=crop(source.first, box), mask=None, fragments=fragments)
    start = time.perf_counter()
    data = part.read(part.box)
    records = [make_pieces(part, Tiling(part.box, box.shape), 0, data, level) for level in levels]
    stored = sum(array.nbytes for record in records for array in record.values())
    counts = (max(len(record.get(name, ())) for record in records) for name in ("sizes", "contacts_0"))
    return np.array([time.perf_counter() - start, stored, *counts]) / box.size


def estimate(
    source: Source,
    tiling: Tiling,
    written: Tiling,
    levels: Sequence[float],
    outputs: Sequence[VolumeInfo],
    saves_graph: bool,
    saved_rows: int | None,
) -> tuple[Cost, Cost, Cost]:
    """The costs of the stages "fragments", "graph" and "labels". `saved_rows` are those of `--graph`."""
    whole, settings = source.box, source.settings
    shape = np.minimum(_SAMPLE, whole.shape)
    boxes = [Box.of(shape, (np.subtract(whole.shape, shape) * at).astype(int)) for at in (0.5, 0.25, 0.75)]
    _sampled(source, boxes[0], levels)  # which loads or compiles the kernels
    samples = [_sampled(source, box, levels) for box in dict.fromkeys(boxes)]
    seconds, stored, fragments, contacts = np.mean(samples, axis=0) * whole.size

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
    voxel_bytes = [info.dtype.itemsize for info in outputs]
    return (
        Cost(
            seconds * read,
            budget.with_libraries(budget.block_bytes(source, tiling.block)),
            int(stored * pieces / fragments),
            len(tiling) * len(levels),
        ),
        Cost(
            len(levels) * (pieces * _PIECE_SECONDS + contacts * _CONTACT_SECONDS),
            budget.with_libraries(int(memory)),
            int(4 * pieces * len(outputs) + 80 * contacts * saves_graph),
            len(levels) + len(outputs) + saves_graph,
        ),
        Cost(
            whole.size * sum(voxel_bytes) * _WRITTEN_BYTE_SECONDS,
            budget.with_libraries(math.prod(written.block) * budget.WRITTEN_BYTES),
        ),
    )
