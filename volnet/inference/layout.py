"""Which voxels a job reads and gives, on the grids of the net's inputs and outputs.

The result is defined without blocks: it is what the net gives on the volume mirrored for ever, with its
pooling grid starting at position 0. A block is a window on that, so no block size can change it.

    mirror   input    . . | 0 1 2 3 4 5 | . .        valid   input    |-2 -1 0 1 2 3 |
             output       | 0 1 2 3 4 5 |                    output         | 0 1 |
"""

import bisect
import functools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from volnet.geometry import Box, Triple, triple
from volnet.inference.turns import Turn, common_unit
from volnet.spec.graph import Graph
from volnet.volumes import Volume
from volnet.volumes.views import gather


@dataclass(frozen=True)
class Layout:
    """`volumes` is where each input's volume lies, and `region` the wanted voxels of the first output.

    Blocks keep to any `grain`, counted from the region's start.
    """

    graph: Graph
    volumes: Mapping[str, Box]
    region: Box
    turns: Sequence[Turn] = (Turn(),)
    grain: Triple | None = None

    @property
    def step(self) -> Triple:
        """What a block's size is a multiple of."""
        return triple(map(math.lcm, self.graph.patches.step, self.grain or (1, 1, 1)))

    def read_mask(self, mask: Volume, node: str, box: Box) -> np.ndarray:
        """A mask of the first input, at the centres of a node's voxels. Beyond it, it is as at its edge."""
        first = self.volumes[self.graph.inputs[0]]
        axes = zip(box.start, box.stop, self.graph.patches.scale(node), first.start, first.shape, strict=True)
        centres = [
            ((2 * np.arange(a, b) + 1) * scale.numerator // (2 * scale.denominator) - at).clip(0, size - 1)
            for a, b, scale, at, size in axes
        ]
        return gather(mask, centres)

    def whole(self, output: str) -> Box:
        """The voxels of an output that the first input's volume covers."""
        first = self.graph.inputs[0]
        return regrid(self.graph, self.volumes[first], first, output)

    def patch(self, block: Box, turn: Turn) -> Box:
        """The least patch of the turned volume that gives a block of the first output."""
        patches = self.graph.patches
        reached = block.grow(turn.before, turn.after)
        return patches.cover(turn.move(reached, patches.scale(self.graph.outputs[0])))

    def patch_size(self, block: Box) -> Triple:
        """One size that serves every turn, along the volume's own axes."""
        sizes = [turn.symmetry.inverse.move_shape(self.patch(block, turn).shape) for turn in self.turns]
        return self.graph.patches.round_up([max(along) for along in zip(*sizes, strict=True)])

    def place(self, patch: Box, turn: Turn) -> dict[str, Box]:
        """The boxes of the inputs and outputs of a turned patch, in the volume as it is."""
        patches = self.graph.patches
        return {node: turn.move_back(box, patches.scale(node)) for node, box in patches.place(patch).items()}

    def passes(self, block: Box, size: Triple) -> Iterator[tuple[Turn, dict[str, Box]]]:
        """Each turn of a block, placed with a patch of `size`."""
        for turn in self.turns:
            patch = Box.of(turn.symmetry.move_shape(size), self.patch(block, turn).start)
            yield turn, self.place(patch, turn)

    def context(self, block: Box, size: Triple) -> dict[str, Box]:
        """The voxels of each input that all those passes read."""
        passes = [placed for _, placed in self.passes(block, size)]
        return {node: hull(placed[node] for placed in passes) for node in self.graph.inputs}

    def share(self, block: Box, output: str) -> Box:
        """The voxels of an output that a block writes. One that two blocks touch belongs to the later."""
        on_grid = self.graph.patches.on_grid
        block = block.intersect(self.region)
        touched, following = on_grid(block, output), on_grid(Box(block.stop, block.stop), output).start
        last = [a == b for a, b in zip(block.stop, self.region.stop, strict=True)]
        stop = triple(touched.stop[axis] if last[axis] else following[axis] for axis in range(3))
        return Box(touched.start, stop)

    def valid_part(self) -> Box:
        """The part of the region that needs no voxel from beyond a volume, in any turn. It may be empty."""
        start, stop = list(self.region.start), list(self.region.stop)
        for axis in range(3):
            for turn in self.turns:
                start[axis], stop[axis] = self._valid_range(turn, axis, start[axis], stop[axis])
        return Box(triple(start), triple(stop))

    def _valid_range(self, turn: Turn, axis: int, start: int, stop: int) -> tuple[int, int]:
        def spare(first: int, last: int) -> tuple[int, int]:
            """The voxels left over at each end of the tightest volume."""
            placed = self.place(self.patch(Box(triple(first), triple(last)), turn), turn)
            return (
                min(placed[node].start[axis] - box.start[axis] for node, box in self.volumes.items()),
                min(box.stop[axis] - placed[node].stop[axis] for node, box in self.volumes.items()),
            )

        if start >= stop or min(spare(start, stop)) >= 0:
            return start, stop
        start += bisect.bisect_left(range(start, stop), True, key=lambda first: spare(first, stop)[0] >= 0)
        kept = bisect.bisect_left(range(start, stop), True, key=lambda last: spare(start, last + 1)[1] < 0)
        return start, start + kept


def valid_shift(graph: Graph) -> Triple:
    """The first-input voxels before position 0 when the net starts at a volume's first voxel."""
    patches = graph.patches
    placed = patches.place(Box.of(patches.smallest))
    return triple(
        math.ceil(max(-placed[node].start[axis] * patches.scale(node)[axis] for node in graph.inputs) / by)
        * by
        for axis, by in enumerate(common_unit(graph, graph.inputs))
    )


def regrid(graph: Graph, box: Box, source: str, target: str) -> Box:
    """The voxels of one input or output that a box of another touches."""
    ratios = [a / b for a, b in zip(graph.patches.scale(source), graph.patches.scale(target), strict=True)]
    return box.scaled(ratios)


def hull(boxes: Iterable[Box]) -> Box:
    """The least box that holds all these."""
    return functools.reduce(Box.union, boxes)
