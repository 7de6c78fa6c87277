"""The methods that transform nothing: one product over all taps, and PyTorch's convolution."""

import math
import operator
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.grad import conv3d_weight

from volnet.geometry import Box, Triple
from volnet.kernels.net import taps
from volnet.kernels.net.jobs import cut_rows
from volnet.kernels.net.packing import pack
from volnet.kernels.net.products import plan_panels
from volnet.kernels.net.vectors import padded
from volnet.network.tuned.layer import Ending, Finishing, Layer
from volnet.network.tuned.memory import Arena, address, assign, values, view
from volnet.network.tuned.packing import Order, plan_packing, weight_gradient_from
from volnet.network.tuned.voxelwise import apply_ending

_ORDER = Order("", "zyxi")


def _with_padding(layer: Layer, x: Tensor, arena: Arena) -> Tensor:
    if layer.pad == (0, 0, 0) and all(map(operator.le, layer.extent, x.shape[2:])):
        return arena.readable(x, vectors=False)
    inner = Box.of(x.shape[2:], layer.pad)
    size = tuple(map(max, layer.extent, inner.stop))
    flat = arena.floats(layer.batch * layer.inputs * math.prod(size))
    whole = flat.view(layer.batch, *size, layer.inputs).permute(0, 4, 1, 2, 3)
    for axis, part in enumerate(inner.slices, 2):
        margins = values(whole).swapaxes(0, axis)
        margins[: part.start] = margins[part.stop :] = 0
    assign(whole[..., *inner.slices], x)
    return whole


@dataclass(frozen=True)
class Taps:
    """With `phases` it is transposed: each result is a block of that size, with filters for each voxel."""

    phases: Triple | None = None

    def filters(self, weight: Tensor, arena: Arena, *, reverse: bool = False) -> Tensor:
        """With phases, `weight` is a transposed convolution's: (in, out, z, y, x)."""
        order = Order("zyx", "o") if self.phases else _ORDER.reversed() if reverse else _ORDER
        plan, _held = plan_packing(weight.shape, weight.stride(), order, "panels")
        filters = arena.floats(plan.matrices * plan.floats)
        pack()(plan.pieces, plan, address(weight), address(filters))
        return filters

    def convolve(self, layer: Layer, x: Tensor, filters: Tensor, ending: Ending, arena: Arena) -> Tensor:
        x, phases = _with_padding(layer, x, arena), self.phases or (1, 1, 1)
        source, _held = layer.windows(x, layer.inputs)
        shape = (*layer.shape[:2], *(n * by for n, by in zip(layer.size, phases, strict=True)))
        rows = cut_rows(source.firsts.rows)
        finishing = Finishing(ending, shape, rows.pieces, arena)
        run = taps.convolve(plan_panels(padded(layer.outputs)), ending.form)
        run(rows.pieces, rows, source, address(filters), phases, finishing.record)
        return finishing.outcome()

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor, arena: Arena) -> Tensor:
        x, gradient = _with_padding(layer, x, arena), arena.readable(gradient)
        (source, _held), floats = layer.windows(x, layer.inputs), padded(layer.outputs)
        # A share costs about as much to clear and to add up as ten voxels do to multiply.
        rows = cut_rows(source.firsts.rows, 8, least=-(-200 // layer.size[2]))
        shares = arena.floats(rows.pieces * source.depth * floats)
        taps.weight_gradient(plan_panels(floats))(
            rows.pieces, rows, source, view(gradient), floats, address(shares)
        )
        return weight_gradient_from(layer, _ORDER, shares, rows.pieces)


def _exact_input(layer: Layer, x: Tensor) -> Tensor:
    whole = torch.nn.functional.pad(x, layer.margins(x)) if any(layer.margins(x)) else x
    return whole[..., *Box.of(layer.extent).slices].contiguous(memory_format=torch.channels_last_3d)


@dataclass(frozen=True)
class Direct:
    """PyTorch's own convolution."""

    def filters(self, weight: Tensor, arena: Arena, *, reverse: bool = False) -> Tensor:
        kernel = weight.transpose(0, 1).flip(2, 3, 4) if reverse else weight
        return kernel.contiguous(memory_format=torch.channels_last_3d)

    def convolve(self, layer: Layer, x: Tensor, filters: Tensor, ending: Ending, arena: Arena) -> Tensor:
        sums = torch.conv3d(_exact_input(layer, x), filters, None, layer.stride, 0, layer.dilation)
        return apply_ending(sums, ending, arena)

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor, arena: Arena) -> Tensor:
        shape = (layer.outputs, layer.inputs, *layer.kernel)
        return conv3d_weight(_exact_input(layer, x), shape, gradient, layer.stride, 0, layer.dilation)
