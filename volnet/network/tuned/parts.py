"""At inference: a grouped or overlapping transposed convolution, as plain ones into parts of its output.

Each phase of a transposed convolution's output takes every stride-th tap, in reverse:

    size 3, stride 2, 1 trimmed in front     y[2i] = w[1] x[i]        y[2i + 1] = w[2] x[i] + w[0] x[i + 1]
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from volnet.geometry import Triple, triple
from volnet.kernels.net.vectors import LANES
from volnet.network.tuned import channelwise, separable
from volnet.network.tuned.convolution import Convolver
from volnet.network.tuned.layer import Ending, Layer
from volnet.network.tuned.memory import Arena, values
from volnet.spec.windows import Spread, Window


class Phase(NamedTuple):
    """Along one axis: the results that a correlation with these taps gives, from input voxel `first` on."""

    results: slice
    taps: tuple[int, ...]
    first: int
    stride: int = 1
    dilation: int = 1


def phases_along(window: Window, size: int, dilation: int) -> Iterator[Phase]:
    if not isinstance(window, Spread):
        yield Phase(slice(None), tuple(range(size)), -window.before, window.stride, dilation)
        return
    for start in range(window.stride):
        taps = range((start + window.before) % window.stride, size, window.stride)[::-1]
        first = (start + window.before - taps[0]) // window.stride
        yield Phase(slice(start, None, window.stride), tuple(taps), first)


def with_taps(weight: np.ndarray, phases: Sequence[Phase]) -> np.ndarray:
    """The part of a kernel that a phase along each of z, y and x takes."""
    z, y, x = np.ix_(*(each.taps for each in phases))
    return weight[..., z, y, x]


@dataclass
class Rewritten:
    """Runs an edge as other convolutions, whose weights it keeps until the edge's change."""

    edge: str
    engine: str
    choices: dict[str, str]
    arena: Arena
    _weight: np.ndarray = field(default_factory=lambda: np.empty(0), repr=False)
    _parts: dict[str, tuple[Convolver, Tensor]] = field(default_factory=dict, repr=False)

    def notice(self, weight: Tensor) -> None:
        if not np.array_equal(self._weight, values(weight)):
            self._weight, self._parts = values(weight).copy(), {}

    def part(self, name: str, layer: Layer, make: Callable[[], np.ndarray]) -> tuple[Convolver, Tensor]:
        if name not in self._parts:
            weight = np.ascontiguousarray(make()).reshape(layer.outputs, -1, *layer.kernel)
            convolver = Convolver(f"{self.edge} {name}", self.engine, self.choices, self.arena)
            self._parts[name] = convolver, torch.from_numpy(weight)
        return self._parts[name]


class InParts(Rewritten):
    def __call__(
        self,
        x: Tensor,
        weight: Tensor,
        groups: int,
        windows: Sequence[Window],
        dilation: Triple,
        ending: Ending,
    ) -> Tensor:
        self.notice(weight)
        grouped = self._weight.reshape(groups, -1, *weight.shape[1:])
        if isinstance(windows[0], Spread):
            grouped = grouped.swapaxes(1, 2)  # to group, out, in, z, y, x
        size = [window.size(n) for window, n in zip(windows, x.shape[2:], strict=True)]
        y = ending.target
        y = self.arena.volume((len(x), groups * grouped.shape[1], *size)) if y is None else y
        along = [list(phases_along(*each)) for each in zip(windows, weight.shape[2:], dilation, strict=True)]
        x, before = self._padded(x, along, size)
        for index, phases in enumerate(itertools.product(*along)):
            kept = (slice(None), slice(None), *(each.results for each in phases))
            z0, y0, x0 = (each.first + n for each, n in zip(phases, before, strict=True))
            read = x[..., z0:, y0:, x0:]
            part = ending._replace(target=y[kept], addend=_at(ending.addend, kept))
            if y[kept].numel():
                self._convolve(str(index), read, grouped, phases, part)
        return y

    def _padded(self, x: Tensor, along: list[list[Phase]], size: list[int]) -> tuple[Tensor, list[int]]:
        """Once for all phases, and with how many voxels in front."""
        ends = []
        for phases, given, wanted in zip(along, x.shape[2:], size, strict=True):
            lasts = (
                p.first + (len(range(wanted)[p.results]) - 1) * p.stride + (len(p.taps) - 1) * p.dilation
                for p in phases
            )
            ends.append((max(-min(p.first for p in phases), 0), max(max(lasts) + 1 - given, 0)))
        if np.any(ends):
            x = separable.with_margins(x, ends, 0, self.arena)
        return x, [before for before, _ in ends]

    def _convolve(
        self, name: str, x: Tensor, grouped: np.ndarray, phases: Sequence[Phase], ending: Ending
    ) -> None:
        """Groups too narrow to fill vectors are taken several at a time, with zeros between their weights."""
        assert ending.target is not None
        groups, outputs, inputs = grouped.shape[:3]
        is_depthwise = inputs == outputs == 1
        filling = (n for n in range(1, groups) if groups % n == 0 and n * outputs % LANES == 0)
        count = groups if is_depthwise else next(filling, groups)
        _, taps, _, stride, dilation = zip(*phases, strict=True)
        size, kernel = triple(ending.target.shape[2:]), triple(map(len, taps))
        layer = Layer(len(x), count * inputs, count * outputs, size, kernel, dilation, stride)

        def weights(first: int) -> np.ndarray:
            own = with_taps(grouped[first : first + count], phases)
            return (
                own if is_depthwise else np.einsum("gh,goi...->gohi...", np.eye(count, dtype=own.dtype), own)
            )

        for first in range(0, groups, count):
            convolver, filters = self.part(f"{name}.{first}", layer, functools.partial(weights, first))
            made = slice(first * outputs, (first + count) * outputs)
            own = Ending(_at(ending.bias, made), _at(ending.addend, (slice(None), made)), ending.function)
            own, read = (
                own._replace(target=ending.target[:, made]),
                x[:, first * inputs : (first + count) * inputs],
            )
            if is_depthwise:
                channelwise.depthwise(layer, read, filters, own, self.arena)
            else:
                convolver(layer, read, filters, own)


def _at(x: Tensor | None, index: Any) -> Tensor | None:
    return None if x is None else x[index]
