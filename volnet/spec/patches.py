"""Where a net's inputs and outputs lie, and which patches it can compute.

A *patch* is a box of the first output, in that output's voxels. Every input and output has a grid of its
own, and all grids start at the same point. A box is centred on the patch; an odd voxel goes to the far end.

    input, scale 1     |-2|-1| 0| 1| 2| 3| 4| 5| 6| 7| 8|        place(0:3)["input"] = -2:9
    output, scale 2          |  0  |  1  |  2  |
"""

from collections.abc import Sequence
from fractions import Fraction
from functools import cached_property

import numpy as np

from volnet.errors import InputError
from volnet.fields import AXES
from volnet.geometry import Box, Triple, format_shape, triple
from volnet.spec.fit import Fit

_MOST_PHASES = 256


def nearest_sizes(size: Sequence[int], smallest: Triple, step: Triple) -> list[Triple]:
    """The valid sizes next below and next above `size`, or one where they are the same."""
    least = np.maximum(np.array(size, object), smallest)
    below, above = least - (least - smallest) % step, least + (smallest - least) % step
    return list(dict.fromkeys([triple(below), triple(above)]))


class Patches:
    """Valid patch sizes are `smallest` plus multiples of `step`.

    `step` is also the pooling grid: two patches agree where they overlap if their starts differ by a
    multiple of it.
    """

    def __init__(self, fit: Fit) -> None:
        self._net, self._fit = fit.net, fit
        for node in fit.net.outputs:
            if flat := [AXES[axis] for axis, length in enumerate(fit.lengths[node], 1) if not length.slope]:
                raise InputError(
                    f'Output "{node}" is reduced over {",".join(flat)}, so it does not lie on a volume\'s '
                    "grid. Such a net runs only through volnet.load_model and volnet export."
                )
        slope, extra = np.array(fit.lengths[fit.net.outputs[0]], object).T  # fractions stay exact
        self.smallest, self.step = triple((slope * fit.smallest + extra) // 1), triple(slope * fit.step // 1)
        # A node's size is `ratio * patch + surplus`, and it starts at `lead` when the patch starts at 0.
        self._grids: dict[str, tuple[np.ndarray, ...]] = {}
        for node in (*fit.net.inputs, *fit.net.outputs):
            own_slope, own_extra = np.array(fit.lengths[node], object).T
            surplus = own_extra - extra * own_slope / slope
            self._grids[node] = own_slope / slope, surplus, -np.trunc(surplus / 2)

    def scale(self, node: str) -> tuple[Fraction, ...]:
        """The size of an input's or output's voxel along z, y and x, in voxels of the first input."""
        return tuple(1 / length.slope for length in self._fit.lengths[node])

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
        return {
            node: Box.of((ratio * patch.shape + surplus) // 1, ratio * patch.start // 1 + lead)
            for node, (ratio, surplus, lead) in self._grids.items()
        }

    def input_sizes(self, size: Sequence[int]) -> dict[str, Triple]:
        """Each input's `(z, y, x)` for a patch of a valid size."""
        boxes = self.place(Box.of(size))
        return {node: boxes[node].shape for node in self._net.inputs}

    def on_grid(self, box: Box, node: str) -> Box:
        """The voxels of an input or output that a box of the first output touches."""
        return box.scaled(list(self._grids[node][0]))

    def cover(self, wanted: Box) -> Box:
        """The least patch that gives `wanted`, in every output, as an endless volume would.

        It starts on the pooling grid, has a valid size, and keeps `wanted` clear of all that padding touches.
        """
        starts, stops = [], []
        for node in self._net.outputs:
            ratio, surplus, lead = self._grids[node]
            clear = self.on_grid(wanted, node).grow(*self._padded[node].T)
            starts.append((clear.start - lead) / ratio)
            stops.append((clear.stop - lead - surplus) / ratio)
        start = np.min(starts, 0) // self.step * self.step
        return Box.of(self.round_up(np.ceil(np.max(stops, 0)) - start), start)

    def reads(self, output: str, axis: int, voxel: int) -> dict[str, tuple[int, int]]:
        """The range of each node that a voxel of an output depends on. Each counts from its first voxel."""
        spans = {output: (voxel, voxel + 1)}
        for source, target, window in reversed(self._fit.local_edges(axis)):
            if target in spans:
                a, b = window.reads(*spans[target])
                first, last = spans.get(source, (a, b))
                spans[source] = min(a, first), max(b, last)
        return spans

    def field_of_view(self, input: str | None = None, output: str | None = None) -> Triple | None:
        """The largest extent of an input that one output voxel depends on. By default, the first of each.

        It is None for an input that the output sees only through a spatial `reduce`, or not at all.
        """
        input, output = input or self._net.inputs[0], output or self._net.outputs[0]
        extents = []
        for axis, phases in enumerate(self._grids[output][0] * self.step // 1):
            spans = [self.reads(output, axis, voxel).get(input) for voxel in range(min(phases, _MOST_PHASES))]
            extents.append(max((span[1] - span[0] for span in spans if span), default=0))
        return triple(extents) if all(extents) else None

    @cached_property
    def _padded(self) -> dict[str, np.ndarray]:
        """For each node and axis, how many voxels at each end depend on padding."""
        padded = {node: np.zeros((3, 2), object) for node in self._net.nodes}
        for axis in range(3):
            for source, target, window in self._fit.local_edges(axis):
                padded[target][axis] = np.maximum(padded[target][axis], window.padded(*padded[source][axis]))
        return padded
