"""Check that the edges into each node fit one another at every size.

Along each axis, a node's length is `slope * n + extra`, where the first input's is `n`. That fixes the other
inputs' sizes and the crops that a spec leaves open, and shows which `n` drop no voxel.
"""

import math
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from volnet.fields import AXES, LARGEST, SpecError
from volnet.geometry import Triple, format_shape, triple
from volnet.spec.edges import ONE, Crop, Weighted
from volnet.spec.windows import FIRST, SINGLE, Collapse, Length, Spread, Window
from volnet.spec.wiring import Wiring

_MOST_UNFILLED = 32
_VERBS = {
    "sum": "sums",
    "mean": "averages",
    "product": "multiplies",
    "max": "takes the maximum of",
    "concat": "concatenates",
}


def combination(net: Wiring, node: str, shapes: Mapping[str, Sequence[int]]) -> str:
    """`node "m" sums "a" (8 x 4 x 4 x 4) and "b" (8 x 6 x 6 x 6)`"""
    parts = [f'"{name}" ({format_shape(shape)})' for name, shape in shapes.items()]
    return f'node "{node}" {_VERBS[net.nodes[node].combine]} {" and ".join(parts)}'


class Fit:
    """Each node's `lengths`, the `crops` that were open, all `windows`, and the first input's valid sizes."""

    def __init__(
        self, net: Wiring, windows: Mapping[str, list[Window]], delivered: Mapping[str, int]
    ) -> None:
        self.net, self._delivered = net, delivered
        _check_subsampling(net, windows)
        by_axis = [{name: each[axis] for name, each in windows.items()} for axis in range(3)]
        self._solved = [_solve_lengths(net, by_axis[axis], axis) for axis in range(3)]
        self.windows = {name: [along[name] for along in by_axis] for name in windows}
        self.lengths = {node: [solved[node] for solved in self._solved] for node in net.inputs}
        self.crops: dict[str, Crop] = {}
        self._arriving: dict[str, list[Length]] = {}
        for node in filter(net.into, net.nodes):
            for name in net.into(node):
                self._follow(name)
            self.lengths[node] = [self._combine(node, axis) for axis in range(3)]
            self._check_channels(node)
        self.smallest, self.step = map(triple, zip(*map(self._sizes, range(3)), strict=True))

    def local_edges(self, axis: int) -> list[tuple[str, str, Window]]:
        """The source, target and window of each edge in order, but for those that carry a reduced axis."""
        local = (each for each in self.net.edges_in_order() if self._arriving[each[0]][axis].slope)
        return [(edge.source, edge.target, self.windows[name][axis]) for name, edge in local]

    def _follow(self, name: str) -> None:
        edge = self.net.edges[name]
        source = self.lengths[edge.source]
        if isinstance(edge, Crop) and edge.offset is None:
            totals = []
            for axis, length in enumerate(source):
                wanted = self._solved[axis][edge.target]
                fits = length.slope == wanted.slope and not self.net.nodes[edge.target].joins(axis + 1)
                totals.append(max(math.floor(length.extra - wanted.extra), 0) if fits else 0)
            self.crops[name] = edge.model_copy(update=_halves(totals))
            self.windows[name] = self.crops[name].windows(ONE)
        self._arriving[name] = [w.forward(n) for w, n in zip(self.windows[name], source, strict=True)]

    def _combine(self, node: str, axis: int) -> Length:
        along = {name: self._arriving[name][axis] for name in self.net.into(node)}
        if self.net.nodes[node].joins(axis + 1):
            return _end_to_end(along.values())
        first, *others = [name for name in along if along[name] != SINGLE] or along
        for other in others:
            if along[other] != along[first]:
                raise self._mismatch(node, first, other)
        return along[first]

    def _examples(self, *edges: str) -> dict[str, list[int]]:
        """The shapes that some edges deliver, for a small input that fits the net up to there."""
        shapes = {name: [self._delivered[name]] for name in edges}
        for axis in range(3):
            sizes: tuple[int, int] | None = 1, 1
            for lengths in self._arriving.values():
                sizes = sizes and _narrow(*sizes, lengths[axis])
            least, step = sizes or (1024, 1)
            for name in edges:
                # Two more steps, so that an axis of the example is not mistaken for a broadcast one.
                shapes[name].append(math.floor(self._arriving[name][axis].at(least + 2 * step)))
        return shapes

    def _mismatch(self, node: str, first: str, second: str) -> SpecError:
        problem = combination(self.net, node, self._examples(first, second))
        excess = []  # by how much the first is longer
        for axis, (a, b) in enumerate(zip(self._arriving[first], self._arriving[second], strict=True), 1):
            free = SINGLE in (a, b) or self.net.nodes[node].joins(axis)
            if not free and (a.slope != b.slope or (a.extra - b.extra).denominator != 1):
                return SpecError(
                    ("edges", second),
                    f"{problem}, which are subsampled differently along {AXES[axis]}. "
                    f'Give the paths to "{first}" and "{second}" the same pooling and upsampling.',
                )
            excess.append(0 if free else int(a.extra - b.extra))
        fixes = {}
        for name, surplus in ((first, excess), (second, [-amount for amount in excess])):
            edge = self.net.edges[name]
            if isinstance(edge, Crop) and edge.offset and edge.end:
                total = [sum(amounts) for amounts in zip(edge.offset, edge.end, surplus, strict=True)]
                if min(total) >= 0:
                    advice = f'Change crop "{name}" to {_crop(total)}, or leave its offset out'
                    return SpecError(("edges", name), f"{problem}. {advice}.")
            if max(surplus) > 0:
                fixes[name] = f'Add a crop edge of {_crop([max(n, 0) for n in surplus])} after "{name}"'
        return SpecError(("edges", next(iter(fixes))), f"{problem}. {'. '.join(fixes.values())}.")

    def _check_channels(self, node: str) -> None:
        stated, counts = self.net.nodes[node].channels, {e: self._delivered[e] for e in self.net.into(node)}
        if self.net.nodes[node].joins(0):
            if (total := sum(counts.values())) == stated:
                return
            raise SpecError(
                ("nodes", node, "channels"),
                f"{combination(self.net, node, self._examples(*counts))} into {total} channels, but should "
                f'have {stated}. Write "channels: {total}".',
            )
        right = [name for name, count in counts.items() if count == stated]
        wrong = [name for name, count in counts.items() if count != stated and (count > 1 or not right)]
        if not wrong:
            return
        name, edge, shapes = wrong[0], self.net.edges[wrong[0]], self._examples(*right[:1], wrong[0])
        fix = f'Give both nodes the same "channels", or use a conv of size 1 after "{edge.source}".'
        if isinstance(edge, Weighted):
            fix = 'Give the edge and the node the same "channels".'
        if right:
            problem = f"{combination(self.net, node, shapes)}, whose channels differ"
        else:
            problem = (
                f'node "{node}" is {format_shape([stated, *shapes[name][1:]])}, but edge "{name}" brings '
                f'{format_shape(shapes[name])} from "{edge.source}"'
            )
        raise SpecError(("edges", name), f"{problem}. {fix}")

    def _sizes(self, axis: int) -> tuple[int, int]:
        """The first input's least valid size, and the step to the next."""
        least, step = 1, 1
        for name, edge in self.net.edges_in_order():
            for lengths in (self.lengths[edge.source], self._arriving[name]):
                if not (sizes := _narrow(least, step, lengths[axis])):
                    raise SpecError(
                        ("edges", name),
                        f'No input size along {AXES[axis + 1]} suits both edge "{name}" and the edges before '
                        "it. Change the sizes, strides or crops that lead there.",
                    )
                least, step = sizes
        return least, step


def _halves(totals: list[int]) -> dict[str, Triple]:
    """The options of a crop that removes these totals."""
    return {"offset": triple(n // 2 for n in totals), "end": triple(n - n // 2 for n in totals)}


def _crop(totals: list[int]) -> str:
    offset, end = map(list, _halves(totals).values())
    return f"{offset}" if offset == end else f'{offset} with "end: {end}"'


def _check_subsampling(net: Wiring, windows: Mapping[str, list[Window]]) -> None:
    """Keep the fractions of a runaway spec small enough to compute with."""
    factors = dict.fromkeys(net.nodes, 1.0)
    for name, edge in net.edges_in_order():
        slopes = [float(window.forward(FIRST).slope) for window in windows[name] if window.stride > 1]
        factors[edge.target] = factors[edge.source] * math.prod(slopes)
        if not LARGEST**-2 < factors[edge.target] < LARGEST**2:
            raise SpecError(
                ("edges", name),
                f'By edge "{name}", the net has resampled its input more than any volume allows. '
                "Use fewer or smaller strides.",
            )


def _end_to_end(lengths: Iterable[Length]) -> Length:
    return Length._make(map(sum, zip(*lengths, strict=True)))


class _Solver:
    """Spreads known lengths along the edges, forwards first. An open crop passes on nothing firm."""

    def __init__(self, net: Wiring, windows: Mapping[str, Window], axis: int) -> None:
        self.net, self.windows = net, windows
        self.joined = {name for name, node in net.nodes.items() if node.joins(axis + 1)}
        crops = {name for name, edge in net.edges.items() if isinstance(edge, Crop) and edge.offset is None}
        self.open = {name for name in crops if net.edges[name].target not in self.joined}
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
                self.give(node, _end_to_end(arriving.values()))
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


def _solve_lengths(net: Wiring, windows: dict[str, Window], axis: int) -> dict[str, Length]:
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
            if narrowed := _narrow(*sizes, length):
                sizes = narrowed
            elif window.stride > 1 and not isinstance(window, Spread):
                period = math.gcd(int(length.slope * sizes[1] * window.stride), window.stride)
                windows[name] = replace(window, dropped=int(length.at(sizes[0]) * window.stride) % period)
                break
        else:
            break
    return lengths


def _narrow(least: int, step: int, length: Length) -> tuple[int, int] | None:
    """Of the sizes `least + k * step`, those that make a length a whole number of 1 or more."""
    gain = length.slope * step
    short = -length.at(least) * gain.denominator
    if short.denominator != 1 or (not gain and length.extra < 1):
        return None
    least += step * (short.numerator * pow(gain.numerator, -1, gain.denominator) % gain.denominator)
    step *= gain.denominator
    lacking = math.ceil((1 - length.at(least)) / (length.slope * step)) if gain else 0
    return least + max(lacking, 0) * step, step
