"""Where a net's inputs and outputs lie, and which patches it can compute.

A *patch* is a box of the first output, in that output's voxels. Every input and output has a grid of its
own, and all grids start at the same point. A box is centred on the patch; an odd voxel goes to the far end.

    input, scale 1     |-2|-1| 0| 1| 2| 3| 4| 5| 6| 7| 8|        place(0:3)["input"] = -2:9
    output, scale 2          |  0  |  1  |  2  |
"""

import math
from collections.abc import Iterable, Sequence
from fractions import Fraction
from functools import cached_property

from volnet.errors import InputError
from volnet.fields import AXES
from volnet.geometry import Box, Triple, format_shape, triple
from volnet.spec.fit import Fit
from volnet.spec.windows import Window
from volnet.spec.wiring import Wiring

_MOST_PHASES = 256


def nearest_sizes(size: Sequence[int], smallest: Triple, step: Triple) -> list[Triple]:
    """The valid sizes next below and next above `size`, or one where they are the same."""
    steps = [Fraction(max(n - least, 0), by) for n, least, by in zip(size, smallest, step, strict=True)]
    sizes = [
        triple(least + whole(k) * by for k, least, by in zip(steps, smallest, step, strict=True))
        for whole in (math.floor, math.ceil)
    ]
    return list(dict.fromkeys(sizes))


class Patches:
    """Valid patch sizes are `smallest` plus multiples of `step`.

    `step` is also the pooling grid: two patches agree where they overlap if their starts differ by a
    multiple of it.
    """

    def __init__(self, net: Wiring, fit: Fit) -> None:
        self._net, self._windows, self._lengths = net, fit.windows, fit.lengths
        for node in net.outputs:
            if flat := [AXES[axis] for axis, length in enumerate(fit.lengths[node], 1) if not length.slope]:
                raise InputError(
                    f'Output "{node}" is reduced over {",".join(flat)}, so it does not lie on a volume\'s '
                    "grid. Such a net runs only through volnet.load_model and volnet export."
                )
        self._output = fit.lengths[net.outputs[0]]
        self.smallest = triple(
            int(length.at(n)) for length, n in zip(self._output, fit.smallest, strict=True)
        )
        self.step = triple(int(length.slope * n) for length, n in zip(self._output, fit.step, strict=True))

    def scale(self, node: str) -> tuple[Fraction, ...]:
        """The size of an input's or output's voxel along z, y and x, in voxels of the first input."""
        return tuple(1 / length.slope for length in self._lengths[node])

    def round_up(self, size: Sequence[int]) -> Triple:
        return nearest_sizes(size, self.smallest, self.step)[-1]

    def check(self, size: Sequence[int]) -> None:
        nearest = nearest_sizes(size, self.smallest, self.step)
        if nearest != [tuple(size)]:
            valid = " and ".join(",".join(map(str, each)) for each in nearest)
            raise InputError(
                f"The net cannot give a patch of {format_shape(size)}. "
                f"The nearest valid {'patches are' if nearest[1:] else 'patch is'} {valid}."
            )

    def place(self, patch: Box) -> dict[str, Box]:
        """The box of each input and output, in its own voxels, when the net computes `patch`."""
        self.check(patch.shape)
        boxes = {}
        for node in (*self._net.inputs, *self._net.outputs):
            axes = list(zip(patch.shape, patch.start, self._relations(node), strict=True))
            shape = [int(n * ratio + extra) for n, _, (ratio, extra, _) in axes]
            start = [math.floor(a * ratio) + lead for _, a, (ratio, _, lead) in axes]
            boxes[node] = Box.of(shape, start)
        return boxes

    def input_sizes(self, size: Sequence[int]) -> dict[str, Triple]:
        """Each input's `(z, y, x)` for a patch of a valid size."""
        boxes = self.place(Box.of(size))
        return {node: boxes[node].shape for node in self._net.inputs}

    def on_grid(self, box: Box, node: str) -> Box:
        """The voxels of an input or output that a box of the first output touches."""
        return box.scaled([ratio for ratio, _, _ in self._relations(node)])

    def cover(self, wanted: Box) -> Box:
        """The least patch that gives `wanted`, in every output, as an endless volume would.

        It starts on the pooling grid, has a valid size, and keeps `wanted` clear of all that padding touches.
        """
        starts, stops = [], []
        for node in self._net.outputs:
            own = self.on_grid(wanted, node)
            ends = list(zip(own.start, own.stop, self._relations(node), self._padded[node], strict=True))
            starts.append([(a - first - lead) / ratio for a, _, (ratio, _, lead), (first, _) in ends])
            stops.append(
                [(b + last - lead - extra) / ratio for _, b, (ratio, extra, lead), (_, last) in ends]
            )
        start = [min(along) // by * by for *along, by in zip(*starts, self.step, strict=True)]
        size = [math.ceil(max(along)) - a for *along, a in zip(*stops, start, strict=True)]
        return Box.of(self.round_up(size), start)

    def reads(self, box: Box, output: str | None = None) -> dict[str, Box]:
        """The voxels of each input that a box of an output depends on, for patches on the pooling grid."""
        output = output or self._net.outputs[0]
        spans = [self._reads(output, axis, box.start[axis], box.stop[axis]) for axis in range(3)]
        return {
            node: Box(triple(span[node][0] for span in spans), triple(span[node][1] for span in spans))
            for node in self._net.inputs
            if all(node in span for span in spans)
        }

    def field_of_view(self, input: str | None = None, output: str | None = None) -> Triple | None:
        """The largest extent of an input that one output voxel depends on. By default, the first of each.

        It is None for an input that the output sees only through a spatial `reduce`, or not at all.
        """
        input, output = input or self._net.inputs[0], output or self._net.outputs[0]
        extents = []
        for axis in range(3):
            phases = min(int(self.step[axis] * self._relation(output, axis)[0]), _MOST_PHASES)
            spans = [self._reads(output, axis, voxel, voxel + 1).get(input) for voxel in range(phases)]
            extents.append(max((span[1] - span[0] for span in spans if span), default=0))
        return triple(extents) if all(extents) else None

    def _relations(self, node: str) -> list[tuple[Fraction, Fraction, int]]:
        return [self._relation(node, axis) for axis in range(3)]

    def _relation(self, node: str, axis: int) -> tuple[Fraction, Fraction, int]:
        """A node's length is `ratio * patch + extra`, and it starts at `lead` when the patch starts at 0."""
        length, output = self._lengths[node][axis], self._output[axis]
        ratio = length.slope / output.slope
        extra = length.extra - output.extra * ratio
        return ratio, extra, -math.trunc(extra / 2)

    def _local_edges(self, node: str, axis: int) -> Iterable[tuple[str, Window]]:
        """The source and window of each edge into a node, but for those that carry a reduced axis."""
        for name in self._net.into(node):
            source, window = self._net.edges[name].source, self._windows[name][axis]
            if window.forward(self._lengths[source][axis]).slope:
                yield source, window

    def _reads(self, output: str, axis: int, start: int, stop: int) -> dict[str, tuple[int, int]]:
        lead = self._relation(output, axis)[2]
        spans = {output: (start - lead, stop - lead)}
        for node in reversed(self._net.nodes):
            for source, window in self._local_edges(node, axis) if node in spans else ():
                a, b = window.reads(*spans[node])
                first, last = spans.get(source, (a, b))
                spans[source] = min(a, first), max(b, last)
        leads = {node: self._relation(node, axis)[2] for node in self._net.inputs if node in spans}
        return {node: (spans[node][0] + lead, spans[node][1] + lead) for node, lead in leads.items()}

    @cached_property
    def _padded(self) -> dict[str, list[tuple[int, int]]]:
        """For each node and axis, how many voxels at each end depend on padding."""
        padded: dict[str, list[tuple[int, int]]] = {node: [] for node in self._net.nodes}
        for node in self._net.nodes:
            for axis in range(3):
                ends = [
                    window.padded(*padded[source][axis]) for source, window in self._local_edges(node, axis)
                ]
                firsts, lasts = zip((0, 0), *ends, strict=True)
                padded[node].append((max(firsts), max(lasts)))
        return padded
