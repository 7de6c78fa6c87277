"""The net while it is translated: a layer for each operator, at one size of input.

A layer becomes a spec's node, and its links the edges into it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import format_shape
from volnet.spec.edges import EDGE_TYPES, ONE
from volnet.spec.functions import Activation
from volnet.spec.windows import FIRST, Window


class Unsupported(Exception):
    """An operator is used in a way that no spec can say. The message completes "It ..."."""


class Misfit(InputError):
    """The net does not run at this size of input."""


@dataclass
class Link:
    source: "Layer"
    keys: dict[str, Any] = field(default_factory=lambda: {"type": "identity"})
    weight: np.ndarray | None = None
    name: str | None = None


@dataclass(eq=False)
class Layer:
    """It combines its links, and then applies `linear`, `bias`, `norm` and `activation`."""

    shape: tuple[int, ...]  # c, z, y, x
    density: tuple[Fraction, ...]  # its voxels for each of the input, along z, y and x. 0 once reduced.
    links: list[Link] = field(default_factory=list)
    combine: dict[str, Any] = field(default_factory=dict)  # the node's keys; none for a sum
    linear: np.ndarray | None = None  # a factor for each channel, or a matrix (out, in). Fusion removes it.
    bias: np.ndarray | None = None
    norm: dict[str, Any] = field(default_factory=dict)  # the node's keys
    norm_state: dict[str, np.ndarray] = field(default_factory=dict)
    activation: Activation | None = None

    @property
    def channels(self) -> int:
        return self.shape[0]

    def then(self, **steps: Any) -> "Layer":
        """A layer that applies these to this one."""
        return Layer(self.shape, self.density, [Link(self)], **steps)

    def mapped(self, linear: Any, bias: Any = 0.0) -> "Layer":
        """Each voxel's channels times a number, a number for each, or a matrix, plus a bias."""
        linear = np.broadcast_to(linear, self.channels) if np.ndim(linear) < 2 else linear
        bias = np.broadcast_to(bias, len(linear))
        shape = (len(linear), *self.shape[1:])
        return Layer(shape, self.density, [Link(self)], linear=linear, bias=bias if bias.any() else None)

    def through(
        self,
        keys: dict[str, Any],
        weight: np.ndarray | None = None,
        channels: int = 0,
        name: str | None = None,
    ) -> "Layer":
        """The layer at the end of an edge with these keys."""
        edge = EDGE_TYPES[keys["type"]].model_validate({"from": "", "to": "", **keys})
        windows = edge.windows(edge.spacing(ONE))
        size = [window.size(n) for window, n in zip(windows, self.shape[1:], strict=True)]
        if min(size) < 1:
            raise Misfit(f"leaves nothing of {format_shape(self.shape[1:])} voxels")
        density = tuple(w.forward(FIRST).slope * d for w, d in zip(windows, self.density, strict=True))
        return Layer((channels or self.channels, *size), density, [Link(self, keys, weight, name)])


def combined(layers: Sequence[Layer], how: str, axis: int = 0) -> Layer:
    """Axes of size 1 are broadcast."""
    shape = []
    for index, sizes in enumerate(zip(*(each.shape for each in layers), strict=True)):
        joins = how == "concat" and index == axis
        if not joins and len(set(sizes) - {1}) > 1:
            raise Misfit(f"combines {' and '.join(format_shape(each.shape) for each in layers)}")
        shape.append(sum(sizes) if joins else max(sizes))
    density = tuple(map(max, zip(*(each.density for each in layers), strict=True)))
    keys = {} if how == "sum" else {"combine": how, "axis": axis}
    return Layer(tuple(shape), density, list(map(Link, layers)), keys)


def padding_of(windows: Sequence[Window]) -> Any:
    """The shortest `padding` that gives these windows."""
    before, after = [each.before for each in windows], [each.after for each in windows]
    if not any(before + after):
        return "valid"
    if all(each == each.same(each.span, each.stride) for each in windows):
        return "same"
    return before if before == after else [before, after]


def in_order(outputs: Sequence[Layer]) -> list[Layer]:
    """The layers that these need, each after its sources."""
    done: dict[Layer, None] = {}
    waiting = list(reversed(outputs))
    while waiting:
        if sources := [link.source for link in waiting[-1].links if link.source not in done]:
            waiting += reversed(sources)
        else:
            done[waiting.pop()] = None
    return list(done)
