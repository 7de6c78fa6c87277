"""Choose the blocks: the least work that fits in memory, with one patch size for all.

Work is wasted on context, which larger blocks spread more thinly, and on the overhang of the last block
along each axis, which blocks of equal size avoid:

    region  |------------------|
    largest |-------|-------|-------|
    even    |------|------|------|
"""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple, format_shape, triple
from volnet.inference.layout import Layout
from volnet.jobs.tiling import Tiling
from volnet.machine import format_bytes
from volnet.spec.edges import Conv, Weighted
from volnet.spec.graph import Graph

# Work is counted in multiplications. These are rough equivalents in time.
_WORK_PER_VALUE = 30
_WORK_PER_NODE = 2e7
# A smaller block that costs no more than this share extra is the better one: it spares memory, lets
# reading and writing overlap the work, and loses less to a kill.
_NEAR_ENOUGH = 0.02
_SIZES_PER_AXIS = 64
_LONGEST_BLOCK = 1 << 14
MOST_VALUES = 1 << 31
"""Many GPU kernels index a tensor with 32 bits. Planned blocks leave half of that for padded copies."""


@dataclass(frozen=True)
class Plan:
    """Blocks of the first output, and the size of the patch that the net computes for each."""

    tiling: Tiling
    patch: Triple

    def to_json(self) -> dict[str, Any]:
        box = self.tiling.box
        return {"start": box.start, "stop": box.stop, "block": self.tiling.block, "patch": self.patch}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Plan":
        start, stop, block, patch = (triple(stored[key]) for key in ("start", "stop", "block", "patch"))
        return cls(Tiling(Box(start, stop), block), patch)


def given_plan(layout: Layout, block: Triple) -> Plan:
    """Blocks of a given size, rounded up to the pooling grid and the grain."""
    box = _tiled_box(layout)
    sizes = [-(-size // step) * step for size, step in zip(block, layout.step, strict=True)]
    # The box may start a little before the region, which must not add a block to one that spans it.
    spans = [size >= wanted for size, wanted in zip(sizes, layout.region.shape, strict=True)]
    return _plan(layout, box, triple(box.shape[axis] if spans[axis] else sizes[axis] for axis in range(3)))


def best_plan(
    layout: Layout, memory: int, needs: Callable[[Plan], int], workers: int = 1, *, or_least: bool = False
) -> Plan:
    """The quickest plan among those whose `needs`, in bytes, are within `memory`."""
    box = _tiled_box(layout)
    blocks, work = _worthwhile_blocks(layout, box, workers)

    def plan(index: int) -> Plan:
        return _plan(layout, box, triple(blocks[index]))

    if (least := needs(plan(0))) > memory:
        if or_least:
            return plan(0)
        raise InputError(
            f"{format_bytes(memory)} of memory is too little for this net: its smallest block"
            f"{' of whole chunks' if layout.grain else ''}, {format_shape(blocks[0].tolist())}, needs "
            f"{format_bytes(least)}. Give a larger --memory"
            f"{', or smaller --chunks or --zarr-shards' if layout.grain else ''}."
        )

    def too_large(index: int) -> bool:
        tried = plan(index)
        return 2 * largest_tensor(layout.graph, tried.patch) > MOST_VALUES or needs(tried) > memory

    # Bisection ends just past a plan that it saw fit, even where needs do not quite rise with size.
    largest = bisect.bisect_left(range(len(blocks)), True, lo=1, key=too_large) - 1
    near = np.flatnonzero(work[: largest + 1] <= work[largest] * (1 + _NEAR_ENOUGH))
    return plan(next(index for index in near.tolist() if not index or not too_large(index)))


def largest_tensor(graph: Graph, patch: Triple) -> int:
    return max(map(math.prod, graph.shapes(graph.patches.input_sizes(patch)).values()))


def block_work(graph: Graph, patch: Triple) -> float:
    """The multiplications of one pass, or their equivalent in time."""
    shapes = graph.shapes(graph.patches.input_sizes(patch))
    return sum(
        _WORK_PER_NODE + _work_per_voxel(graph, node) * math.prod(shapes[node][1:]) for node in graph.nodes
    )


def _plan(layout: Layout, box: Box, block: Triple) -> Plan:
    return Plan(Tiling(box, block), layout.patch_size(Box.of(block, box.start)))


def _tiled_box(layout: Layout) -> Box:
    """The region, from the first voxel that its first patch gives anyway. Then no patch starts with waste."""
    region, patches = layout.region, layout.graph.patches
    if layout.grain:  # whole chunks matter more
        return region
    start, anchor = list(region.start), patches.cover(region).start
    for back in range(1, max(patches.step)):
        moved = patches.cover(region.grow(back, 0)).start
        start = [
            region.start[axis] - back if moved[axis] == anchor[axis] else start[axis] for axis in range(3)
        ]
    return Box(triple(start), region.stop)


def _worthwhile_blocks(layout: Layout, box: Box, workers: int) -> tuple[np.ndarray, np.ndarray]:
    """Block shapes from small to large, each less work for a worker than all before it, and that work."""
    graph = layout.graph
    sizes = [_even_sizes(length, step) for length, step in zip(box.shape, layout.step, strict=True)]
    firsts = [_input_lengths(layout, box, axis, sizes[axis]) for axis in range(3)]
    grid = [len(each) for each in sizes]
    bulk, work = np.zeros(grid), np.full(grid, len(graph.nodes) * _WORK_PER_NODE)
    for name, node in graph.nodes.items():
        lengths = zip(graph.fit.lengths[name], firsts, strict=True)
        voxels = math.prod(
            np.ix_(*(float(each.slope) * first + float(each.extra) for each, first in lengths))
        )
        bulk += node.channels * voxels
        work += _work_per_voxel(graph, name) * voxels
    counts = math.prod(np.ix_(*(-(-length // each) for length, each in zip(box.shape, sizes, strict=True))))
    work *= np.ceil(counts / workers)
    order = np.lexsort((work.ravel(), bulk.ravel()))
    ranked = work.ravel()[order]
    better = np.r_[True, ranked[1:] < np.minimum.accumulate(ranked)[:-1]]
    picks = np.unravel_index(order[better], grid)
    return np.stack([each[pick] for each, pick in zip(sizes, picks, strict=True)], 1), ranked[better]


def _even_sizes(length: int, step: int) -> np.ndarray:
    """Block lengths on the pooling grid that split `length` about evenly. Any length serves one block."""
    counts = np.ceil(length / np.geomspace(step, max(min(length, _LONGEST_BLOCK), step), _SIZES_PER_AXIS))
    return np.unique(np.minimum(np.ceil(length / counts / step).astype(int) * step, length))


def _input_lengths(layout: Layout, box: Box, axis: int, sizes: np.ndarray) -> np.ndarray:
    """The first input's length along an axis, for blocks of these lengths."""
    patches = layout.graph.patches
    long = patches.round_up(box.shape)[axis] * patches.step[axis]
    margin = layout.patch_size(Box.of((long,) * 3, box.start))[axis] - long
    lengths = np.where(sizes == box.shape[axis], layout.patch_size(box)[axis], sizes + margin)
    beyond = np.maximum(lengths - patches.smallest[axis], 0)
    return layout.graph.fit.smallest[axis] + beyond * float(patches.scale(layout.graph.outputs[0])[axis])


def _work_per_voxel(graph: Graph, node: str) -> float:
    work = float(_WORK_PER_VALUE * graph.nodes[node].channels)
    for name in graph.into(node):
        if isinstance(edge := graph.edges[name], Weighted):
            strides = math.prod(window.stride for window in graph.windows[name])
            work += math.prod(graph.weight_shape(name)) / (1 if isinstance(edge, Conv) else strides)
    return work
