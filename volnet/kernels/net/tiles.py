"""One slice of a group of tiles, between a volume and its points: the transforms along y and x."""

from collections.abc import Iterator
from typing import NamedTuple

from volnet.kernels.net.algorithms import Algorithm
from volnet.kernels.net.finish import Finish, Finisher, Form
from volnet.kernels.net.jobs import Place, View, routine, staggered
from volnet.kernels.net.transforms import transformed
from volnet.kernels.net.vectors import LANES, LINE, Code, Int, Pointer, Register

_LINE_VECTORS = LINE // LANES


class Slices(NamedTuple):
    """The same slice of several tiles."""

    corners: Pointer  # a table of each tile's first voxel: n, z, y, x
    tiles: Int
    z: Int  # these three are added to each corner
    y: Int
    x: Int
    y_gap: Int
    x_gap: Int
    floats: Int
    points: Pointer  # each holds the tiles one after another
    point_step: Int
    half: Pointer  # memory for `half_floats`

    def corner(self, tile: Int) -> Place:
        n, z, y, x = (self.corners.entry(4 * tile + axis) for axis in range(4))
        return n, z + self.z, y + self.y, x + self.x


def half_floats(y: Algorithm, x: Algorithm) -> int:
    """A cache line of a slice's channels, transformed along y only."""
    return _LINE_VECTORS * x.inputs * staggered(y.points * LANES)


def _half(slices: Slices, y: Algorithm, x: Algorithm, lane: Int | int, column: Int | int) -> Pointer:
    """Its steps are constants, and a column's points lie side by side."""
    step = staggered(y.points * LANES)
    return slices.half + (lane * (x.inputs * step // LANES) + column * step)


def _lanes(code: Code, unrolled: bool, slices: Slices, first: Int) -> Iterator[Int | int]:
    """The vectors in the cache line of channels that starts at `first`."""
    if unrolled:
        yield from range(0, LINE, LANES)
    else:
        with code.range(code.min(slices.floats - first, LINE), step=LANES) as lane:
            yield lane


def _prefetch_points(x: Algorithm, slices: Slices, points: Pointer) -> None:
    """Those of the next line. The ring of a Fourier transform is too large for the nearer caches."""
    for i in range(x.points if x.family == "fourier" else 0):
        (points + slices.point_step * (x.points + i)).prefetch()


def unrollable(y: Algorithm, x: Algorithm, floats: int) -> bool:
    """Whether the channels fill whole cache lines, and the transforms are short enough to write per lane."""
    return floats % LINE == 0 and max(y.points, x.points) <= 8


@routine
def read_slices(
    code: Code,
    y: Algorithm,
    x: Algorithm,
    role: str,
    unrolled: bool,
    slices: Slices,
    volume: View,
    zeros: Int,
) -> None:
    """Voxels outside the volume count as 0. A row of those is read from `zeros`."""
    height, width, x_step = y.values(role), x.values(role), volume.x_step * slices.x_gap
    ahead = code.choose(slices.x_gap > 1, 1, x.outputs) * volume.x_step  # the next tile
    with code.range(slices.tiles) as tile:
        n, z, top, left = slices.corner(tile)
        present = code.choose(code.integer(z).within(volume.depth), volume.height, 0)
        rows = [
            code.pointer(code.choose(row.within(present), volume.at((n, z, row, left)), zeros))
            for row in (top + slices.y_gap * i for i in range(height))
        ]
        with code.range(slices.floats, step=LINE) as first:
            with code.range(width) as column:
                offset = column * x_step + first
                with code.either((column * slices.x_gap + left).within(volume.width)) as (inside, outside):
                    with inside:
                        for row in rows:
                            (row + (offset + ahead)).prefetch()
                        for lane in _lanes(code, unrolled, slices, first):
                            points = transformed(code, y, role, [row[offset + lane] for row in rows])
                            for i, point in enumerate(points):
                                _half(slices, y, x, lane, column)[i * LANES] = point
                    with outside:
                        for lane in _lanes(code, unrolled, slices, first):
                            for i in range(y.points):
                                _half(slices, y, x, lane, column)[i * LANES] = 0.0
            with code.range(y.points // x.parts) as line:
                target = slices.points + (line * x.points * slices.point_step + tile * slices.floats + first)
                _prefetch_points(x, slices, target)
                for lane in _lanes(code, unrolled, slices, first):
                    halves = [_half(slices, y, x, lane, j) + line * x.parts * LANES for j in range(width)]
                    values = [half[part * LANES] for part in range(x.parts) for half in halves]
                    for i, point in enumerate(transformed(code, x, role, values)):
                        target[slices.point_step * i + lane] = point


@routine
def write_slices(
    code: Code, y: Algorithm, x: Algorithm, form: Form, unrolled: bool, slices: Slices, finish: Finish
) -> None:
    """Transform back, and finish the voxels that lie in the target."""
    volume = finish.target
    with code.range(slices.tiles) as tile, code.when((place := slices.corner(tile))[1] < volume.depth):
        finisher = Finisher(code, form, finish, place, (slices.y_gap, slices.x_gap))
        with code.range(slices.floats, step=LINE) as first:
            with code.range(y.points // x.parts) as line:
                source = slices.points + (line * x.points * slices.point_step + tile * slices.floats + first)
                _prefetch_points(x, slices, source)
                for lane in _lanes(code, unrolled, slices, first):
                    points = [source[slices.point_step * i + lane] for i in range(x.points)]
                    halves = [_half(slices, y, x, lane, j) + line * x.parts * LANES for j in range(x.outputs)]
                    places = [half + part * LANES for part in range(x.parts) for half in halves]
                    for half, value in zip(places, transformed(code, x, "output", points), strict=True):
                        half[0] = value
            with code.range(x.outputs) as column, code.when(column * slices.x_gap + place[3] < volume.width):
                for row in range(y.outputs):
                    finisher.prefetch(row, column + x.outputs, first)
                for lane in _lanes(code, unrolled, slices, first):
                    points = [_half(slices, y, x, lane, column)[i * LANES] for i in range(y.points)]
                    total = Register(code.zero())
                    for row, sums in enumerate(transformed(code, y, "output", points)):
                        with code.when(slices.y_gap * row + place[2] < volume.height):
                            total.value += finisher.store(row, column, first + lane, sums)
                    finisher.count(first + lane, total.value)
