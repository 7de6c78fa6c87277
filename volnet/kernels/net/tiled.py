"""Winograd and Fourier convolution, tile by tile, and its weight gradient.

Both transform a group of tiles, do one small matrix product over the channels for each point, and
transform back. They differ only in their transforms: see `algorithms`.

Dilation is only a gap between a tile's voxels. With a gap of 2 and three outputs to a tile:

    output voxel   0 1 2 3 4 5 6 7 8 9
    its tile       0 1 0 1 0 1 2 3 2 3

A column is the tiles above one another in z. A thread walks down a group of columns together, keeping
their transformed slices in a ring, so that each slice is transformed once and stays in the cache.
"""

from typing import Any, NamedTuple

from volnet.kernels.net.activations import Finish, finish
from volnet.kernels.net.jobs import Driver, View, call, grid, helper, take
from volnet.kernels.net.products import Panels, multiply_packed, multiply_transposed

STREAM_AHEAD = 64  # floats to prefetch in the slices, which the transforms along z pass through in order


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


class Job(NamedTuple):
    tiling: Tiling
    source: Side
    target: Side  # the output, or its gradient
    channels: int  # of the source
    panels: Panels
    matrices: int  # for each (y, x, z) point: the transformed and packed filters, or each thread's sums
    matrix_step: int
    finish: Finish = Finish()


@helper
def _piece(tiling: Any, index: int) -> tuple[int, int, int, int]:
    """A piece of work: its first column, its number of columns, and its range of steps down them."""
    groups = -(-tiling.columns // tiling.group)
    first, step = index % groups * tiling.group, index // groups * tiling.run
    return first, min(tiling.group, tiling.columns - first), step, min(step + tiling.run, tiling.steps)


@helper
def _start(axis: Any, tile: int) -> int:
    return tile // axis.gap * axis.gap * axis.outputs + tile % axis.gap


@helper
def _corner(tiling: Any, column: int, depth: int) -> tuple[int, int, int, int]:
    """The first output voxel, as (n, z, y, x), of a column's slice number `depth`."""
    row, x = column // tiling.x.tiles, column % tiling.x.tiles
    plane, y = row // tiling.y.tiles, row % tiling.y.tiles
    n, z = plane // tiling.z.tiles, plane % tiling.z.tiles
    return n, z + depth * tiling.z.gap, _start(tiling.y, y), _start(tiling.x, x)


@helper
def _inside(start: int, count: int, gap: int, size: int) -> tuple[int, int]:
    """Of `count` voxels `gap` apart from `start` on, the range that lies in a volume of `size`."""
    if start >= 0 and start + (count - 1) * gap < size:
        return 0, count
    return max(-(start // gap), 0), min(-((start - size) // gap), count)


@helper
def _transform_slice(
    tiling: Any, side: Any, scratch: int, place: tuple[int, ...], size: tuple[int, int], target: int
) -> None:
    """Transform `size` voxels from `place` = (n, z, y, x) on, along y and x. Those outside count as 0."""
    (n, z, y, x), (rows, columns) = place, size
    view, floats = side.volume, side.floats
    source = grid(view, place, tiling.y.gap, tiling.x.gap)
    top, bottom = _inside(y, rows, tiling.y.gap, view.height)
    left, right = _inside(x, columns, tiling.x.gap, view.width)
    line, present = columns * floats, 0 <= z < view.depth
    if not present or bottom - top < rows or right - left < columns:
        tile = scratch + side.tile
        call(side.clear, (tile, rows * line))
        if present:
            first = n, z, y + top * tiling.y.gap, x + left * tiling.x.gap
            source, to = grid(view, first, tiling.y.gap, tiling.x.gap), tile + top * line + left * floats
            call(side.copy, (*source, to, line, floats, bottom - top, right - left, floats))
        source = tile, line, floats
    next_tile = view.x_step * (tiling.x.outputs if tiling.x.gap == 1 else 1)
    half, step, (start, row_step, column_step) = scratch + side.half, side.point_step, source
    call(side.along_y, (start, column_step, row_step, half, floats, line, columns, floats, 0, 0, next_tile))
    halves, points = (half, tiling.x.parts * line, floats), (target, tiling.x.points * step, step)
    call(side.along_x, (*halves, *points, tiling.lines, floats, line, 0, floats))


@helper
def _advance_ring(
    tiling: Any, side: Any, scratch: int, first: int, count: int, step: int, fresh: bool
) -> None:
    """Transform the input slices that this step needs, but for those that the last one left in the ring."""
    z, top = tiling.z, step * tiling.z.outputs
    for depth in range(top if fresh else top + z.inputs - z.outputs, top + z.inputs):
        slot = scratch + side.slices + depth % z.inputs * side.slice_step
        for column in range(count):
            n, z0, y0, x0 = _corner(tiling, first + column, depth)
            place = (n, z0 - z.pad, y0 - tiling.y.pad, x0 - tiling.x.pad)
            target = slot + column * side.floats
            _transform_slice(tiling, side, scratch, place, (tiling.y.inputs, tiling.x.inputs), target)


@helper
def _transform_in_z(tiling: Any, side: Any, scratch: int, index: int, count: int, first_slot: int) -> int:
    """Finish transforming one stack of the slices' points, and return where its points lie."""
    step = side.point_step
    slices, stack = scratch + side.slices + index * tiling.z.parts * step, scratch + side.stack
    if tiling.z.points == 1:
        return slices
    ends = slices, 0, side.slice_step, stack, 0, step
    call(side.along_z, (*ends, 1, count * side.floats, step, first_slot, STREAM_AHEAD))
    return stack


@helper
def _multiply_points(job: Any, scratch: int, count: int, first_slot: int) -> None:
    tiling, source, target = job.tiling, job.source, job.target
    for index in range(tiling.stacks):
        values = _transform_in_z(tiling, source, scratch, index, count, first_slot)
        slices = scratch + target.slices + index * tiling.z.parts * target.point_step
        stack = slices if tiling.z.points == 1 else scratch + target.stack
        for k in range(tiling.z.points):
            filters = job.matrices + (index * tiling.z.points + k) * job.matrix_step
            a, c = values + k * source.point_step, stack + k * target.point_step
            multiply_packed(job.panels, a, source.floats, 0, filters, c, count, job.channels)
        if tiling.z.points > 1:
            floats, step = count * target.floats, target.point_step
            ends = stack, 0, step, slices, 0, target.slice_step
            call(target.along_z, (*ends, 1, floats, step, 0, STREAM_AHEAD))


@helper
def _write_slice(job: Any, scratch: int, products: int, place: tuple[int, ...]) -> None:
    """Transform one slice of a tile back along x and y, and finish the voxels that lie in the output."""
    y, x, side = job.tiling.y, job.tiling.x, job.target
    rows = _inside(place[2], y.outputs, y.gap, side.volume.height)[1]
    columns = _inside(place[3], x.outputs, x.gap, side.volume.width)[1]
    half, tile, floats, line = scratch + side.half, scratch + side.tile, side.floats, x.outputs * side.floats
    points, halves = (products, x.points * side.point_step, side.point_step), (half, x.parts * line, floats)
    call(side.along_x, (*points, *halves, job.tiling.lines, floats, line, 0, floats))
    call(side.along_y, (half, 0, line, tile, 0, line, 1, columns * floats, 0, 0, 0))
    finish(job.finish, tile, line, place, (rows, columns), (y.gap, x.gap))


@Driver
def convolve(job: Any, worker: Any) -> None:
    tiling, target, scratch = job.tiling, job.target, worker.scratch
    while take(worker, tiling.pieces):
        first, count, start, stop = _piece(tiling, worker.item)
        for step in range(start, stop):
            top = step * tiling.z.outputs
            _advance_ring(tiling, job.source, scratch, first, count, step, step == start)
            _multiply_points(job, scratch, count, top % tiling.z.inputs)
            for depth in range(tiling.z.outputs):
                products = scratch + target.slices + depth * target.slice_step
                for column in range(count):
                    place = _corner(tiling, first + column, top + depth)
                    if place[1] < target.volume.depth:
                        _write_slice(job, scratch, products + column * target.floats, place)


@helper
def _accumulate_points(job: Any, scratch: int, count: int, first_slot: int, sums: int, add: int) -> None:
    tiling, source, target = job.tiling, job.source, job.target
    for index in range(tiling.stacks):
        values = _transform_in_z(tiling, source, scratch, index, count, first_slot)
        gradients = _transform_in_z(tiling, target, scratch, index, count, 0)
        for k in range(tiling.z.points):
            a, b = values + k * source.point_step, gradients + k * target.point_step
            c = sums + (index * tiling.z.points + k) * job.matrix_step
            multiply_transposed(
                job.panels, a, source.floats, 0, b, target.floats, c, job.channels, count, add
            )


@Driver
def weight_gradient(job: Any, worker: Any) -> None:
    """Each thread sums a fixed share of the pieces, so that the result repeats bit for bit."""
    tiling, target, scratch = job.tiling, job.target, worker.scratch
    sums = job.matrices + worker.thread * tiling.stacks * tiling.z.points * job.matrix_step
    size, add = (tiling.y.outputs, tiling.x.outputs), 0
    for index in range(worker.thread, tiling.pieces, worker.threads):
        first, count, start, stop = _piece(tiling, index)
        for step in range(start, stop):
            top = step * tiling.z.outputs
            _advance_ring(tiling, job.source, scratch, first, count, step, step == start)
            for depth in range(tiling.z.outputs):
                slot = scratch + target.slices + depth * target.slice_step
                for column in range(count):
                    place = _corner(tiling, first + column, top + depth)
                    _transform_slice(tiling, target, scratch, place, size, slot + column * target.floats)
            _accumulate_points(job, scratch, count, top % tiling.z.inputs, sums, add)
            add = 1


class Pass(NamedTuple):
    """From `outer` x `before` x `inner` elements to `outer` x `after` x `inner`."""

    routine: int
    outer: int
    before: int
    after: int
    inner: int
    source_part: int  # from a real part to its imaginary one, in elements; 0 on the side of the points
    target_part: int


class FilterTransform(NamedTuple):
    """Three passes over elements of `floats` floats, a `chunk` of the floats at a time."""

    source: int
    source_step: int
    target: int
    target_step: int
    floats: int
    chunk: int
    first: Pass
    second: Pass
    third: Pass


@helper
def _run_pass(how: Any, source: int, source_step: int, target: int, target_step: int, floats: int) -> None:
    along_source, along_target = how.inner * source_step, how.inner * target_step
    part_step = how.source_part * source_step + how.target_part * target_step
    for outer in range(how.outer):
        a, b = source + outer * how.before * along_source, target + outer * how.after * along_target
        ends = a, source_step, along_source, b, target_step, along_target
        call(how.routine, (*ends, how.inner, floats, part_step, 0, 0))


@Driver
def transform_filters(job: Any, worker: Any) -> None:
    step, once = job.chunk, worker.scratch
    twice = once + job.first.outer * job.first.after * job.first.inner * step
    while take(worker, -(-job.floats // step)):
        start = worker.item * step
        floats = min(step, job.floats - start)
        _run_pass(job.first, job.source + start, job.source_step, once, step, floats)
        _run_pass(job.second, once, step, twice, step, floats)
        _run_pass(job.third, twice, step, job.target + start, job.target_step, floats)
