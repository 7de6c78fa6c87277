"""Where a tiled convolution's tiles lie, and how one slice of a tile is transformed.

Dilation is only a gap between a tile's voxels. With a gap of 2 and three outputs to a tile:

    output voxel   0 1 2 3 4 5 6 7 8 9
    its tile       0 1 0 1 0 1 2 3 2 3

A column is the tiles above one another in z. A thread walks down a group of columns together, keeping
their transformed slices in a ring, so that each slice is transformed once and stays in the cache.
"""

from typing import Any, NamedTuple

from volnet.kernels.net.jobs import View, helper, voxel
from volnet.kernels.net.routines import call

STREAM_AHEAD = (
    64  # floats to prefetch ahead in the slices, which the transforms along z pass through in order
)


class Axis(NamedTuple):
    inputs: int  # a tile's voxels before the convolution,
    points: int  # its numbers once transformed,
    outputs: int  # and its voxels after
    parts: int  # 2 where it transforms complex numbers
    gap: int
    pad: int  # zeros in front of the input
    tiles: int  # along y and x; along z, the columns that interleave


class Tiling(NamedTuple):
    z: Axis
    y: Axis
    x: Axis
    lines: int  # along x, once a slice is transformed along y
    stacks: int  # along z, once it is transformed along x too
    columns: int
    steps: int  # tiles in a column
    group: int  # columns worked on together
    run: int  # tiles of a column in one piece of work
    pieces: int


class Side(NamedTuple):
    """The input or the output of a convolution, and the scratch memory that its tiles pass through."""

    volume: View
    floats: int  # channels, in whole vectors
    along_z: int  # transform routines
    along_y: int
    along_x: int
    point_step: int  # between points, each of which holds all of a group's columns
    slice_step: int
    slices: int  # offsets into a thread's scratch: slices transformed in y and x,
    stack: int  # one stack of their points, transformed in z as well,
    half: int  # one slice of a tile, transformed in y only,
    tile: int  # and one not transformed at all
    copy: int  # copy_rectangle
    clear: int


@helper
def piece(tiling: Any, index: int) -> tuple[int, int, int, int]:
    """A piece of work: its first column, its number of columns, and its range of steps down them."""
    groups = -(-tiling.columns // tiling.group)
    first, step = index % groups * tiling.group, index // groups * tiling.run
    return first, min(tiling.group, tiling.columns - first), step, min(step + tiling.run, tiling.steps)


@helper
def _start(axis: Any, tile: int) -> int:
    return tile // axis.gap * axis.gap * axis.outputs + tile % axis.gap


@helper
def corner(tiling: Any, column: int, depth: int) -> tuple[int, int, int, int]:
    """The first output voxel, as (n, z, y, x), of a column's slice number `depth`."""
    row, x = column // tiling.x.tiles, column % tiling.x.tiles
    plane, y = row // tiling.y.tiles, row % tiling.y.tiles
    n, z = plane // tiling.z.tiles, plane % tiling.z.tiles
    return n, z + depth * tiling.z.gap, _start(tiling.y, y), _start(tiling.x, x)


@helper
def inside(start: int, count: int, gap: int, size: int) -> tuple[int, int]:
    """Of `count` voxels `gap` apart from `start` on, the range that lies in a volume of `size`."""
    if start >= 0 and start + (count - 1) * gap < size:
        return 0, count
    return max(-(start // gap), 0), min(-((start - size) // gap), count)


@helper
def transform_slice(
    tiling: Any, side: Any, scratch: int, place: tuple[int, ...], rows: int, columns: int, target: int
) -> None:
    """Transform the voxels from `place` = (n, z, y, x) on, along y and x. Those outside count as 0."""
    n, z, y, x = place
    view, floats = side.volume, side.floats
    source, row_step, column_step = (
        voxel(view, n, z, y, x),
        view.y_step * tiling.y.gap,
        view.x_step * tiling.x.gap,
    )
    top, bottom = inside(y, rows, tiling.y.gap, view.height)
    left, right = inside(x, columns, tiling.x.gap, view.width)
    line, present = columns * floats, 0 <= z < view.depth
    if not present or bottom - top < rows or right - left < columns:
        tile = scratch + side.tile
        call(side.clear, (tile, rows * line))
        if present:
            first, to = source + top * row_step + left * column_step, tile + top * line + left * floats
            call(side.copy, (first, row_step, column_step, to, line, bottom - top, right - left, floats))
        source, row_step, column_step = tile, line, floats
    next_tile = view.x_step * (tiling.x.outputs if tiling.x.gap == 1 else 1)
    half, step, lines = scratch + side.half, side.point_step, tiling.lines
    call(side.along_y, (source, row_step, column_step, half, line, floats, columns, floats, 0, 0, next_tile))
    half_line, point_line = tiling.x.parts * line, tiling.x.points * step
    call(side.along_x, (half, floats, half_line, target, step, point_line, lines, floats, line, 0, floats))


@helper
def advance_ring(
    tiling: Any, side: Any, scratch: int, first: int, count: int, step: int, fresh: bool
) -> None:
    """Transform the input slices that this step needs, but for those that the last one left in the ring."""
    z, top = tiling.z, step * tiling.z.outputs
    for depth in range(top if fresh else top + z.inputs - z.outputs, top + z.inputs):
        slot = scratch + side.slices + depth % z.inputs * side.slice_step
        for column in range(count):
            n, z0, y0, x0 = corner(tiling, first + column, depth)
            place = (n, z0 - z.pad, y0 - tiling.y.pad, x0 - tiling.x.pad)
            target = slot + column * side.floats
            transform_slice(tiling, side, scratch, place, tiling.y.inputs, tiling.x.inputs, target)


@helper
def transform_in_z(tiling: Any, side: Any, scratch: int, index: int, count: int, first_slot: int) -> int:
    """Finish transforming one stack of the slices' points, and return where its points lie."""
    step = side.point_step
    slices, stack = scratch + side.slices + index * tiling.z.parts * step, scratch + side.stack
    if tiling.z.points == 1:
        return slices
    call(
        side.along_z,
        (slices, side.slice_step, 0, stack, step, 0, 1, count * side.floats, step, first_slot, STREAM_AHEAD),
    )
    return stack
