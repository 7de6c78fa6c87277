"""What every way of convolving is told: the layer's geometry, and what follows its sums."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from volnet.geometry import Triple, triple
from volnet.kernels.net.finish import Finish, Form
from volnet.kernels.net.jobs import View, address_of
from volnet.kernels.net.taps import Windows
from volnet.kernels.net.vectors import padded
from volnet.kernels.net.voxelwise import CONSTANTS
from volnet.network.tuned.memory import Arena, address, values, view, window_offsets, windows, zeros_at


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

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return self.batch, self.outputs, *self.size

    @functools.cached_property
    def reach(self) -> Triple:
        """From a window's first voxel to its last."""
        return triple((k - 1) * d for k, d in zip(self.kernel, self.dilation, strict=True))

    @functools.cached_property
    def extent(self) -> Triple:
        """The size of the input with its padding."""
        return triple((n - 1) * s + r + 1 for n, s, r in zip(self.size, self.stride, self.reach, strict=True))

    @functools.lru_cache(maxsize=4096)  # noqa: B019 (a layer is a few integers)
    def reversed(self, input_size: Triple) -> "Layer":
        """The layer that, with the kernel flipped, gives the gradient of the input. The stride is 1."""
        pad = triple(r - p for r, p in zip(self.reach, self.pad, strict=True))
        return replace(self, inputs=self.outputs, outputs=self.inputs, size=input_size, pad=pad)

    def windows(self, x: Tensor, channels: int = 1) -> tuple[Windows, np.ndarray]:
        """The kernels' record of the windows in a padded input, and the table that it points into."""
        offsets = window_offsets(x.stride(), self.kernel, self.dilation, channels)
        return Windows(windows(x, self.size, self.stride), address_of(offsets), offsets.size), offsets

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
    """`function(sums + addend + bias)`.

    With `result`, `sums + addend` is the gradient of that result of such an ending, and goes back through it:
    the outcome is the gradient before the function, and `bias` is overwritten with the bias's.
    """

    bias: Tensor | None = None
    addend: Tensor | None = None
    function: Function = Function()
    result: Tensor | None = None
    target: Tensor | None = None  # for the outcome, instead of new memory. It is written in whole vectors.

    @property
    def form(self) -> Form:
        return Form(self.function.name, self.addend is not None, self.result is not None)


class Method(Protocol):
    """A way to convolve."""

    def filters(self, weight: Tensor, arena: Arena, *, reverse: bool = False) -> Tensor:
        """An (out, in, z, y, x) kernel in the form that `convolve` takes, or that of the reversed layer."""

    def convolve(self, layer: Layer, x: Tensor, filters: Tensor, ending: Ending, arena: Arena) -> Tensor: ...

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor, arena: Arena) -> Tensor: ...


def constants_table(channels: int, rows: list[Tensor | None], function: Function) -> np.ndarray:
    """In whole vectors: the function's arguments, then rows of constants per channel, 0 by default."""
    table = np.zeros((1 + CONSTANTS, padded(channels)), np.float32)
    table[0, :2] = function.a, function.b
    for index, row in enumerate(rows, 1):
        if row is not None:
            table[index, :channels] = values(row)
    return table


@functools.cache
def _arguments(function: Function) -> Tensor:
    return torch.tensor(function[1:], dtype=torch.float32, device="cpu")


class Finishing:
    """The kernels' record of an ending, with the memory that it points into."""

    def __init__(self, ending: Ending, shape: tuple[int, ...], pieces: int, arena: Arena) -> None:
        self._target = arena.volume(shape) if ending.target is None else ending.target
        self._read = [None if x is None else arena.readable(x) for x in (ending.addend, ending.result)]
        self._bias, self._totals, floats = ending.bias, None, padded(shape[1])
        bias, totals = zeros_at(floats), 0
        if ending.result is not None:
            self._totals = np.empty((pieces, floats), np.float32)
            totals = address_of(self._totals)
        elif (given := ending.bias) is not None:
            if floats > shape[1] or given.stride() != (1,) or given.dtype != torch.float32:
                given = torch.nn.functional.pad(given.float(), (0, floats - shape[1])).contiguous()
            self._bias, bias = given, address(given)
        addend, result = (View() if x is None else view(x) for x in self._read)
        arguments = address(_arguments(ending.function))
        self.record = Finish(arguments, bias, floats, view(self._target), addend, result, totals)

    def outcome(self) -> Tensor:
        """Once the kernel has run."""
        if self._totals is not None and self._bias is not None:
            np.add.reduce(self._totals[:, : self._target.shape[1]], out=values(self._bias))
        return self._target
