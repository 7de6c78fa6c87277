"""The edges that only select voxels: maxima over windows, and crops."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from volnet.geometry import Box
from volnet.kernels.net import maxima
from volnet.kernels.net.jobs import cut_rows
from volnet.kernels.net.taps import Windows
from volnet.kernels.net.vectors import padded
from volnet.network.tuned.layer import Ending, Finishing, Layer
from volnet.network.tuned.memory import Arena, assign, view, windows
from volnet.network.tuned.voxelwise import apply_ending


def _unrolled(source: Windows) -> int:
    return source.depth if source.depth <= maxima.UNROLLED else 0


class Maximum(NamedTuple):
    """The maximum of each of a layer's windows. The input has its padding."""

    layer: Layer
    arena: Arena

    def forward(self, x: Tensor, *others: Any) -> tuple[Tensor, list[Tensor]]:
        x, y = self.arena.readable(x), self.arena.volume(self.layer.shape)
        (source, _held), rows = self.layer.windows(x), cut_rows(view(y).rows)
        maxima.maximum(_unrolled(source))(rows.pieces, rows, source, padded(x.shape[1]), view(y))
        return y, [y]

    def backward(
        self, x: Tensor, kept: list[Tensor], gradient: Tensor, ending: Ending, needed: list[bool]
    ) -> list[Tensor | None]:
        layer, (y,) = self.layer, kept
        if layer.kernel != layer.stride or layer.dilation != (1, 1, 1) or layer.extent != x.shape[2:]:
            return [apply_ending(self._add_gradients(x, y, gradient), ending, self.arena)]
        rows, ending = cut_rows(view(y).rows), ending._replace(result=x)
        finishing = Finishing(ending, x.shape, rows.pieces, self.arena)
        run = maxima.spread_gradient(ending.form)
        ends = view(y), view(gradient), finishing.record
        run(rows.pieces, rows, layer.kernel, *ends, scratch=layer.size[2] * finishing.record.floats)
        return [finishing.outcome()]

    def _add_gradients(self, x: Tensor, y: Tensor, gradient: Tensor) -> Tensor:
        layer, sums = self.layer, self.arena.zeros(x.shape)
        if x.stride() != sums.stride():  # the kernel finds a voxel of both by one offset
            x = assign(self.arena.volume(x.shape), x)
        x = self.arena.readable(x)
        source, _held = layer.windows(x)
        views = view(y), view(gradient), windows(sums, layer.size, layer.stride)
        # Where neighbouring bands add to the same voxels, even bands run first, and odd ones after.
        overlap = layer.reach[1] // layer.stride[1]
        height, turns = max(4, overlap), 2 if overlap else 1
        for first in range(0, turns * height, height):
            count = len(range(first, layer.size[1], turns * height))
            bands = maxima.Bands(first, height, turns * height, count)
            run = maxima.add_gradient(_unrolled(source))
            run(layer.batch * count, bands, source, padded(x.shape[1]), *views)
        return sums


class Crop(torch.autograd.Function):
    """A view of a box. Slicing would give its gradient three fresh buffers, none of them channels-last."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, box: Box, arena: Arena) -> Tensor:
        ctx.shape, ctx.box, ctx.arena = x.shape, box, arena
        return x[..., *box.slices]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        whole = ctx.arena.zeros(ctx.shape)
        assign(whole[..., *ctx.box.slices], gradient)
        return whole, None, None
