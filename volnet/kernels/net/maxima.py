"""The maximum over a window, pooled or sliding, and its gradient."""

from collections.abc import Iterator
from typing import NamedTuple

from volnet.kernels.net.finish import Finish, Finisher, Form
from volnet.kernels.net.jobs import Rows, View, grid, parallel
from volnet.kernels.net.taps import Phases, Windows
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer, Register

UNROLLED = 8  # windows of up to this many voxels get a kernel of their own


def _window(code: Code, known: list[Int], windows: Windows) -> Iterator[Int]:
    """A window's offsets: unrolled where they are `known`, and otherwise in a loop."""
    yield from known
    if not known:
        with code.range(windows.depth) as tap:
            yield code.pointer(windows.offsets).entry(tap)


@parallel
def maximum(
    code: Code,
    unrolled: int,
    piece: Int,
    scratch: Pointer,
    rows: Rows,
    windows: Windows,
    floats: Int,
    y: View,
) -> None:
    """NaN wins, as in PyTorch."""
    known = [code.pointer(windows.offsets).entry(tap) for tap in range(unrolled)]
    with rows.of(code, piece) as row:
        source, result = (grid(code, view, y.row_start(row)) for view in (windows.firsts, y))
        with code.range(y.width) as column, code.range(floats, step=LANES) as lane:
            first = source.at(0, column, lane)
            best = Register(first[0])
            for offset in _window(code, known, windows):
                value = first[offset]
                best.value = ((value > best.value) | value.is_nan()).choose(value, best.value)
            result.at(0, column, lane)[0] = best.value


class Bands(NamedTuple):
    """Rows `first + k * period` up to `height` further, for `number` values of k, through every slice."""

    first: int
    height: int
    period: int
    number: int


@parallel
def add_gradient(
    code: Code,
    unrolled: int,
    piece: Int,
    scratch: Pointer,
    bands: Bands,
    windows: Windows,
    floats: Int,
    y: View,
    dy: View,
    dx: View,
) -> None:
    """The first voxel that equals its window's maximum `y` takes the gradient, as in PyTorch.

    `dx` is laid out as the windows are.
    """
    known = [code.pointer(windows.offsets).entry(tap) for tap in range(unrolled)]
    n, top = piece // bands.number, bands.first + piece % bands.number * bands.period
    with code.range(y.depth) as z, code.range(code.min(top + bands.height, y.height), start=top) as row:
        grids = [grid(code, view, (n, z, row, 0)) for view in (windows.firsts, dx, y, dy)]
        with code.range(y.width) as column, code.range(floats, step=LANES) as lane:
            first, sums, result, gradient = (each.at(0, column, lane) for each in grids)
            best, unclaimed = result[0], Register(gradient[0])
            for offset in _window(code, known, windows):
                wins = first[offset].equals(best)
                sums[offset] += wins.choose(unclaimed.value, 0)
                unclaimed.value = wins.choose(0, unclaimed.value)


@parallel
def spread_gradient(
    code: Code,
    form: Form,
    piece: Int,
    scratch: Pointer,
    rows: Rows,
    size: Phases,
    y: View,
    dy: View,
    finish: Finish,
) -> None:
    """The same for windows that cover the input exactly once, in one pass. The input is `finish.result`."""
    finish = finish.begin(code, piece)
    with rows.of(code, piece) as row:
        n, z, top, _ = place = y.row_start(row)
        best, gradient = grid(code, y, place), grid(code, dy, place)
        with code.range(y.width) as column, code.range(finish.floats, step=LANES) as lane:
            scratch[column * finish.floats + lane] = gradient.at(0, column, lane)[0]
        with code.range(size.z) as i, code.range(size.y) as j:
            fine = n, z * size.z + i, top * size.y + j, 0
            x, finisher = grid(code, finish.result, fine), Finisher(code, form, finish, fine)
            with code.range(y.width) as column, code.range(finish.floats, step=LANES) as lane:
                left = scratch + (column * finish.floats + lane)
                unclaimed, total = Register(left[0]), Register(code.zero())
                with code.range((column + 1) * size.x, start=column * size.x) as voxel:
                    wins = x.at(0, voxel, lane)[0].equals(best.at(0, column, lane)[0])
                    total.value += finisher.store(0, voxel, lane, wins.choose(unclaimed.value, 0))
                    unclaimed.value = wins.choose(0, unclaimed.value)
                left[0] = unclaimed.value
                finisher.count(lane, total.value)
