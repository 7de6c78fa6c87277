"""Passes that treat each voxel alone: bias, batch norm and activation, and their gradients."""

from typing import NamedTuple

from volnet.kernels.net.activations import FUNCTIONS, GRADIENTS
from volnet.kernels.net.finish import Finish, Finisher, Form
from volnet.kernels.net.jobs import Rows, View, grid, parallel
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer

MOST_SUMS = 2
CONSTANTS = 4  # for each channel: centre, factor, shift and slope
ROWS = 16  # in a piece of work, on any number of threads


class Volumes(NamedTuple):
    target: View
    x: View
    y: View  # the function's result,
    g: View  # and its gradient


@parallel
def apply_formula(
    code: Code,
    formula: str,
    function: str,
    piece: Int,
    scratch: Pointer,
    rows: Rows,
    floats: Int,
    volumes: Volumes,
    table: Pointer,
    all_sums: Pointer,
) -> None:
    """A formula stores a value for each voxel, or sums terms over all of them, or does both.

    The table's rows are the function's arguments, and then the constants. Each piece has its own sums, which
    keeps them short and repeatable. LLVM drops the loads that a formula does not use.
    """
    a, b, sums = table.broadcast(0), table.broadcast(1), all_sums + piece * MOST_SUMS * floats
    with code.range(MOST_SUMS * floats, step=LANES) as lane:
        sums[lane] = 0.0
    with rows.of(code, piece) as row:
        grids = [grid(code, view, volumes.x.row_start(row)) for view in volumes]
        with code.range(volumes.x.width) as column, code.range(floats, step=LANES) as lane:
            result, *places = (each.at(0, column, lane) for each in grids)
            x, y, g = (place[0] for place in places)
            centre, factor, shift, slope = (table[floats * (1 + i) + lane] for i in range(CONSTANTS))
            if formula in ("norm_sums", "norm_gradient"):
                g = GRADIENTS[function](g, y, a, b)
            terms = []
            match formula:
                case "scale":
                    result[0] = FUNCTIONS[function]((x - centre) * factor + shift, a, b)
                case "moments":
                    terms = [x - centre, (x - centre) * (x - centre)]
                case "norm_sums":
                    terms = [g, g * (x - centre)]
                case "norm_gradient":
                    result[0] = g * factor + ((x - centre) * slope + shift)
            for i, term in enumerate(terms):
                sums[floats * i + lane] += term


@parallel
def apply_finish(
    code: Code, form: Form, piece: Int, scratch: Pointer, rows: Rows, sums: View, finish: Finish
) -> None:
    finish = finish.begin(code, piece)
    with rows.of(code, piece) as row:
        source = grid(code, sums, sums.row_start(row))
        finisher = Finisher(code, form, finish, sums.row_start(row))
        with code.range(sums.width) as column, code.range(finish.floats, step=LANES) as lane:
            finisher.count(lane, finisher.store(0, column, lane, source.at(0, column, lane)[0]))
