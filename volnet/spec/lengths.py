"""Relate every node's length along one axis to the first input's.

A length is `slope * n + extra`. That fixes the other inputs' sizes and the crops that a spec leaves
open, once for all sizes, and shows which `n` the net takes without dropping a voxel.
"""

import dataclasses
import math
from collections import deque
from collections.abc import Iterable, Mapping
from fractions import Fraction

from volnet.spec.edges import Crop
from volnet.spec.windows import SINGLE, Collapse, Length, Spread, Window
from volnet.spec.wiring import Wiring

FIRST = Length(Fraction(1), Fraction(0))
_MOST_UNFILLED = 32


class _Solver:
    def __init__(self, net: Wiring, windows: Mapping[str, Window], axis: int) -> None:
        self.net, self.windows = net, windows
        self.joined = {name for name, node in net.nodes.items() if node.joins(axis + 1)}
        self.open = {
            name
            for name, edge in net.edges.items()
            if isinstance(edge, Crop) and edge.offset is None and edge.target not in self.joined
        }
        self.known: dict[str, Length] = {}
        self.ahead, self.behind = deque(net.nodes), deque[str]()

    def arriving(self, name: str) -> Length | None:
        if isinstance(self.windows[name], Collapse):
            return SINGLE
        source = self.known.get(self.net.edges[name].source)
        return source and self.windows[name].forward(source)

    def give(self, node: str, length: Length) -> None:
        if node not in self.known:
            self.known[node] = length
            self.ahead.extend(self.net.edges[name].target for name in self.net.out_of(node))
            self.behind.append(node)

    def _forward(self, node: str) -> None:
        arriving = {name: self.arriving(name) for name in self.net.into(node)}
        known = [length for length in arriving.values() if length]
        firm = [
            length for name, length in arriving.items() if length and length.slope and name not in self.open
        ]
        if firm and node not in self.joined:
            self.give(node, firm[0])
        elif known and len(known) == len(arriving):
            if node in self.joined:
                self.give(node, sum(known[1:], known[0]))
            elif not any(length.slope for length in known):
                self.give(node, max(known, key=lambda length: length.extra))

    def _backward(self, node: str) -> None:
        for name in self.net.into(node):
            if node not in self.joined and name not in self.open and not self.arriving(name):
                self.give(self.net.edges[name].source, self.windows[name].backward(self.known[node]))

    def propagate(self) -> None:
        while self.ahead or self.behind:
            if not self.ahead:
                self._backward(self.behind.popleft())
            elif (node := self.ahead.popleft()) not in self.known:
                self._forward(node)

    def solve(self) -> dict[str, Length]:
        self.propagate()
        for first in self.net.inputs:
            if first not in self.known:
                self.give(first, FIRST)
                for node in self.net.nodes:
                    self.propagate()
                    self._leave_uncropped(node)
                self.propagate()
        return self.known

    def _leave_uncropped(self, node: str) -> None:
        """Where nothing else fixes the two ends of an open crop, it crops as little as it can."""
        crops = [name for name in self.net.into(node) if name in self.open]
        if known := [length for name in crops if (length := self.arriving(name)) and length.slope]:
            self.give(node, min(known, key=lambda length: length.extra))
        for name in crops if node in self.known else ():
            self.give(self.net.edges[name].source, self.known[node])


def solve_lengths(net: Wiring, windows: dict[str, Window], axis: int) -> dict[str, Length]:
    """Each node's length along z, y or x (`axis` 0 to 2). Edges that disagree are not noticed here.

    A window that no input size can fill is replaced in `windows` by one that drops what is left over.
    """
    for _ in range(_MOST_UNFILLED):
        lengths = _Solver(net, windows, axis).solve()
        if not (unfilled := _first_unfilled(net, windows, lengths)):
            break
        name, left_over = unfilled
        windows[name] = dataclasses.replace(windows[name], dropped=left_over)
    return lengths


def _first_unfilled(
    net: Wiring, windows: Mapping[str, Window], lengths: Mapping[str, Length]
) -> tuple[str, int] | None:
    sizes, reached = (0, 1), {net.inputs[0]}  # the other inputs take whatever size suits them
    for name in (name for node in net.nodes for name in net.into(node)):
        edge, window = net.edges[name], windows[name]
        if edge.source not in reached:
            continue
        reached.add(edge.target)
        length = window.forward(lengths[edge.source])
        if narrowed := _narrow(*sizes, length):
            sizes = narrowed
        elif window.stride > 1 and not isinstance(window, Spread):
            period = math.gcd(int(length.slope * sizes[1] * window.stride), window.stride)
            return name, int(length.at(sizes[0]) * window.stride) % period
    return None


def _narrow(n: int, step: int, length: Length) -> tuple[int, int] | None:
    """Of the sizes `n + k * step`, those that make a length whole, in the same form."""
    gain = length.slope * step
    short = -length.at(n) * gain.denominator
    if short.denominator != 1:
        return None
    k = short.numerator * pow(gain.numerator, -1, gain.denominator) % gain.denominator
    return n + k * step, step * gain.denominator


def fitting_sizes(lengths: Iterable[Length]) -> tuple[int, int] | None:
    """The least `n` that makes every length a whole number of 1 or more, and the step to the next."""
    n, step, least = 0, 1, 1
    for length in set(lengths):
        if not (narrowed := _narrow(n, step, length)) or (not length.slope and length.extra < 1):
            return None
        n, step = narrowed
        if length.slope:
            least = max(least, math.ceil((1 - length.extra) / length.slope))
    return least + (n - least) % step, step
