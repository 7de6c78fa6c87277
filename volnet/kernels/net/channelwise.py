"""Layers in which no channel meets another: an operation on two volumes, and depthwise convolution."""

import operator
from collections.abc import Callable

from volnet.kernels.net.activations import FUNCTIONS
from volnet.kernels.net.finish import Finish, Finisher, Form
from volnet.kernels.net.jobs import Rows, View, grid, parallel
from volnet.kernels.net.products import blocks
from volnet.kernels.net.taps import Windows
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer, Register, Vector

OPERATIONS: dict[str, Callable[[Vector, Vector], Vector]] = {
    "sum": operator.add,
    "product": operator.mul,
    "max": lambda a, b: ((a > b) | a.is_nan()).choose(a, b),
    "prelu": lambda a, b: FUNCTIONS["leaky_relu"](a, b, b),
}


@parallel
def pair(
    code: Code,
    operation: str,
    single: tuple[bool, bool],
    form: Form,
    piece: Int,
    scratch: Pointer,
    rows: Rows,
    first: View,
    second: View,
    finish: Finish,
) -> None:
    """A volume with a `single` channel gives it to all. Along other axes, a step of 0 does that."""
    with rows.of(code, piece) as row:
        place = finish.target.row_start(row)
        grids, finisher = (
            [grid(code, view, place) for view in (first, second)],
            Finisher(code, form, finish, place),
        )
        with code.range(finish.target.width) as column, code.range(finish.floats, step=LANES) as lane:
            voxels = zip((each.at(0, column, 0) for each in grids), single, strict=True)
            values = [voxel.broadcast(0) if alone else voxel[lane] for voxel, alone in voxels]
            finisher.store(0, column, lane, OPERATIONS[operation](*values))


@parallel
def depthwise(
    code: Code,
    form: Form,
    piece: Int,
    scratch: Pointer,
    rows: Rows,
    windows: Windows,
    filters: Pointer,
    finish: Finish,
) -> None:
    """`filters` has a row of channels for each tap. Several voxels at once share the load of a weight."""
    offsets = code.pointer(windows.offsets)
    with rows.of(code, piece) as row:
        place = windows.firsts.row_start(row)
        source, finisher = grid(code, windows.firsts, place), Finisher(code, form, finish, place)
        for columns in blocks(code, 2, windows.firsts.width):
            with code.range(finish.floats, step=LANES) as lane:
                sums = [Register(code.zero()) for _ in columns]
                with code.range(windows.depth) as tap:
                    weight = filters[tap * finish.floats + lane]
                    for column, total in zip(columns, sums, strict=True):
                        total.value += source.at(0, column, lane)[offsets.entry(tap)] * weight
                for column, total in zip(columns, sums, strict=True):
                    finisher.store(0, column, lane, total.value)
