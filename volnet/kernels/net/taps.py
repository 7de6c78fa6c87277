"""Convolution as one matrix product over every tap and channel, row by row, and its weight gradient.

It serves where tiles cannot save enough: one input channel, 1x1x1 kernels, strides, and transposed
convolutions, which are a 1x1x1 convolution for each phase of their output.
"""

from typing import Any, NamedTuple

from volnet.kernels.net.activations import Finish, finish
from volnet.kernels.net.jobs import Driver, View, grid, helper, take
from volnet.kernels.net.products import Panels, multiply_packed, multiply_transposed

SPAN = 48  # voxels of a row that are multiplied together
_ROWS = 8  # rows in a piece of work


class Phases(NamedTuple):
    z: int
    y: int
    x: int


class Job(NamedTuple):
    source: View  # the first voxel of every window
    offsets: int  # a table: from there to each tap and channel
    depth: int  # the table's length
    panels: Panels
    matrices: int  # the packed filters of each phase, or each thread's sums, which are zero at first
    phases: Phases = Phases(1, 1, 1)
    finish: Finish = Finish()
    gradient: View = View()


@helper
def row_start(view: Any, row: int) -> tuple[int, int, int, int]:
    plane = row // view.height
    return plane // view.depth, plane % view.depth, row % view.height, 0


@helper
def _convolve_row(job: Any, scratch: int, row: int) -> None:
    phases, (n, z, y, _) = job.phases, row_start(job.source, row)
    for x in range(0, job.source.width, SPAN):
        first, _, step = grid(job.source, (n, z, y, x))
        count, filters = min(SPAN, job.source.width - x), job.matrices
        for dz in range(phases.z):
            for dy in range(phases.y):
                for dx in range(phases.x):
                    multiply_packed(job.panels, first, step, job.offsets, filters, scratch, count, job.depth)
                    place = (n, z * phases.z + dz, y * phases.y + dy, x * phases.x + dx)
                    finish(job.finish, scratch, 0, place, (1, count), (1, phases.x))
                    filters += job.depth * job.panels.columns


@Driver
def convolve(job: Any, worker: Any) -> None:
    rows = job.source.batch * job.source.depth * job.source.height
    while take(worker, -(-rows // _ROWS)):
        for row in range(worker.item * _ROWS, min((worker.item + 1) * _ROWS, rows)):
            _convolve_row(job, worker.scratch, row)


@Driver
def weight_gradient(job: Any, worker: Any) -> None:
    """Each thread sums a fixed share of the rows, so that the result repeats bit for bit."""
    source = job.source
    rows = source.batch * source.depth * source.height
    sums = job.matrices + worker.thread * job.depth * job.panels.columns
    for row in range(rows * worker.thread // worker.threads, rows * (worker.thread + 1) // worker.threads):
        n, z, y, _ = row_start(source, row)
        for x in range(0, source.width, 2 * SPAN):
            a, _, a_step = grid(source, (n, z, y, x))
            b, _, b_step = grid(job.gradient, (n, z, y, x))
            count = min(2 * SPAN, source.width - x)
            multiply_transposed(job.panels, a, a_step, job.offsets, b, b_step, sums, job.depth, count, 1)
