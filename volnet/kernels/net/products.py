"""Matrix products whose sums stay in registers: the inner loop of every convolution."""

import itertools
from typing import Any, NamedTuple

from volnet.kernels.net.jobs import call, helper, routine
from volnet.kernels.net.vectors import LANES, LINE, REGISTERS, Code, Int, Pointer, Register

# The rows summed at once, by the vectors in a row. They leave registers for one row of b and one value of a.
_ROWS = {1: 12, 2: 6, 3: 4} if REGISTERS == 16 else {1: 12, 2: 12, 3: 8, 4: 6}
_PREFETCH_FLOATS = 1024


@routine
def _multiply_panel(
    code: Code,
    vectors: int,
    lookup: str,
    a: Pointer,
    a_row: Int,
    a_depth: Int,
    table: Pointer,
    b: Pointer,
    b_row: Int,
    c: Pointer,
    c_row: Int,
    rows: Int,
    depth: Int,
    accumulate: Int,
) -> None:
    """`c = a @ b`, or `c += a @ b`, where b and c are `vectors` wide.

    Offsets into `a` are multiples of `a_row` and `a_depth`, except along the axis that `lookup` names
    ("rows" or "depth"), where `table` lists them.
    """
    columns = [LANES * v for v in range(vectors)]

    def block(first: Int, count: int) -> None:
        starts = [
            a + (table.entry(first + r) if lookup == "rows" else (first + r) * a_row) for r in range(count)
        ]
        sums = [[Register(code.zero()) for _ in columns] for _ in starts]
        with code.range(depth) as k:
            along = table.entry(k) if lookup == "depth" else k * a_depth
            line = b + k * b_row
            right = [line[column] for column in columns]
            if lookup == "none":
                for column in range(0, vectors * LANES, LINE):
                    (line + (column + _PREFETCH_FLOATS)).prefetch()
            for start, row in zip(starts, sums, strict=True):
                left = start.broadcast(along)
                for total, value in zip(row, right, strict=True):
                    total.value += left * value
        places = [c + (first + r) * c_row + column for r in range(count) for column in columns]
        cells = list(zip(places, itertools.chain(*sums), strict=True))
        with code.unless_zero(accumulate):
            for place, total in cells:
                total.value += place[0]
        for place, total in cells:
            place[0] = total.value

    done: Int | int = 0
    for count in (_ROWS[vectors], *(fewer for fewer in (4, 2, 1) if fewer < _ROWS[vectors])):
        stop = rows - (rows - done) % count
        with code.range(stop, start=done, step=count) as first:
            block(first, count)
        done = stop


class Panels(NamedTuple):
    """The columns of a product, cut into panels that fit the registers. The last may be narrower."""

    columns: int
    width: int
    routine: int
    last_routine: int


def panel_width(columns: int) -> int:
    """The widest panel, in floats, that leaves no rest, or at least no rest of one vector, which is slow."""
    vectors = columns // LANES
    if vectors <= max(_ROWS):
        return columns
    return LANES * max((v for v in _ROWS if v > 1), key=lambda v: (vectors % v != 1, vectors % v == 0, v))


def plan_panels(columns: int, lookup: str = "none") -> Panels:
    width = panel_width(columns)
    last = columns % width or width
    return Panels(columns, width, *(_multiply_panel(floats // LANES, lookup) for floats in (width, last)))


@helper
def multiply_packed(
    panels: Any, a: int, a_row: int, table: int, b: int, c: int, rows: int, depth: int
) -> None:
    """`c = a @ b`, for filters b that are stored panel after panel."""
    for column in range(0, panels.columns, panels.width):
        width = min(panels.width, panels.columns - column)
        panel = panels.routine if width == panels.width else panels.last_routine
        filters = b + column * depth
        call(panel, (a, a_row, 1, table, filters, width, c + column, panels.columns, rows, depth, 0))


@helper
def multiply_transposed(
    panels: Any, a: int, a_step: int, table: int, b: int, b_step: int, c: int, rows: int, depth: int, add: int
) -> None:
    """`c = a.T @ b`, or with `add` `c += a.T @ b`. Both hold `depth` voxels, `step` apart."""
    for column in range(0, panels.columns, panels.width):
        panel = panels.routine if column + panels.width <= panels.columns else panels.last_routine
        call(panel, (a, 1, a_step, table, b + column, b_step, c + column, panels.columns, rows, depth, add))
