"""Convolution by Winograd or Fourier tiles: plans the kernels' work and their scratch memory."""

import functools
import itertools
import math
from dataclasses import dataclass

import numba
import torch
from torch import Tensor

from volnet.geometry import triple
from volnet.kernels.net import tiled
from volnet.kernels.net.algorithms import Algorithm
from volnet.kernels.net.jobs import staggered
from volnet.kernels.net.products import plan_panels
from volnet.kernels.net.tiled import Axis, Side, Tiling
from volnet.kernels.net.transforms import clear, copy_rectangle, transform
from volnet.kernels.net.vectors import LANES, padded
from volnet.network.tuned.layer import Ending, Layer, pack_panels, plan_finish
from volnet.network.tuned.memory import Arena, address, view

GROUP = 24  # columns of tiles that share each pass over the filters
GROUP_FOR_GRADIENT = 48  # here they are the summed axis, and share each pass over the sums
_FILTER_CHUNK = 128


def _divide_up(count: int, by: int) -> int:
    return -(-count // by)


def tiles_along(algorithm: Algorithm, size: int, gap: int) -> int:
    whole, rest = divmod(size, gap * algorithm.outputs)
    return whole * gap + min(gap, rest)


def _axis(a: Algorithm, size: int, gap: int, pad: int) -> Axis:
    return Axis(a.inputs, a.points, a.outputs, a.parts, gap, pad, tiles_along(a, size, gap))


@functools.lru_cache(maxsize=4096)
def plan_tiling(layer: Layer, along: tuple[Algorithm, ...], threads: int, group: int) -> Tiling:
    """Cut a layer into pieces of work that keep every thread busy."""
    depth = layer.size[0]
    z_gap = layer.dilation[0] if layer.kernel[0] > 1 else depth  # 2D: a column per slice
    z, y, x = map(_axis, along, layer.size, (z_gap, *layer.dilation[1:]), layer.pad)
    z = z._replace(tiles=min(z.gap, depth))
    columns, steps = layer.batch * z.tiles * y.tiles * x.tiles, _divide_up(depth, z.gap * z.outputs)

    def span(choice: tuple[int, int]) -> float:
        """The busiest thread's work. Each piece also reads the filters, and first has to fill its ring."""
        count, run = choice
        pieces = _divide_up(columns, count) * _divide_up(steps, run)
        work = _divide_up(pieces, threads) * (count + 3) * (run + 0.2 * (z.inputs - z.outputs) / z.outputs)
        return work * (1.03 if count % 6 else 1)

    fewest = _divide_up(columns, group)
    counts = {_divide_up(columns, groups) for groups in range(fewest, fewest + threads)}
    counts |= {min(_divide_up(count, 6) * 6, group) for count in counts}  # whole blocks of registers
    runs = {_divide_up(steps, parts) for parts in range(1, threads + 1)}
    count, run = min(itertools.product(sorted(counts), runs), key=span)
    lines, pieces = y.points // x.parts, _divide_up(columns, count) * _divide_up(steps, run)
    return Tiling(z, y, x, lines, lines * x.points // z.parts, columns, steps, count, run, pieces)


@dataclass(frozen=True)
class Tiled:
    """An algorithm for each of z, y and x."""

    along: tuple[Algorithm, ...]

    @functools.cached_property
    def points(self) -> int:
        """The matrix products for each tile."""
        return math.prod(a.points for a in self.along) // math.prod(a.parts for a in self.along)

    def filters(self, weight: Tensor, arena: Arena) -> Tensor:
        taps = pack_panels(weight.permute(3, 4, 2, 1, 0)).flatten(0, 2)
        filters = arena.floats(self.points * staggered(taps.shape[1])).view(self.points, -1)
        self._transform_filters("filter", taps, filters, taps.shape[1])
        return filters

    def convolve(self, layer: Layer, x: Tensor, filters: Tensor, ending: Ending, arena: Arena) -> Tensor:
        x, y = arena.readable(x), arena.volume(layer.shape)
        finish, _held = plan_finish(y, ending, arena)
        job, scratch = self._job(layer, x, y, "output", GROUP)
        job = job._replace(matrices=address(filters), matrix_step=filters.stride(0), finish=finish)
        tiled.convolve(job, scratch=scratch)
        return y

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor, arena: Arena) -> Tensor:
        x, gradient = arena.readable(x), arena.readable(gradient)
        job, scratch = self._job(layer, x, gradient, "output_adjoint", GROUP_FOR_GRADIENT)
        floats, workers = layer.inputs * job.target.floats, min(numba.get_num_threads(), job.tiling.pieces)
        sums = arena.floats(workers * self.points * staggered(floats)).view(workers, self.points, -1)
        job = job._replace(matrices=address(sums), matrix_step=sums.stride(1))
        tiled.weight_gradient(job, scratch=scratch)
        taps = arena.floats(workers * math.prod(layer.kernel) * floats).view(workers, -1, floats)
        for points, result in zip(sums, taps, strict=True):
            self._transform_filters("filter_adjoint", points, result, floats)
        z, y, x_taps = layer.kernel
        total = torch.sum(taps, 0).view(y, x_taps, z, layer.inputs, -1)
        return total[..., : layer.outputs].permute(4, 3, 2, 0, 1)

    def _job(self, layer: Layer, x: Tensor, y: Tensor, role: str, group: int) -> tuple[tiled.Job, int]:
        """The kernels' record, as yet without its matrices, and the scratch memory that it takes."""
        tiling = plan_tiling(layer, self.along, numba.get_num_threads(), group)
        source, used = self._side(tiling, x, "input", 0)
        target, used = self._side(tiling, y, role, used)
        return tiled.Job(tiling, source, target, layer.inputs, plan_panels(target.floats), 0, 0), used

    def _side(self, tiling: Tiling, volume: Tensor, role: str, start: int) -> tuple[Side, int]:
        """Lay out one side's scratch memory from `start` on, and say where it ends."""
        floats = padded(volume.shape[1])
        z, y, x = (a.inputs if role == "input" else a.outputs for a in self.along)
        point_step = staggered(tiling.group * floats)
        slice_step = staggered(tiling.lines * tiling.x.points * point_step)
        stack = start + z * slice_step
        half = stack + tiling.z.points * point_step
        tile = half + staggered(tiling.y.points * x * floats)
        distant = ("target", "none", "source") if role == "output" else ("source", "source", "target")
        routines = triple(map(transform, self.along, [role] * 3, distant))
        steps, offsets = (point_step, slice_step), (start, stack, half, tile)
        side = Side(view(volume), floats, *routines, *steps, *offsets, copy_rectangle(), clear())
        return side, tile + staggered(y * x * floats)

    def _transform_filters(self, role: str, source: Tensor, target: Tensor, floats: int) -> None:
        """Between (y, x, z) taps and points, along y, then x, then z. The adjoint goes back the same way."""
        passes, outer, inner = [], 1, math.prod(a.taps for a in self.along)
        for a in (*self.along[1:], self.along[0]):
            outer, inner, taps = outer // a.parts, inner // a.taps, a.parts * a.taps
            sides = (taps, a.points, inner, a.taps * inner, 0)
            if role != "filter":
                sides = (a.points, taps, inner, 0, a.taps * inner)
            passes.append(tiled.Pass(transform(a, role, "none"), outer, *sides))
            outer *= a.points
        if role != "filter":
            passes.reverse()
        elements = sum(each.outer * each.after * each.inner for each in passes[:2])
        chunk = max(min(_FILTER_CHUNK, 2**16 // elements // LANES * LANES), 2 * LANES)
        ends = address(source), source.stride(0), address(target), target.stride(0)
        job = tiled.FilterTransform(*ends, floats, chunk, *passes)
        tiled.transform_filters(job, scratch=elements * chunk)
