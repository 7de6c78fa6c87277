"""Convolution by Winograd or Fourier tiles."""

import functools
import math
from dataclasses import dataclass

from torch import Tensor

from volnet.kernels.net import tiled
from volnet.kernels.net.filters import transform_filters
from volnet.kernels.net.finish import Finish, Form
from volnet.kernels.net.jobs import View
from volnet.kernels.net.threads import thread_count
from volnet.kernels.net.vectors import padded
from volnet.network.tuned.layer import Ending, Finishing, Layer
from volnet.network.tuned.memory import Arena, address, view, zeros_at
from volnet.network.tuned.packing import Order, plan_packing, weight_gradient_from
from volnet.network.tuned.tiling import Along, Work, count_points, plan_passes, plan_work

_ORDER = Order("yxz", "i")


@dataclass(frozen=True, eq=False)
class Tiled:
    """An algorithm for each of z, y and x."""

    along: Along

    @functools.cached_property
    def points(self) -> int:
        return count_points(self.along)

    def filters(self, weight: Tensor, arena: Arena, *, reverse: bool = False) -> Tensor:
        order = _ORDER.reversed() if reverse else _ORDER
        packing, _held = plan_packing(weight.shape, weight.stride(), order, "panels")
        passes = plan_passes(self.along, "filter", packing.floats)
        filters = arena.floats(self.points * passes.point_step)
        scratch = passes.scratch + packing.matrices * passes.chunk
        pieces = -(-passes.floats // passes.chunk)
        transform_filters()(pieces, packing, passes, address(weight), address(filters), scratch=scratch)
        return filters

    def convolve(self, layer: Layer, x: Tensor, filters: Tensor, ending: Ending, arena: Arena) -> Tensor:
        work = _work(layer, self, ending.form, False, thread_count())
        finishing = Finishing(ending, layer.shape, work.pieces, arena)
        self._run(layer, work, arena.readable(x), filters, finishing.record, None, None)
        return finishing.outcome()

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor, arena: Arena) -> Tensor:
        work = _work(layer, self, None, True, thread_count())
        shares = _shares(layer, work, arena)
        self._run(layer, work, arena.readable(x), None, Finish(), arena.readable(gradient), shares)
        return weight_gradient_from(layer, _ORDER, shares, work.pieces)

    def gradients(
        self, back: Layer, gradient: Tensor, weight: Tensor, ending: Ending, x: Tensor, arena: Arena
    ) -> tuple[Tensor, Tensor]:
        """Of the input and of the weights, from the reversed layer, whose source is `gradient`."""
        work = _work(back, self, ending.form, True, thread_count())
        filters = self.filters(weight, arena, reverse=True)
        finishing, shares = Finishing(ending, back.shape, work.pieces, arena), _shares(back, work, arena)
        self._run(back, work, arena.readable(gradient), filters, finishing.record, arena.readable(x), shares)
        return finishing.outcome(), weight_gradient_from(back, _ORDER.reversed(), shares, work.pieces)

    def _run(
        self,
        layer: Layer,
        work: Work,
        x: Tensor,
        filters: Tensor | None,
        finish: Finish,
        partner: Tensor | None,
        shares: Tensor | None,
    ) -> None:
        """Convolves if there are `filters`, and sums the weights' gradient if there are `shares`."""
        source, other = view(x), View() if partner is None else view(partner)
        row = self.along[2].inputs * layer.dilation[2] * max(source.x_step, other.x_step)
        zeros = zeros_at(row + padded(max(layer.inputs, layer.outputs)))
        addresses = (0 if each is None else address(each) for each in (filters, shares))
        run = tiled.convolve(filters is not None, shares is not None)
        run(work.pieces, work.plan, source, other, finish, zeros, *addresses, scratch=work.scratch)


@functools.lru_cache(maxsize=4096)
def _work(layer: Layer, method: Tiled, form: Form | None, weights: bool, threads: int) -> Work:
    return plan_work(layer, method.along, form, weights, threads)


def _shares(layer: Layer, work: Work, arena: Arena) -> Tensor:
    return arena.floats(work.pieces * math.prod(layer.kernel) * layer.inputs * padded(layer.outputs))
