"""Winograd and Fourier convolution, tile by tile, and its weight gradient.

Both transform a group of tiles, do one small matrix product over the channels for each point, and
transform back. They differ only in their transforms: see `algorithms`.
"""

from typing import Any, NamedTuple

from volnet.kernels.net.activations import Finish, finish
from volnet.kernels.net.jobs import Driver, helper, take
from volnet.kernels.net.products import Panels, multiply_packed, multiply_transposed
from volnet.kernels.net.routines import call
from volnet.kernels.net.tiles import (
    STREAM_AHEAD,
    Side,
    Tiling,
    advance_ring,
    corner,
    inside,
    piece,
    transform_in_z,
    transform_slice,
)


class Convolution(NamedTuple):
    tiling: Tiling
    source: Side
    target: Side
    channels: int  # of the source
    panels: Panels
    filters: int  # transformed: (y, x, z) points, each a packed matrix
    filter_step: int
    finish: Finish


class WeightGradient(NamedTuple):
    tiling: Tiling
    source: Side
    target: Side  # the gradient of the output
    channels: int
    panels: Panels
    sums: int  # for each thread: (y, x, z) points, each a matrix
    sum_step: int


@helper
def _multiply_points(job: Any, scratch: int, count: int, first_slot: int) -> None:
    tiling, source, target = job.tiling, job.source, job.target
    for index in range(tiling.stacks):
        values = transform_in_z(tiling, source, scratch, index, count, first_slot)
        slices = scratch + target.slices + index * tiling.z.parts * target.point_step
        stack = slices if tiling.z.points == 1 else scratch + target.stack
        for k in range(tiling.z.points):
            filters = job.filters + (index * tiling.z.points + k) * job.filter_step
            a, c = values + k * source.point_step, stack + k * target.point_step
            multiply_packed(job.panels, a, source.floats, 0, filters, c, count, job.channels)
        if tiling.z.points > 1:
            floats, step = count * target.floats, target.point_step
            call(
                target.along_z,
                (stack, step, 0, slices, target.slice_step, 0, 1, floats, step, 0, STREAM_AHEAD),
            )


@helper
def _write_slice(job: Any, scratch: int, products: int, place: tuple[int, ...]) -> None:
    """Transform one slice of a tile back along x and y, and finish the voxels that lie in the output."""
    y, x, side = job.tiling.y, job.tiling.x, job.target
    rows = inside(place[2], y.outputs, y.gap, side.volume.height)[1]
    columns = inside(place[3], x.outputs, x.gap, side.volume.width)[1]
    half, tile, floats, line = scratch + side.half, scratch + side.tile, side.floats, x.outputs * side.floats
    step, lines = side.point_step, job.tiling.lines
    call(
        side.along_x,
        (products, step, x.points * step, half, floats, x.parts * line, lines, floats, line, 0, floats),
    )
    call(side.along_y, (half, line, 0, tile, line, 0, 1, columns * floats, 0, 0, 0))
    finish(job.finish, tile, line, place, (rows, columns), (y.gap, x.gap))


@Driver
def convolve(job: Any, worker: Any) -> None:
    tiling, target, scratch = job.tiling, job.target, worker.scratch
    while take(worker, tiling.pieces):
        first, count, start, stop = piece(tiling, worker.item)
        for step in range(start, stop):
            top = step * tiling.z.outputs
            advance_ring(tiling, job.source, scratch, first, count, step, step == start)
            _multiply_points(job, scratch, count, top % tiling.z.inputs)
            for depth in range(tiling.z.outputs):
                products = scratch + target.slices + depth * target.slice_step
                for column in range(count):
                    place = corner(tiling, first + column, top + depth)
                    if place[1] < target.volume.depth:
                        _write_slice(job, scratch, products + column * target.floats, place)


@helper
def _accumulate_points(job: Any, scratch: int, count: int, first_slot: int, sums: int, add: int) -> None:
    tiling, source, target = job.tiling, job.source, job.target
    for index in range(tiling.stacks):
        values = transform_in_z(tiling, source, scratch, index, count, first_slot)
        gradients = transform_in_z(tiling, target, scratch, index, count, 0)
        for k in range(tiling.z.points):
            a, b = values + k * source.point_step, gradients + k * target.point_step
            c = sums + (index * tiling.z.points + k) * job.sum_step
            multiply_transposed(
                job.panels, a, source.floats, 0, b, target.floats, c, job.channels, count, add
            )


@Driver
def weight_gradient(job: Any, worker: Any) -> None:
    """Each thread sums a fixed share of the pieces, so that the result repeats bit for bit."""
    tiling, target, scratch = job.tiling, job.target, worker.scratch
    sums = job.sums + worker.thread * tiling.stacks * tiling.z.points * job.sum_step
    add = 0
    for index in range(worker.thread, tiling.pieces, worker.threads):
        first, count, start, stop = piece(tiling, index)
        for step in range(start, stop):
            top = step * tiling.z.outputs
            advance_ring(tiling, job.source, scratch, first, count, step, step == start)
            for depth in range(tiling.z.outputs):
                slot = scratch + target.slices + depth * target.slice_step
                for column in range(count):
                    place, to = corner(tiling, first + column, top + depth), slot + column * target.floats
                    transform_slice(tiling, target, scratch, place, tiling.y.outputs, tiling.x.outputs, to)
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
        call(
            how.routine,
            (a, along_source, source_step, b, along_target, target_step, how.inner, floats, part_step, 0, 0),
        )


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
