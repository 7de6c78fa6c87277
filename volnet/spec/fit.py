"""Check that the edges into each node fit one another at every size, and work out the open crops."""

import bisect
import math
from collections.abc import Mapping, Sequence

from volnet.fields import AXES, LARGEST, SpecError
from volnet.geometry import Triple, format_shape, triple
from volnet.spec.edges import ONE, Crop, Weighted
from volnet.spec.lengths import FIRST, fitting_sizes, solve_lengths
from volnet.spec.windows import SINGLE, Length, Window
from volnet.spec.wiring import Wiring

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
        self,
        net: Wiring,
        windows: Mapping[str, list[Window]],
        channels: Mapping[str, int],
        delivered: Mapping[str, int],
    ) -> None:
        self._net, self._delivered = net, delivered
        _check_subsampling(net, windows)
        by_axis = [{name: each[axis] for name, each in windows.items()} for axis in range(3)]
        self._solved = [solve_lengths(net, by_axis[axis], axis) for axis in range(3)]
        self.windows = {name: [along[name] for along in by_axis] for name in windows}
        self.lengths = {node: [solved[node] for solved in self._solved] for node in net.inputs}
        self.crops: dict[str, Crop] = {}
        self._arriving: dict[str, list[Length]] = {}
        for node in net.nodes:
            if net.into(node):
                self.lengths[node] = self._combine(node)
                check = self._check_concatenation if net.nodes[node].joins(0) else self._check_channels
                check(node, channels[node])
        sizes = [self._sizes(axis) for axis in range(3)]
        self.smallest: Triple = triple(least for least, _ in sizes)
        self.step: Triple = triple(step for _, step in sizes)

    def _combine(self, node: str) -> list[Length]:
        into = self._net.into(node)
        for name in into:
            edge = self._net.edges[name]
            source = self.lengths[edge.source]
            self._arriving[name] = [w.forward(n) for w, n in zip(self.windows[name], source, strict=True)]
            if isinstance(edge, Crop) and edge.offset is None:
                self._close_crop(name, edge)
        lengths = []
        for axis in range(3):
            along = {name: self._arriving[name][axis] for name in into}
            if self._net.nodes[node].joins(axis + 1):
                lengths.append(sum(list(along.values())[1:], along[into[0]]))
                continue
            first, *others = [name for name in into if along[name] != SINGLE] or into
            for other in others:
                if along[other] != along[first]:
                    raise self._mismatch(node, first, other)
            lengths.append(along[first])
        return lengths

    def _close_crop(self, name: str, edge: Crop) -> None:
        totals = []
        for axis, length in enumerate(self._arriving[name]):
            wanted = self._solved[axis][edge.target]
            fits = length.slope == wanted.slope and not self._net.nodes[edge.target].joins(axis + 1)
            totals.append(max(math.floor(length.extra - wanted.extra), 0) if fits else 0)
            self._arriving[name][axis] = Length(length.slope, length.extra - totals[-1])
        offset, end = triple(total // 2 for total in totals), triple(-(-total // 2) for total in totals)
        self.crops[name] = edge.model_copy(update={"offset": offset, "end": end})
        self.windows[name] = self.crops[name].windows(ONE)

    def _examples(self, *edges: str) -> dict[str, list[int]]:
        """The shapes that some edges deliver, for a small input that fits the net up to there."""
        shapes = {name: [self._delivered[name]] for name in edges}
        for axis in range(3):
            least, step = fitting_sizes(each[axis] for each in self._arriving.values()) or (1024, 1)
            for name in edges:
                # Two more steps, so that an axis of the example is not mistaken for a broadcast one.
                shapes[name].append(math.floor(self._arriving[name][axis].at(least + 2 * step)))
        return shapes

    def _mismatch(self, node: str, first: str, second: str) -> SpecError:
        problem = combination(self._net, node, self._examples(first, second))
        excess = []  # by how much the first is longer
        for axis, (a, b) in enumerate(zip(self._arriving[first], self._arriving[second], strict=True), 1):
            free = SINGLE in (a, b) or self._net.nodes[node].joins(axis)
            if not free and (a.slope != b.slope or (a.extra - b.extra).denominator != 1):
                return SpecError(
                    ("edges", second),
                    f"{problem}, which are subsampled differently along {AXES[axis]}. "
                    f'Give the paths to "{first}" and "{second}" the same pooling and upsampling.',
                )
            excess.append(0 if free else int(a.extra - b.extra))
        fixes = {}
        for name, surplus in ((first, excess), (second, [-amount for amount in excess])):
            edge = self._net.edges[name]
            if isinstance(edge, Crop) and edge.offset and edge.end:
                total = [sum(amounts) for amounts in zip(edge.offset, edge.end, surplus, strict=True)]
                if min(total) >= 0:
                    advice = f'Change crop "{name}" to {_crop(total)}, or leave its offset out'
                    return SpecError(("edges", name), f"{problem}. {advice}.")
            if max(surplus) > 0:
                fixes[name] = f'Add a crop edge of {_crop([max(n, 0) for n in surplus])} after "{name}"'
        return SpecError(("edges", next(iter(fixes))), f"{problem}. {'. '.join(fixes.values())}.")

    def _check_concatenation(self, node: str, stated: int) -> None:
        into = self._net.into(node)
        if (total := sum(self._delivered[name] for name in into)) != stated:
            raise SpecError(
                ("nodes", node, "channels"),
                f"{combination(self._net, node, self._examples(*into))} into {total} channels, but should "
                f'have {stated}. Write "channels: {total}".',
            )

    def _check_channels(self, node: str, stated: int) -> None:
        counts = {name: self._delivered[name] for name in self._net.into(node)}
        right = [name for name, count in counts.items() if count == stated]
        wrong = [name for name, count in counts.items() if count != stated and (count > 1 or not right)]
        if not wrong:
            return
        name, edge, shapes = wrong[0], self._net.edges[wrong[0]], self._examples(*right[:1], wrong[0])
        fix = f'Give both nodes the same "channels", or use a conv of size 1 after "{edge.source}".'
        if isinstance(edge, Weighted):
            fix = 'Give the edge and the node the same "channels".'
        if right:
            problem = f"{combination(self._net, node, shapes)}, whose channels differ"
        else:
            problem = (
                f'node "{node}" is {format_shape([stated, *shapes[name][1:]])}, but edge "{name}" brings '
                f'{format_shape(shapes[name])} from "{edge.source}"'
            )
        raise SpecError(("edges", name), f"{problem}. {fix}")

    def _sizes(self, axis: int) -> tuple[int, int]:
        along = {name: lengths[axis] for name, lengths in self._arriving.items()}
        inputs = [self.lengths[node][axis] for node in self._net.inputs]
        if sizes := fitting_sizes([*inputs, *along.values()]):
            return sizes
        names, lengths = list(along), list(along.values())
        count = bisect.bisect_left(
            range(len(names)), True, key=lambda n: not fitting_sizes([*inputs, *lengths[: n + 1]])
        )
        raise SpecError(
            ("edges", names[count]),
            f'No input size along {AXES[axis + 1]} suits both edge "{names[count]}" and the edges before it. '
            "Change the sizes, strides or crops that lead there.",
        )


def _crop(total: list[int]) -> str:
    offset, end = [amount // 2 for amount in total], [amount - amount // 2 for amount in total]
    return f"{offset}" if offset == end else f'{offset} with "end: {end}"'


def _check_subsampling(net: Wiring, windows: Mapping[str, list[Window]]) -> None:
    """Keep the fractions of a runaway spec small enough to compute with."""
    factors = dict.fromkeys(net.nodes, 1.0)
    for node in net.nodes:
        for name in net.into(node):
            slopes = [float(window.forward(FIRST).slope) for window in windows[name] if window.stride > 1]
            factors[node] = factors[net.edges[name].source] * math.prod(slopes)
            if not LARGEST**-2 < factors[node] < LARGEST**2:
                raise SpecError(
                    ("edges", name),
                    f'By edge "{name}", the net has resampled its input more than any volume allows. '
                    "Use fewer or smaller strides.",
                )
