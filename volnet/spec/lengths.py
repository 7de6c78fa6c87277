"""Relate every node's length along one axis to the first input's.

A length is `slope * n + extra`. That fixes the other inputs' sizes and the crops that a spec leaves
open, once for all sizes, and shows which `n` the net takes without dropping a voxel.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace

from volnet.spec.edges import Crop
from volnet.spec.windows import FIRST, SINGLE, Collapse, Length, Spread, Window
from volnet.spec.wiring import Wiring

_MOST_UNFILLED = 32


def end_to_end(lengths: Iterable[Length]) -> Length:
    return Length._make(map(sum, zip(*lengths, strict=True)))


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
        arriving = {name: length for name in self.net.into(node) if (length := self.arriving(name))}
        firm = [length for name, length in arriving.items() if length.slope and name not in self.open]
        complete = arriving and len(arriving) == len(self.net.into(node))
        if node in self.joined:
            if complete:
                self.give(node, end_to_end(arriving.values()))
        elif firm:
            self.give(node, firm[0])
        elif complete and not any(length.slope for length in arriving.values()):
            self.give(node, max(arriving.values()))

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
        sizes, reached = (1, 1), {net.inputs[0]}  # the other inputs take whatever size suits them
        for name, edge in net.edges_in_order():
            if edge.source not in reached:
                continue
            reached.add(edge.target)
            window = windows[name]
            length = window.forward(lengths[edge.source])
            if narrowed := narrow(*sizes, length):
                sizes = narrowed
            elif window.stride > 1 and not isinstance(window, Spread):
                period = math.gcd(int(length.slope * sizes[1] * window.stride), window.stride)
                windows[name] = replace(window, dropped=int(length.at(sizes[0]) * window.stride) % period)
                break
        else:
            break
    return lengths


def narrow(least: int, step: int, length: Length) -> tuple[int, int] | None:
    """Of the sizes `least + k * step`, those that make a length a whole number of 1 or more."""
    gain = length.slope * step
    short = -length.at(least) * gain.denominator
    if short.denominator != 1 or (not gain and length.extra < 1):
        return None
    least += step * (short.numerator * pow(gain.numerator, -1, gain.denominator) % gain.denominator)
    step *= gain.denominator
    lacking = math.ceil((1 - length.at(least)) / (length.slope * step)) if gain else 0
    return least + max(lacking, 0) * step, step
