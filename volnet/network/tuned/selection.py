"""The edges that only select voxels: maxima over windows, and crops."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from volnet.geometry import Box
from volnet.kernels.net import maxima
from volnet.kernels.net.jobs import address_of
from volnet.kernels.net.vectors import padded
from volnet.network.tuned.layer import Layer
from volnet.network.tuned.memory import Arena, view, window_offsets, windows


def _job(routine: Callable[[int], int], layer: Layer, x: Tensor, y: Tensor) -> tuple[maxima.Maximum, Any]:
    """The kernels' record, and the offsets that it points into."""
    offsets = window_offsets(x, layer.kernel, layer.dilation)
    compiled = routine(offsets.size if offsets.size <= maxima.UNROLLED else 0)
    ends = windows(x, layer.size, layer.stride), view(y)
    return maxima.Maximum(compiled, address_of(offsets), offsets.size, padded(x.shape[1]), *ends), offsets


class Maximum(torch.autograd.Function):
    """The maximum of each of a layer's windows. `x` has its padding."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: Layer, arena: Arena) -> Tensor:
        x, y = arena.readable(x), arena.volume(layer.shape)
        job, _held = _job(maxima.maximum, layer, x, y)
        maxima.run_bands(job)
        ctx.save_for_backward(x, y)
        ctx.layer, ctx.arena = layer, arena
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, y), layer = ctx.saved_tensors, ctx.layer
        gradient, sums = ctx.arena.readable(gradient), ctx.arena.zeros(x.shape)
        if x.stride() != sums.stride():  # the kernel finds a voxel of both by one offset
            x = ctx.arena.zeros(x.shape).copy_(x)
        job, _held = _job(maxima.maximum_gradient, layer, x, y)
        job = job._replace(gradient=view(gradient), sums=windows(sums, layer.size, layer.stride))
        # Where neighbouring bands add to the same voxels, even bands run first, and odd ones after.
        overlap = layer.reach[1] // layer.stride[1]
        band, turns = max(job.band, overlap), 2 if overlap else 1
        for turn in range(turns):
            maxima.run_bands(job._replace(first=turn * band, band=band, period=turns * band))
        return sums, None, None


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
        whole[..., *ctx.box.slices] = gradient
        return whole, None, None
