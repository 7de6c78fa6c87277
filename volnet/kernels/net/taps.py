"""Convolution as one matrix product over every tap and channel, row by row, and its weight gradient.

It serves where tiles cannot save enough: one input channel, 1x1x1 kernels, strides, and transposed
convolutions, which are a 1x1x1 convolution for each phase of their output.
"""

from typing import Any, NamedTuple

from volnet.kernels.net.activations import Finish, finish
from volnet.kernels.net.jobs import Driver, View, helper, take, voxel
from volnet.kernels.net.products import Panels, multiply_packed, multiply_transposed

SPAN = 48  # voxels of a row that are multiplied together
_ROWS = 8  # rows in a piece of work


class Phases(NamedTuple):
    z: int
    y: int
    x: int


class TapConvolution(NamedTuple):
    source: View  # the first voxel of every window
    offsets: int  # a table: from there to each tap and channel
    depth: int  # the table's length
    panels: Panels
    filters: int  # a packed matrix for each phase
    phases: Phases
    finish: Finish


class TapGradient(NamedTuple):
    source: View
    offsets: int
    depth: int
    panels: Panels
    gradient: View
    sums: int  # a matrix for each thread, zero at first


@helper
def row_position(view: Any, row: int) -> tuple[int, int, int]:
    plane = row // view.height
    return plane // view.depth, plane % view.depth, row % view.height


@helper
def _convolve_row(job: Any, scratch: int, n: int, z: int, y: int) -> None:
    source, phases = job.source, job.phases
    for x in range(0, source.width, SPAN):
        count, first, filters = min(SPAN, source.width - x), voxel(source, n, z, y, x), job.filters
        for dz in range(phases.z):
            for dy in range(phases.y):
                for dx in range(phases.x):
                    multiply_packed(
                        job.panels, first, source.x_step, job.offsets, filters, scratch, count, job.depth
                    )
                    place = (n, z * phases.z + dz, y * phases.y + dy, x * phases.x + dx)
                    finish(job.finish, scratch, 0, place, (1, count), (1, phases.x))
                    filters += job.depth * job.panels.columns


@Driver
def convolve(job: Any, worker: Any) -> None:
    rows = job.source.batch * job.source.depth * job.source.height
    while take(worker, -(-rows // _ROWS)):
        for row in range(worker.item * _ROWS, min((worker.item + 1) * _ROWS, rows)):
            n, z, y = row_position(job.source, row)
            _convolve_row(job, worker.scratch, n, z, y)


@Driver
def weight_gradient(job: Any, worker: Any) -> None:
    """Each thread sums a fixed share of the rows, so that the result repeats bit for bit."""
    source, gradient = job.source, job.gradient
    rows = source.batch * source.depth * source.height
    sums = job.sums + worker.thread * job.depth * job.panels.columns
    for row in range(rows * worker.thread // worker.threads, rows * (worker.thread + 1) // worker.threads):
        n, z, y = row_position(source, row)
        for x in range(0, source.width, 2 * SPAN):
            a, b, count = (
                voxel(source, n, z, y, x),
                voxel(gradient, n, z, y, x),
                min(2 * SPAN, source.width - x),
            )
            multiply_transposed(
                job.panels, a, source.x_step, job.offsets, b, gradient.x_step, sums, job.depth, count, 1
            )
