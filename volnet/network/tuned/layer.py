"""What every way of convolving is told: the layer's geometry, and what follows its sums."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from volnet.geometry import Triple, triple
from volnet.kernels.net.activations import Finish, finish_rectangle
from volnet.kernels.net.jobs import View
from volnet.kernels.net.products import panel_width
from volnet.kernels.net.vectors import padded
from volnet.kernels.net.voxelwise import CONSTANTS
from volnet.network.tuned.memory import Arena, address, view


@dataclass(frozen=True)
class Layer:
    """A correlation. The input has `pad` zeros in front, and behind it as many as the output's size needs."""

    batch: int
    inputs: int
    outputs: int
    size: Triple  # of the output
    kernel: Triple
    dilation: Triple = (1, 1, 1)
    stride: Triple = (1, 1, 1)
    pad: Triple = (0, 0, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.batch, self.outputs, *self.size

    @property
    def reach(self) -> Triple:
        """From a window's first voxel to its last."""
        return triple((k - 1) * d for k, d in zip(self.kernel, self.dilation, strict=True))

    @property
    def extent(self) -> Triple:
        """The size of the input with its padding."""
        return triple((n - 1) * s + r + 1 for n, s, r in zip(self.size, self.stride, self.reach, strict=True))

    def reversed(self, input_size: Triple) -> "Layer":
        """The layer that, with the kernel flipped, gives the gradient of the input. The stride is 1."""
        pad = triple(r - p for r, p in zip(self.reach, self.pad, strict=True))
        return replace(self, inputs=self.outputs, outputs=self.inputs, size=input_size, pad=pad)

    def margins(self, x: Tensor) -> list[int]:
        """The padding of `x`, as `torch.nn.functional.pad` takes it."""
        axes = zip(self.pad, self.extent, x.shape[2:], strict=True)
        return [n for pad, extent, size in reversed(list(axes)) for n in (pad, max(extent - size - pad, 0))]


class Function(NamedTuple):
    """An activation of `kernels.net.activations`, with its arguments."""

    name: str = "identity"
    a: float = 1.0
    b: float = 0.0


class Ending(NamedTuple):
    """`function(sums + addend + bias)`."""

    bias: Tensor | None = None
    addend: Tensor | None = None
    function: Function = Function()


class Method(Protocol):
    """A way to convolve."""

    def filters(self, weight: Tensor, arena: Arena) -> Tensor:
        """An (out, in, z, y, x) kernel in the form that `convolve` takes."""

    def convolve(self, layer: Layer, x: Tensor, filters: Tensor, ending: Ending, arena: Arena) -> Tensor: ...

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor, arena: Arena) -> Tensor: ...


def constants_table(channels: int, rows: list[Tensor | None], function: Function) -> Tensor:
    """In whole vectors: the function's arguments, then rows of constants per channel, 0 by default."""
    table = torch.zeros(1 + CONSTANTS, padded(channels), dtype=torch.float32)
    values = table.numpy()
    values[0, :2] = function.a, function.b
    for index, row in enumerate(rows, 1):
        if row is not None:
            values[index, :channels] = row.detach().numpy()
    return table


def plan_finish(target: Tensor, ending: Ending, arena: Arena) -> tuple[Finish, object]:
    """The kernels' record of an ending, and the tensors that it points into."""
    table = constants_table(target.shape[1], [ending.bias], ending.function)
    addend = None if ending.addend is None else arena.readable(ending.addend)
    start, floats, routine = address(table), table.shape[1], finish_rectangle(ending.function.name)
    added = View(start + 2 * floats) if addend is None else view(addend)
    return Finish(routine, start, floats, added, view(target)), (table, addend)


def pack_panels(matrices: Tensor) -> Tensor:
    """(..., depth, columns) matrices as (..., floats), panel after panel, in whole vectors."""
    columns = padded(matrices.shape[-1])
    if columns > matrices.shape[-1]:
        matrices = torch.nn.functional.pad(matrices, (0, columns - matrices.shape[-1]))
    width = panel_width(columns)
    if columns % width == 0:  # equal panels take one copy
        return matrices.unflatten(-1, (-1, width)).transpose(-3, -2).contiguous().flatten(-3)
    return torch.cat([panel.flatten(-2) for panel in matrices.split(width, -1)], -1).contiguous()
