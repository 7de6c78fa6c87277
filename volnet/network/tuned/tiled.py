"""Convolution by Winograd or Fourier tiles: plans the kernels' work and their scratch memory."""

import functools
import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from volnet.kernels.net import tiled, tiles
from volnet.kernels.net.algorithms import Algorithm
from volnet.kernels.net.filters import Pass, Passes, transform_filters
from volnet.kernels.net.finish import Finish, Form
from volnet.kernels.net.jobs import View, address_of, staggered
from volnet.kernels.net.products import accumulate_stacks, multiply_stacks, plan_panels
from volnet.kernels.net.threads import thread_count
from volnet.kernels.net.tiled import Plan, Side, Tiling
from volnet.kernels.net.transforms import transform
from volnet.kernels.net.vectors import LANES, padded
from volnet.network.tuned.layer import Ending, Finishing, Layer, gathered_gradient, kernel_values, pack_panels
from volnet.network.tuned.memory import Arena, address, values, view

GROUP = 24  # columns of tiles that share each pass over the filters
GROUP_FOR_GRADIENT = 48  # here they are the summed axis, and share each pass over the sums
_FILTER_CHUNK = 128


def _divide_up(count: int, by: int) -> int:
    return -(-count // by)


def tiles_along(algorithm: Algorithm, size: int, gap: int) -> int:
    whole, rest = divmod(size, gap * algorithm.outputs)
    return whole * gap + min(gap, rest)


def _corners(layer: Layer, along: tuple[Algorithm, ...], z_gap: int) -> np.ndarray:
    """The first output voxel of each column, as (n, z, y, x)."""
    starts = [np.arange(layer.batch), np.arange(min(z_gap, layer.size[0]))]
    for algorithm, size, gap in zip(along[1:], layer.size[1:], layer.dilation[1:], strict=True):
        tile = np.arange(tiles_along(algorithm, size, gap))
        starts.append(tile // gap * gap * algorithm.outputs + tile % gap)
    return np.stack(np.meshgrid(*starts, indexing="ij"), -1).reshape(-1, 4).astype(np.int64)


def _bounds(steps: int, threads: int, share: float) -> np.ndarray:
    """Cut steps into pieces. Each round of one piece per thread takes a share of what is left.

    A piece has a cost of its own, so few are best, but the last must be small to keep all threads busy.
    """
    bounds = [0]
    while left := steps - bounds[-1]:
        size = math.ceil(left * (share / threads if threads > 1 else 1))
        bounds += [bounds[-1] + size * count for count in range(1, threads + 1) if size * count <= left]
    return np.array(bounds, np.int64)


@functools.cache
def _zeros(power: int) -> np.ndarray:
    return np.zeros(2**power, np.float32)


class _Work(NamedTuple):
    plan: Plan
    pieces: int
    scratch: int
    tables: tuple[np.ndarray, ...]  # that the plan points into


@dataclass(frozen=True)
class Tiled:
    """An algorithm for each of z, y and x."""

    along: tuple[Algorithm, ...]

    @functools.cached_property
    def points(self) -> int:
        """The matrix products for each tile."""
        return math.prod(a.points for a in self.along) // math.prod(a.parts for a in self.along)

    def filters(self, weight: Tensor, arena: Arena, *, reverse: bool = False) -> Tensor:
        kernel = kernel_values(weight, reverse=reverse).transpose(1, 2, 0, 3, 4)
        taps, passes = (
            pack_panels(kernel, 3, arena),
            self._passes("filter", kernel.shape[3] * padded(kernel.shape[4])),
        )
        filters, pieces = (
            arena.floats(self.points * passes.point_step),
            _divide_up(passes.floats, passes.chunk),
        )
        transform_filters()(pieces, passes, address(taps), address(filters), scratch=passes.scratch)
        return filters

    def convolve(self, layer: Layer, x: Tensor, filters: Tensor, ending: Ending, arena: Arena) -> Tensor:
        return self._run(layer, x, (filters, ending), None, arena)[0]

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor, arena: Arena) -> Tensor:
        return gathered_gradient(layer, self._run(layer, x, None, gradient, arena)[1])

    def gradients(
        self, back: Layer, gradient: Tensor, weight: Tensor, ending: Ending, x: Tensor, arena: Arena
    ) -> tuple[Tensor, Tensor]:
        """Of the input and of the weights, from the reversed layer, whose source is `gradient`."""
        for_x, shares = self._run(
            back, gradient, (self.filters(weight, arena, reverse=True), ending), x, arena
        )
        return for_x, gathered_gradient(back, shares, reverse=True)

    def _run(
        self,
        layer: Layer,
        x: Tensor,
        outputs: tuple[Tensor, Ending] | None,
        partner: Tensor | None,
        arena: Arena,
    ) -> tuple[Any, Any]:
        """The convolution by the filters in `outputs`, and the shares of their gradient with `partner`."""
        x, form = arena.readable(x), outputs[1].form if outputs else None
        work = self._work(layer, form, partner is not None, thread_count())
        finishing = outputs and Finishing(outputs[1], layer.shape, work.pieces, arena)
        convolving = (address(outputs[0]), finishing.record) if outputs and finishing else (0, Finish())
        summing, shares, x_step = (View(), 0), None, x.stride(4)
        if partner is not None:
            partner, taps = arena.readable(partner), math.prod(layer.kernel) * work.plan.passes.floats
            flat, (z, y, x_taps) = arena.floats(work.pieces * taps), layer.kernel
            shares = (
                values(flat).reshape(work.pieces, y, x_taps, z, layer.inputs, -1).transpose(0, 3, 1, 2, 4, 5)
            )
            summing, x_step = (view(partner), address(flat)), max(x_step, partner.stride(4))
        row = self.along[2].inputs * layer.dilation[2] * x_step + padded(max(layer.inputs, layer.outputs))
        run, zeros = tiled.convolve(bool(outputs), partner is not None), address_of(_zeros(row.bit_length()))
        run(work.pieces, work.plan, zeros, view(x), convolving, summing, scratch=work.scratch)
        return finishing and finishing.outcome(), shares

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (methods live as long as their module)
    def _work(self, layer: Layer, form: Form | None, weights: bool, threads: int) -> _Work:
        z, y, x = self.along
        z_gap = layer.dilation[0] if z.taps > 1 else layer.size[0]  # 2D: a column per slice
        corners, steps = _corners(layer, self.along, z_gap), _divide_up(layer.size[0], z_gap * z.outputs)
        inputs, outputs = padded(layer.inputs), padded(layer.outputs)
        group, panels = min(GROUP_FOR_GRADIENT if weights else GROUP, len(corners)), plan_panels(outputs)
        bounds = _bounds(_divide_up(len(corners), group) * steps, threads, 2 / 3 if weights else 1 / 2)
        slice_points, used = y.points * x.points // x.parts, 0

        def reserve(floats: int) -> int:
            nonlocal used
            used += staggered(floats)
            return used - staggered(floats)

        def side(role: str, floats: int, widest: int, pad: tuple[int, ...] = (0, 0, 0)) -> Side:
            step, stack_step = staggered(group * widest), staggered(group * floats)
            point_step = staggered(z.values(role) * step)
            ring = reserve((slice_points + 1) * point_step) + point_step, point_step, step
            routines = tiles.read_slices(y, x, role, tiles.unrollable(y, x, floats)), transform(z, role)
            return Side(*routines, floats, *pad, *ring, reserve(z.points * stack_step), stack_step)

        source = side("input", inputs, max(inputs, outputs) if form else inputs, layer.pad)
        target, partner, passes, multiply, accumulate = Side(), Side(), Passes(), 0, 0
        if form:
            # Results take their inputs' places, or with no transform along z those of the last point.
            routines = tiles.write_slices(y, x, form, tiles.unrollable(y, x, outputs)), transform(z, "output")
            ring = source.slices - source.point_step * (z.points == 1), source.point_step, source.slice_step
            step = staggered(group * outputs)
            target, multiply = (
                Side(*routines, outputs, 0, 0, 0, *ring, reserve(z.points * step), step),
                multiply_stacks(layer.inputs, outputs),
            )
        if weights:
            partner, accumulate = (
                side("output_adjoint", outputs, outputs),
                accumulate_stacks(layer.inputs, outputs),
            )
            passes = self._passes("filter_adjoint", layer.inputs * outputs)
        tiling = Tiling(
            *(
                address_of(corners),
                len(corners),
                group,
                steps,
                address_of(bounds),
                z_gap,
                *layer.dilation[1:],
            ),
            *(
                z.inputs,
                z.points,
                z.outputs,
                z.parts,
                slice_points // z.parts,
                reserve(tiles.half_floats(y, x)),
            ),
        )
        pace = _divide_up(panels.width * LANES, _divide_up(group, panels.rows))
        convolving = target, multiply, staggered(layer.inputs * outputs), pace
        summing = (
            partner,
            accumulate,
            passes,
            reserve(self.points * passes.point_step),
            reserve(passes.scratch),
        )
        return _Work(Plan(tiling, source, *convolving, *summing), len(bounds) - 1, used, (corners, bounds))

    @functools.lru_cache(maxsize=4096)  # noqa: B019
    def _passes(self, role: str, floats: int) -> Passes:
        passes, outer, inner = [], 1, math.prod(a.taps for a in self.along)
        for a in (*self.along[1:], self.along[0]):
            outer, inner = outer // a.parts, inner // a.taps
            passes.append(Pass(transform(a, role), outer, a.parts * a.taps, a.parts, a.points, inner))
            outer *= a.points
        elements = Passes(*passes, chunk=1).scratch
        chunk = max(min(_FILTER_CHUNK, 2**16 // elements // LANES * LANES), 2 * LANES)
        return Passes(*passes, floats, chunk, staggered(floats))
