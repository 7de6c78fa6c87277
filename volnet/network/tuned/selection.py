"""The edges that only select voxels: maxima over windows, and crops."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from volnet.geometry import Box, Triple
from volnet.kernels.net import maxima
from volnet.kernels.net.jobs import address_of
from volnet.kernels.net.vectors import padded
from volnet.network.tuned.memory import Arena, address, view, window_offsets, windows

_BAND = 4  # rows in a piece of work, at least


class Window(NamedTuple):
    size: Triple
    dilation: Triple
    stride: Triple


def _run(
    window: Window, x: Tensor, y: Tensor, gradient: Tensor | None = None, sums: Tensor | None = None
) -> None:
    offsets = window_offsets(x, window.size, window.dilation)
    job = maxima.Maximum(
        routine=maxima.row_routine(offsets.size, gradient=sums is not None),
        source=windows(x, y.shape[2:], window.stride),
        result=view(y),
        offsets=address_of(offsets),
        taps=offsets.size,
        floats=padded(x.shape[1]),
        gradient=view(y if gradient is None else gradient),
        sums=0 if sums is None else address(sums),
        first=0,
        band=_BAND,
        period=_BAND,
    )
    overlap = (window.size[1] - 1) * window.dilation[1] // window.stride[1]
    if sums is None or not overlap:
        maxima.run_bands(job)
        return
    # Neighbouring bands add to the same voxels, so even bands run first, and odd ones after.
    band = max(_BAND, overlap)
    for first in (0, band):
        maxima.run_bands(job._replace(first=first, band=band, period=2 * band))


class Maximum(torch.autograd.Function):
    """The maxima of `size` windows."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, window: Window, size: Triple, arena: Arena) -> Tensor:
        x, y = arena.readable(x), arena.volume((*x.shape[:2], *size))
        _run(window, x, y)
        ctx.save_for_backward(x, y)
        ctx.window, ctx.arena = window, arena
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, y = ctx.saved_tensors
        sums = ctx.arena.zeros(x.shape)
        if x.stride() != sums.stride():  # the kernel finds a voxel of both by one offset
            x = ctx.arena.zeros(x.shape).copy_(x)
        _run(ctx.window, x, y, ctx.arena.readable(gradient), sums)
        return sums, None, None, None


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
