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
    for point in range(tiling.y.points * tiling.x.points):
        values = transform_in_z(tiling, source, scratch, point, count, first_slot)
        slices = scratch + target.slices + point * target.point_step
        stack = slices if tiling.z.points == 1 else scratch + target.stack
        for k in range(tiling.z.points):
            filters = job.filters + (point * tiling.z.points + k) * job.filter_step
            a, c = values + k * source.point_step, stack + k * target.point_step
            multiply_packed(job.panels, a, source.floats, 0, filters, c, count, job.channels)
        if tiling.z.points > 1:
            floats = count * target.floats
            call(target.along_z, (stack, target.point_step, 0, slices, target.slice_step, 0, 1, floats, 0))


@helper
def _write_slice(job: Any, scratch: int, products: int, place: tuple[int, ...]) -> None:
    """Transform one slice of a tile back along x and y, and finish the voxels that lie in the output."""
    y, x, side = job.tiling.y, job.tiling.x, job.target
    rows = inside(place[2], y.outputs, y.gap, side.volume.height)[1]
    columns = inside(place[3], x.outputs, x.gap, side.volume.width)[1]
    half, tile, floats, line = scratch + side.half, scratch + side.tile, side.floats, x.outputs * side.floats
    point_row = x.points * side.point_step
    call(side.along_x, (products, side.point_step, point_row, half, floats, line, y.points, floats, 0))
    call(side.along_y, (half, line, 0, tile, line, 0, 1, columns * floats, 0))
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
    for point in range(tiling.y.points * tiling.x.points):
        values = transform_in_z(tiling, source, scratch, point, count, first_slot)
        gradients = transform_in_z(tiling, target, scratch, point, count, 0)
        for k in range(tiling.z.points):
            a, b = values + k * source.point_step, gradients + k * target.point_step
            c = sums + (point * tiling.z.points + k) * job.sum_step
            multiply_transposed(
                job.panels, a, source.floats, 0, b, target.floats, c, job.channels, count, add
            )


@Driver
def weight_gradient(job: Any, worker: Any) -> None:
    """Each thread sums a fixed share of the pieces, so that the result repeats bit for bit."""
    tiling, target, scratch = job.tiling, job.target, worker.scratch
    sums = job.sums + worker.index * tiling.z.points * tiling.y.points * tiling.x.points * job.sum_step
    add = 0
    for index in range(worker.index, tiling.pieces, worker.count):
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
    routine: int
    before: int  # elements along the axis
    after: int


class FilterTransform(NamedTuple):
    """From (y, x, z) elements of `floats` floats to others, a `chunk` of the floats at a time."""

    source: int
    source_step: int
    target: int
    target_step: int
    floats: int
    chunk: int
    z: Pass
    y: Pass
    x: Pass


@Driver
def transform_filters(job: Any, worker: Any) -> None:
    z, y, x, step = job.z, job.y, job.x, job.chunk
    while take(worker, -(-job.floats // job.chunk)):
        start = worker.item * job.chunk
        floats = min(job.chunk, job.floats - start)
        after_z = worker.scratch
        after_x = after_z + y.before * x.before * z.after * step
        source, target = job.source + start, job.target + start
        lines, column = y.before * x.before, z.after * step
        call(
            z.routine,
            (source, job.source_step, z.before * job.source_step, after_z, step, column, lines, floats, 0),
        )
        for row in range(y.before):
            a, b = after_z + row * x.before * column, after_x + row * x.after * column
            call(x.routine, (a, column, step, b, column, step, z.after, floats, 0))
        lines = x.after * z.after
        call(
            y.routine,
            (after_x, lines * step, step, target, lines * job.target_step, job.target_step, lines, floats, 0),
        )
