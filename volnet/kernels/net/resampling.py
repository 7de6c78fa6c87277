"""A sparse matrix along each axis of a volume: interpolation, means over windows, and their gradients."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from volnet.kernels.net.finish import Finish, Finisher, Form
from volnet.kernels.net.jobs import Rows, View, grid, parallel
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer, Register, Vector


class Matrix(NamedTuple):
    """In compressed rows. The first two are tables of integers."""

    starts: Pointer
    columns: Pointer
    weights: Pointer

    @contextlib.contextmanager
    def terms(self, code: Code, row: Int | int) -> Iterator[tuple[Int, Vector]]:
        with code.range(self.starts.entry(row + 1), start=self.starts.entry(row)) as term:
            yield self.columns.entry(term), self.weights.broadcast(term)


@parallel
def resample(
    code: Code,
    form: Form,
    piece: Int,
    line: Pointer,
    rows: Rows,
    along_z: Matrix,
    along_y: Matrix,
    along_x: Matrix,
    source: View,
    finish: Finish,
) -> None:
    """Rows of the source are summed into one `line`, which is then resampled along x."""
    finish, floats = finish.begin(code, piece), finish.floats
    with rows.of(code, piece) as row:
        place = finish.target.row_start(row)
        with code.range(source.width * floats, step=LANES) as lane:
            line[lane] = 0.0
        with along_z.terms(code, place[1]) as (z, by_z), along_y.terms(code, place[2]) as (y, by_y):
            voxels, weight = grid(code, source, (place[0], z, y, 0)), by_z * by_y
            with code.range(floats, step=LANES) as lane, code.range(source.width) as x:
                line[x * floats + lane] += voxels.at(0, x, lane)[0] * weight
        finisher = Finisher(code, form, finish, place)
        with code.range(floats, step=LANES) as lane, code.range(finish.target.width) as column:
            total = Register(code.zero())
            with along_x.terms(code, column) as (x, weight):
                total.value += line[x * floats + lane] * weight
            finisher.count(lane, finisher.store(0, column, lane, total.value))
