"""What an ONNX tensor that depends on the input stands for, and the operator that is being translated."""

import contextlib
import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from typing import Any

import numpy as np

from volnet.fields import AXES
from volnet.network.onnx_import.layers import Layer, Misfit, Unsupported


def in_volnet_order(array: np.ndarray, axes: str) -> np.ndarray:
    """`(n, c, z, y, x)`, from an array with some of those axes."""
    lacking = "".join(axis for axis in "nczyx" if axis not in axes)
    return np.einsum(f"{axes}{lacking}->nczyx", array.reshape(array.shape + (1,) * len(lacking)))


@dataclass
class Survey:
    """What a translation has met so far, along z, y and x."""

    densities: list[dict[int, Fraction]] = field(
        default_factory=lambda: [{}, {}, {}]
    )  # the first of each size
    uneven: list[int] = field(default_factory=lambda: [0, 0, 0])  # windows that drop or overhang


@dataclass(frozen=True)
class Operator:
    type: str
    attributes: dict[str, Any]
    place: str
    """How a message names it."""
    module: str | None
    """The name of its weights' owner in the original net."""
    opset: int
    outputs: int
    survey: Survey

    def get(self, key: str, default: Any = None) -> Any:
        return self.attributes.get(key, default)


@dataclass(frozen=True, eq=False)
class Tensor:
    """A layer, with a letter of "nczyx" for each of the tensor's axes. Those that it lacks have size 1."""

    layer: Layer
    axes: str
    batch: int
    space: str
    """The order of z, y and x in the net's input."""

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.batch if axis == "n" else self.layer.shape[AXES.index(axis)] for axis in self.axes)

    def of(self, layer: Layer) -> "Tensor":
        return replace(self, layer=layer)

    def as_axes(self, axes: str) -> "Tensor":
        """The same tensor under other letters, which may differ only for axes of size 1."""
        renamed = replace(self, axes=axes)
        if len(axes) != len(self.axes) or renamed.shape != self.shape or _long(renamed) != _long(self):
            raise Unsupported(f"takes the axes {self.axes} for {axes}")
        return renamed

    def as_usual(self) -> "Tensor":
        """As convolutions, pooling and norms take it."""
        with contextlib.suppress(Unsupported):
            return self.as_axes(self.usual_axes(len(self.axes)))
        if not self.axes.startswith("nc"):
            raise Unsupported(f"takes a tensor with the axes {self.axes} for one that starts with nc")
        return self

    def usual_axes(self, rank: int) -> str:
        return ("nc" + self.space.rjust(3, "z")[5 - rank :])[-rank:] if rank else ""

    def axis(self, index: Any) -> int:
        """The place in (c, z, y, x) of one of the tensor's axes."""
        if (letter := self.axes[int(index)]) == "n":
            raise Unsupported("works across the batch")
        return AXES.index(letter)

    def spatial(self, values: Sequence[Any], default: Any) -> list[Any]:
        """For z, y and x, from a value for each of the last axes of a usual tensor."""
        given = dict(zip(self.axes[2:], values, strict=True))
        return [given.get(axis, default) for axis in "zyx"]

    def per_channel(self, constant: np.ndarray) -> np.ndarray:
        """A constant that is broadcast against this tensor, with a value for each channel."""
        if constant.ndim > len(self.axes):
            raise Unsupported("has a constant with more axes than its input")
        values = constant.reshape((1,) * (len(self.axes) - constant.ndim) + constant.shape)
        first = values[tuple(slice(None if axis == "c" else 1) for axis in self.axes)]
        if (first != values).any() and not np.isnan(values).any():
            raise Unsupported("has a constant that differs from voxel to voxel")
        return np.broadcast_to(first.ravel(), self.layer.channels)


def _long(tensor: Tensor) -> list[str]:
    return [axis for axis, size in zip(tensor.axes, tensor.shape, strict=True) if size > 1]


@dataclass(frozen=True, eq=False)
class Reshaped:
    """A tensor with its axes split or merged, as exporters spell a group norm or a global mean."""

    tensor: Tensor
    shape: tuple[int, ...]

    @property
    def groups(self) -> int:
        """For a shape of (n, groups, ...)."""
        tensor = self.tensor.as_usual()
        if len(self.shape) < 3 or self.shape[0] != tensor.batch or tensor.layer.channels % self.shape[1]:
            raise Unsupported("works on a tensor whose channels and voxels a Reshape has mixed")
        return self.shape[1]


def reshaped(x: Tensor | Reshaped, shape: Sequence[int]) -> Tensor | Reshaped:
    tensor, shape = x if isinstance(x, Tensor) else x.tensor, tuple(shape)
    if math.prod(shape) != math.prod(tensor.shape):
        raise Misfit(f"turns the shape {list(tensor.shape)} into {list(shape)}")
    if shape == tensor.shape:
        return tensor
    if len(shape) > 5 or [n for n in shape if n > 1] != [n for n in tensor.shape if n > 1]:
        return Reshaped(tensor, shape)
    long = _long(tensor)
    usual = replace(tensor, axes=tensor.usual_axes(len(shape)))
    if usual.shape == shape and _long(usual) == long:
        return usual
    # Of the axes of size 1, the last are given their letters first, so that a 2D net's are not z.
    spare = [axis for axis in "zncyx" if axis not in long][-shape.count(1) :]
    spare.sort(key="nczyx".index)
    return replace(tensor, axes="".join(long.pop(0) if n > 1 else spare.pop(0) for n in shape))
