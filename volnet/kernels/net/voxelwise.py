"""Passes that treat each voxel alone: bias, batch norm and activation, and their gradients."""

from typing import Any, NamedTuple

from volnet.kernels.net.activations import FUNCTIONS, GRADIENTS
from volnet.kernels.net.jobs import Driver, View, call, grid, routine, take
from volnet.kernels.net.taps import row_start
from volnet.kernels.net.vectors import Code, Extent, Grid, Pointer

MOST_SUMS = 2
CONSTANTS = 4  # for each channel: centre, factor, shift and slope
ROWS = 16  # in a piece of work


@routine
def formula_row(
    code: Code,
    formula: str,
    function: str,
    xs: Grid,
    ys: Grid,
    gs: Grid,
    target: Grid,
    table: Pointer,
    sums: Pointer,
    size: Extent,
) -> None:
    """A formula stores a value for each voxel, or sums terms over all of them, or does both.

    `g` is the gradient of `y`, the function's result. The table's rows are the function's arguments, and then
    the constants. LLVM drops the loads that a formula does not use.
    """
    a, b = table.broadcast(0), table.broadcast(1)
    with code.over(size) as place:
        x, y, g = (each.at(*place)[0] for each in (xs, ys, gs))
        result, lane = target.at(*place), place[2]
        centre, factor, shift, slope = (table[size.floats * (1 + row) + lane] for row in range(CONSTANTS))
        if formula in ("activation_gradient", "norm_sums", "norm_gradient"):
            g = GRADIENTS[function](g, y, a, b)
        terms = []
        match formula:
            case "scale":
                result[0] = FUNCTIONS[function]((x - centre) * factor + shift, a, b)
            case "moments":
                terms = [x - centre, (x - centre) * (x - centre)]
            case "activation_gradient":
                result[0], terms = g, [g]
            case "norm_sums":
                terms = [g, g * (x - centre)]
            case "norm_gradient":
                result[0] = g * factor + ((x - centre) * slope + shift)
        for row, term in enumerate(terms):
            sums[size.floats * row + lane] += term


class Voxelwise(NamedTuple):
    routine: int
    table: int
    sums: int  # zero at first. Each piece of work has its own, which keeps them short and repeatable.
    floats: int
    target: View
    x: View
    y: View
    g: View


@Driver
def run_rows(job: Any, worker: Any) -> None:
    rows = job.x.batch * job.x.depth * job.x.height
    while take(worker, -(-rows // ROWS)):
        sums = job.sums + worker.item * MOST_SUMS * job.floats
        for row in range(worker.item * ROWS, min((worker.item + 1) * ROWS, rows)):
            place = row_start(job.x, row)
            grids = grid(job.x, place) + grid(job.y, place) + grid(job.g, place) + grid(job.target, place)
            call(job.routine, (*grids, job.table, sums, 1, job.x.width, job.floats))
