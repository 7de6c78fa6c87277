"""The methods that transform nothing: one product over all taps, and PyTorch's convolution."""

import math
from dataclasses import dataclass

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn.grad import conv3d_weight

from volnet.geometry import Box, Triple
from volnet.kernels.net import taps
from volnet.kernels.net.jobs import address_of
from volnet.kernels.net.products import plan_panels
from volnet.kernels.net.vectors import padded
from volnet.network.tuned.layer import Ending, Layer, pack_panels, plan_finish
from volnet.network.tuned.memory import Arena, address, view, window_offsets, windows
from volnet.network.tuned.voxelwise import scale


def _gather(layer: Layer, x: Tensor, arena: Arena) -> tuple[Tensor, np.ndarray]:
    """The input with its padding, and the offsets from a window's first value to all of them."""
    if any(layer.margins(x)):
        inner = Box.of(x.shape[2:], layer.pad)
        size = tuple(map(max, layer.extent, inner.stop))
        flat = arena.floats(layer.batch * layer.inputs * math.prod(size)).zero_()
        whole = flat.view(layer.batch, *size, layer.inputs).permute(0, 4, 1, 2, 3)
        whole[..., *inner.slices] = x
        x = whole
    x = arena.readable(x, vectors=False)
    return x, np.add.outer(window_offsets(x, layer.kernel, layer.dilation), np.arange(layer.inputs)).ravel()


def _job(layer: Layer, x: Tensor, offsets: np.ndarray, lookup: str, matrices: Tensor) -> taps.Job:
    source, panels = windows(x, layer.size, layer.stride), plan_panels(padded(layer.outputs), lookup)
    return taps.Job(source, address_of(offsets), offsets.size, panels, address(matrices))


@dataclass(frozen=True)
class Taps:
    """With `phases` it is transposed: each result is a block of that size, with filters for each voxel."""

    phases: Triple | None = None

    def filters(self, weight: Tensor, arena: Arena) -> Tensor:
        """With phases, `weight` is a transposed convolution's: (in, out, z, y, x)."""
        if self.phases is None:
            return pack_panels(weight.permute(2, 3, 4, 1, 0).flatten(0, 3))
        return pack_panels(weight.permute(2, 3, 4, 0, 1))

    def convolve(self, layer: Layer, x: Tensor, filters: Tensor, ending: Ending, arena: Arena) -> Tensor:
        x, offsets = _gather(layer, x, arena)
        phases = taps.Phases(*(self.phases or (1, 1, 1)))
        y = arena.volume((*layer.shape[:2], *(n * by for n, by in zip(layer.size, phases, strict=True))))
        finish, _held = plan_finish(y, ending, arena)
        job = _job(layer, x, offsets, "depth", filters)._replace(phases=phases, finish=finish)
        taps.convolve(job, scratch=taps.SPAN * finish.floats)
        return y

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor, arena: Arena) -> Tensor:
        (x, offsets), gradient = _gather(layer, x, arena), arena.readable(gradient)
        floats = padded(layer.outputs)
        sums = arena.floats(numba.get_num_threads() * offsets.size * floats).zero_()
        taps.weight_gradient(_job(layer, x, offsets, "rows", sums)._replace(gradient=view(gradient)))
        total = sums.view(-1, *layer.kernel, layer.inputs, floats).sum(0)
        return total[..., : layer.outputs].permute(4, 3, 0, 1, 2)


def _exact_input(layer: Layer, x: Tensor) -> Tensor:
    whole = torch.nn.functional.pad(x, layer.margins(x)) if any(layer.margins(x)) else x
    return whole[..., *Box.of(layer.extent).slices].contiguous(memory_format=torch.channels_last_3d)


@dataclass(frozen=True)
class Direct:
    """PyTorch's own convolution."""

    def filters(self, weight: Tensor, arena: Arena) -> Tensor:
        return weight.contiguous(memory_format=torch.channels_last_3d)

    def convolve(self, layer: Layer, x: Tensor, filters: Tensor, ending: Ending, arena: Arena) -> Tensor:
        sums = torch.conv3d(_exact_input(layer, x), filters, None, layer.stride, 0, layer.dilation)
        if ending.addend is not None:
            sums += ending.addend
        ones = torch.ones(layer.outputs, dtype=x.dtype)
        return scale(sums, None, ones, ending.bias, ending.function, arena)

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor, arena: Arena) -> Tensor:
        shape = (layer.outputs, layer.inputs, *layer.kernel)
        return conv3d_weight(_exact_input(layer, x), shape, gradient, layer.stride, 0, layer.dilation)
