"""Winograd and Fourier convolution, tile by tile, and its weight gradient.

Both transform a group of tiles, do one small matrix product over the channels for each point, and
transform back. They differ only in their transforms: see `algorithms`.

Dilation is only a gap between a tile's voxels. With a gap of 2 and three outputs to a tile:

    output voxel   0 1 2 3 4 5 6 7 8 9
    its tile       0 1 0 1 0 1 2 3 2 3

A column is the tiles above one another in z. A thread walks down a group of columns together, keeping
their transformed slices in a ring, so that each slice is transformed once and stays in the cache. The
results take the places of the slices that are no longer needed.
"""

from typing import NamedTuple

from volnet.kernels.net.filters import Passes, transform_chunk
from volnet.kernels.net.finish import Finish
from volnet.kernels.net.jobs import View, parallel
from volnet.kernels.net.vectors import Code, Int, Pointer


class Tiling(NamedTuple):
    corners: int  # a table of each column's first output voxel: n, z, y, x
    columns: int
    group: int  # columns worked on together
    steps: int  # tiles in a column
    bounds: int  # a table of each piece's first step, counted through one group after the other
    z_gap: int
    y_gap: int
    x_gap: int
    inputs: int  # along z: a tile's voxels before the convolution,
    points: int  # its numbers once transformed,
    outputs: int  # and its voxels after
    parts: int  # 2 where the slices are complex
    stacks: int  # the points of a slice
    half: int  # an offset into a thread's scratch, for the routines of `tiles`


class Side(NamedTuple):
    """How a volume's tiles pass through a thread's scratch memory."""

    along_yx: int = 0  # routines
    along_z: int = 0
    floats: int = 0  # channels, in whole vectors
    slices: int = 0  # where they lie once transformed in y and x, by point, slice and column
    point_step: int = 0
    slice_step: int = 0
    stack: int = 0  # where one of their points lies once transformed in z as well
    stack_step: int = 0
    z_pad: int = 0  # zeros in front of the volume
    y_pad: int = 0
    x_pad: int = 0


class Convolving(NamedTuple):
    side: Side = Side()  # of the outputs
    multiply: int = 0
    filter_step: int = 0
    pace: int = 0


class Summing(NamedTuple):
    """For the weights' gradient."""

    side: Side = Side()  # of the outputs' gradient
    accumulate: int = 0
    passes: Passes = Passes()
    sums: int = 0  # offsets into a thread's scratch
    spare: int = 0


class _Group:
    """The steps of the algorithm, for a group of columns."""

    def __init__(self, code: Code, tiling: Tiling, scratch: Pointer, number: Int) -> None:
        self.code, self.tiling, self.scratch = code, tiling, scratch
        self.corners = tiling.corners + 8 * number * tiling.group  # four integers take the room of 8 floats
        self.count = code.min(tiling.group, tiling.columns - number * tiling.group)

    def slices(self, side: Side, depth: Int, place: Int, *arguments: object) -> None:
        """Move slice number `depth` of each column between the volume and a place in the ring."""
        tiling = self.tiling
        shift = (depth * tiling.z_gap - side.z_pad, 0 - side.y_pad, 0 - side.x_pad)
        gaps = (tiling.y_gap, tiling.x_gap)
        points, half = self.scratch + (side.slices + place * side.slice_step), self.scratch + tiling.half
        slices = self.corners, self.count, shift, gaps, side.floats, points, side.point_step, half
        self.code.call(side.along_yx, slices, *arguments)

    def _ring(self, side: Side, stack: Int) -> Int:
        return side.slices + stack * self.tiling.parts * side.point_step

    def stack(self, side: Side, stack: Int) -> tuple[Pointer, int]:
        """Where a stack's points lie. A single point needs no transform, and stays where it is."""
        start = self.code.choose(self.tiling.points > 1, side.stack, self._ring(side, stack))
        return self.scratch + start, side.stack_step

    def transform_in_z(self, side: Side, stack: Int, first: Int | int) -> None:
        ring = self.scratch + self._ring(side, stack), side.slice_step, side.point_step, first
        with self.code.when(self.tiling.points > 1):
            points = self.scratch + side.stack, side.stack_step
            self.code.call(side.along_z, ring, points, self.count * side.floats)


@parallel
def convolve(
    code: Code,
    outputs: bool,
    weights: bool,
    piece: Int,
    scratch: Pointer,
    tiling: Tiling,
    side: Side,
    convolving: Convolving,
    summing: Summing,
    source: View,
    gradient: View,
    finish: Finish,
    zeros: Int,
    filters: Pointer,
    shares: Pointer,
) -> None:
    """The convolution's `outputs`, the gradient of its `weights`, or both from one transform of the source.

    Each piece writes its own share of that gradient, so the result repeats bit for bit.
    """
    finish, sums, passes = finish.begin(code, piece), scratch + summing.sums, summing.passes
    start, stop = (code.pointer(tiling.bounds).entry(piece + i) for i in range(2))
    with code.range(stop, start=start) as index:
        group, step = _Group(code, tiling, scratch, index // tiling.steps), index % tiling.steps
        top, sizes = step * tiling.outputs, (tiling.points, group.count)
        first, fresh = top % tiling.inputs, code.min(step, index - start) < 1
        with code.when(fresh), code.range(top + tiling.inputs, start=top) as depth:
            group.slices(side, depth, depth % tiling.inputs, source, zeros)
        if weights:
            with code.range(tiling.outputs) as place:
                group.slices(summing.side, top + place, place, gradient, zeros)
        with code.range(tiling.stacks) as stack:
            group.transform_in_z(side, stack, first)
            values, point = group.stack(side, stack), stack * tiling.points
            if outputs:
                matrices = filters + point * convolving.filter_step, convolving.filter_step
                results = group.stack(convolving.side, stack)
                code.call(convolving.multiply, values, matrices, results, sizes, convolving.pace)
            if weights:
                group.transform_in_z(summing.side, stack, 0)
                matrices = sums + point * passes.point_step, passes.point_step
                code.call(
                    summing.accumulate,
                    values,
                    group.stack(summing.side, stack),
                    matrices,
                    sizes,
                    index - start,
                )
            if outputs:
                group.transform_in_z(convolving.side, stack, first)
        with code.range(top + tiling.outputs, start=top) as depth:
            if outputs:
                group.slices(convolving.side, depth, depth % tiling.inputs, finish)
            with code.when((step + 1 < tiling.steps) & (index + 1 < stop)):
                group.slices(side, depth + tiling.inputs, depth % tiling.inputs, source, zeros)
    if weights:
        share = shares + piece * passes.y.values * passes.y.inner * passes.floats
        with code.range(passes.floats, step=passes.chunk) as chunk:
            ends = (share + chunk, passes.floats), sums + chunk
            transform_chunk(code, passes, *ends, scratch + summing.spare, passes.floats - chunk, back=True)
