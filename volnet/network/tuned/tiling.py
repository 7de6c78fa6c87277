"""Plans a tiled convolution: its columns of tiles, its pieces of work, and each thread's scratch memory."""

import functools
import math
from array import array
from typing import NamedTuple

import numpy as np

from volnet.kernels.net import tiles
from volnet.kernels.net.algorithms import Algorithm
from volnet.kernels.net.filters import Pass, Passes
from volnet.kernels.net.finish import Form
from volnet.kernels.net.jobs import address_of, packed, staggered
from volnet.kernels.net.packing import CHUNK
from volnet.kernels.net.products import accumulate_stacks, multiply_stacks, plan_panels
from volnet.kernels.net.tiled import Convolving, Side, Summing, Tiling
from volnet.kernels.net.transforms import transform
from volnet.kernels.net.vectors import LANES, padded
from volnet.machine import cache_sizes
from volnet.network.tuned.layer import Layer

Along = tuple[Algorithm, ...]  # z, y and x

GROUP = 24  # columns of tiles that share each pass over the filters. Twice as many share one over the sums.


def _divide_up(count: int, by: int) -> int:
    return -(-count // by)


def count_points(along: Along) -> int:
    """The matrix products for each tile."""
    return math.prod(a.points for a in along) // math.prod(a.parts for a in along)


class Cut(NamedTuple):
    """A layer's output in columns of tiles."""

    z_gap: int
    tiles: tuple[int, ...]  # columns along n, z, y and x
    steps: int  # tiles in a column
    group: int

    @property
    def columns(self) -> int:
        return math.prod(self.tiles)

    @property
    def all_steps(self) -> int:
        return _divide_up(self.columns, self.group) * self.steps


def cut_layer(layer: Layer, along: Along, weights: bool, threads: int) -> Cut:
    depth = layer.size[0]
    z_gap = layer.dilation[0] if along[0].taps > 1 else depth  # 2D: a column per slice
    counts = [layer.batch, min(z_gap, depth)]
    for algorithm, size, gap in zip(along[1:], layer.size[1:], layer.dilation[1:], strict=True):
        whole, rest = divmod(size, gap * algorithm.outputs)
        counts.append(whole * gap + min(gap, rest))
    steps = _divide_up(depth, z_gap * along[0].outputs)
    columns, rows = math.prod(counts), plan_panels(padded(layer.outputs)).rows

    def span(group: int) -> float:
        """The busiest thread's work, in tiles. The filters cost about two, and so may a last short block."""
        return _divide_up(_divide_up(columns, group) * steps, threads) * (group + 2 + group % rows % 4 / 2)

    # Where a fair group can stay in the cache beside the filters and sums, it is kept that small.
    floats = cache_sizes().l3 // 4 // count_points(along) - layer.inputs * layer.outputs * (1 + weights)
    fitting = floats // (max(layer.inputs, layer.outputs) + layer.outputs * weights)
    largest = min(GROUP * (1 + weights), columns, fitting if fitting >= GROUP // 2 else columns)
    return Cut(z_gap, tuple(counts), steps, min(range(largest, 0, -1), key=span))


def _corners(layer: Layer, along: Along, cut: Cut) -> np.ndarray:
    """The first output voxel of each column, as (n, z, y, x)."""
    n, z, *plane = (np.arange(count, dtype=np.int64) for count in cut.tiles)
    y, x = (
        tile // gap * gap * algorithm.outputs + tile % gap
        for tile, algorithm, gap in zip(plane, along[1:], layer.dilation[1:], strict=True)
    )
    return np.stack(np.meshgrid(n, z, y, x, indexing="ij"), -1)


def piece_bounds(steps: int, threads: int, weights: bool) -> list[int]:
    """Cut each thread's range of the steps into pieces, each of which takes a share of what is left.

    A piece has to fill its ring, and one of the weights' gradient has sums of its own. So few are best, but
    the last ones must be small for all threads to end together.
    """
    threads, share = min(threads, steps), 2 / 3 if weights else 1 / 2
    lefts = [steps // threads if threads > 1 else 1]
    while lefts[-1]:
        lefts.append(int(lefts[-1] * (1 - share)))
    return [0, *((thread + 1) * steps // threads - left for thread in range(threads) for left in lefts[1:])]


@functools.lru_cache(maxsize=1024)
def plan_passes(along: Along, role: str, floats: int) -> Passes:
    passes, outer, inner = [], 1, math.prod(a.taps for a in along)
    for a in (*along[1:], along[0]):
        outer, inner = outer // a.parts, inner // a.taps
        passes.append(Pass(transform(a, role), outer, a.parts * a.taps, a.parts, a.points, inner))
        outer *= a.points
    y, x, z = passes
    elements = Passes(y, x, z, chunk=1).scratch
    chunk = max(min(CHUNK, 2**16 // elements // LANES * LANES), 2 * LANES)
    return Passes(y, x, z, floats, chunk, staggered(floats))


class _Scratch:
    """Lays out a thread's memory."""

    def __init__(self, along: Along, group: int) -> None:
        self.along, self.group, self.floats = along, group, 0
        self.slice_points = count_points(along[1:])

    def reserve(self, floats: int) -> int:
        start, self.floats = self.floats, self.floats + staggered(floats)
        return start

    def _stack(self, floats: int) -> tuple[int, int]:
        step = staggered(self.group * floats)
        return self.reserve(self.along[0].points * step), step

    def read_side(self, role: str, floats: int, room: int, pad: tuple[int, ...]) -> Side:
        """Its ring has `room` floats for each column."""
        (z, y, x), slice_step = self.along, staggered(self.group * room)
        point_step = staggered(z.values(role) * slice_step)
        ring = self.reserve((self.slice_points + 1) * point_step) + point_step, point_step, slice_step
        routines = tiles.read_slices(y, x, role, tiles.unrollable(y, x, floats)), transform(z, role)
        return Side(*routines, floats, *ring, *self._stack(floats), *pad)

    def written_side(self, form: Form, floats: int, source: Side) -> Side:
        """Results take their inputs' places, or with no transform along z those of the point before."""
        z, y, x = self.along
        ring = source.slices - source.point_step * (z.points == 1), source.point_step, source.slice_step
        routines = tiles.write_slices(y, x, form, tiles.unrollable(y, x, floats)), transform(z, "output")
        return Side(*routines, floats, *ring, *self._stack(floats))


class Work(NamedTuple):
    plan: "array[int]"  # the kernel's first arguments
    pieces: int
    scratch: int
    tables: object  # that the plan points into


def plan_work(layer: Layer, along: Along, form: Form | None, weights: bool, threads: int) -> Work:
    """For the convolution if its finish has a `form`, and for the gradient of its `weights`."""
    cut, (z, y, x) = cut_layer(layer, along, weights, threads), along
    corners = _corners(layer, along, cut)
    bounds = np.array(piece_bounds(cut.all_steps, threads, weights), np.int64)
    scratch, inputs, outputs = _Scratch(along, cut.group), padded(layer.inputs), padded(layer.outputs)
    columns = address_of(corners), cut.columns, cut.group, cut.steps, address_of(bounds)
    along_z = z.inputs, z.points, z.outputs, z.parts, scratch.slice_points // z.parts
    half = scratch.reserve(tiles.half_floats(y, x))
    tiling = Tiling(*columns, cut.z_gap, layer.dilation[1], layer.dilation[2], *along_z, half)
    source = scratch.read_side("input", inputs, max(inputs, outputs) if form else inputs, layer.pad)
    convolving, summing = Convolving(), Summing()
    if form:
        panels, multiply = plan_panels(outputs), multiply_stacks(layer.inputs, outputs)
        pace = _divide_up(panels.width * LANES, _divide_up(cut.group, panels.rows))
        side = scratch.written_side(form, outputs, source)
        convolving = Convolving(side, multiply, staggered(layer.inputs * outputs), pace)
    if weights:
        side = scratch.read_side("output_adjoint", outputs, outputs, (0, 0, 0))
        passes = plan_passes(along, "filter_adjoint", layer.inputs * outputs)
        places = scratch.reserve(count_points(along) * passes.point_step), scratch.reserve(passes.scratch)
        summing = Summing(side, accumulate_stacks(layer.inputs, outputs), passes, *places)
    plan = packed(tiling, source, convolving, summing)
    return Work(plan, len(bounds) - 1, scratch.floats, (corners, bounds))
