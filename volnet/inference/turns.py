"""The flips and transposes that a prediction is averaged over. Without `--tta` there is only the identity.

A turned pass gives what the net would predict for the whole volume turned, pooling grid and all. So the
average, too, is the same for any blocks.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction

from volnet.affinities.symmetry import Symmetry, symmetries
from volnet.geometry import Box, Spacing, Triple, triple
from volnet.spec.graph import Graph
from volnet.targets.base import Shifted, Target


@dataclass(frozen=True)
class Turn:
    """A symmetry of a whole volume. A flip takes the position `p` to `mirror - p`, in first-input voxels.

    `channels` says, by output, where its channels are found once turned back. `before` and `after`
    are the first-output voxels that those shifts reach beyond a block.
    """

    symmetry: Symmetry = field(default_factory=Symmetry)
    mirror: Triple = (0, 0, 0)
    channels: Mapping[str, list[Shifted]] = field(default_factory=dict)
    before: Triple = (0, 0, 0)
    after: Triple = (0, 0, 0)

    def move(self, box: Box, scale: Sequence[Fraction]) -> Box:
        """Where a box of voxels of this `scale` lies in the turned volume."""
        return self.symmetry.move_box(box, self._mirror(scale))

    def move_back(self, box: Box, scale: Sequence[Fraction]) -> Box:
        return self.symmetry.inverse.move_box(box, self.symmetry.move_shape(self._mirror(scale)))

    def _mirror(self, scale: Sequence[Fraction]) -> Triple:
        return triple(at // by for at, by in zip(self.mirror, scale, strict=True))


def common_unit(graph: Graph, nodes: Sequence[str]) -> Triple:
    """The least distance, in first-input voxels, that is whole voxels of all these nodes."""
    scales = [graph.patches.scale(node) for node in nodes]
    return triple(math.lcm(*(scale.numerator for scale in along)) for along in zip(*scales, strict=True))


def all_turns(
    graph: Graph, volume: Box, voxel_size: Spacing | None, targets: Mapping[str, Target]
) -> list[Turn]:
    """Every turn of the first input's `volume` that suits the voxel size, the net and its `targets`."""

    def moved(symmetry: Symmetry) -> dict[str, list[Shifted]]:
        return {
            node: each.moved(symmetry, graph.nodes[node].channels) or [] for node, each in targets.items()
        }

    patches, ends, context = graph.patches, [*graph.inputs, *graph.outputs], context_sizes(graph)
    unit = common_unit(graph, ends)
    mirror = triple(-(-(a + b) // by) * by for a, b, by in zip(volume.start, volume.stop, unit, strict=True))
    # Two axes may change places only if the net pools, scales and sees as far along both.
    traits = list(zip(context, patches.step, patches.smallest, *map(patches.scale, ends), strict=True))
    # A net that treats the positions along an axis one by one cannot tell a flip of it.
    flips = [Symmetry(flips=(axis == 0, axis == 1, axis == 2)) for axis in range(3)]
    blind = [n == 1 and moved(flip) == moved(Symmetry()) for n, flip in zip(context, flips, strict=True)]
    turns = []
    for symmetry in symmetries(voxel_size):
        channels = moved(symmetry)
        if (
            all(channels.values())
            and all(traits[old] == traits[new] for new, old in enumerate(symmetry.order))
            and not any(flip and blind[old] for old, flip in zip(symmetry.order, symmetry.flips, strict=True))
        ):
            turns.append(Turn(symmetry, mirror, channels, *_reach(graph, channels)))
    return turns


def context_sizes(graph: Graph) -> list[int]:
    """Along each axis, the most voxels of an input that go into one voxel of output."""
    sizes = graph.patches.input_sizes(graph.patches.cover(Box.of((1, 1, 1))).shape)
    return [max(along) for along in zip(*sizes.values(), strict=True)]


def _reach(graph: Graph, channels: Mapping[str, list[Shifted]]) -> tuple[Triple, Triple]:
    first = graph.patches.scale(graph.outputs[0])
    shifts = [
        [step * own / unit for step, own, unit in zip(shift, graph.patches.scale(node), first, strict=True)]
        for node, each in channels.items()
        for _, shift in each
    ]
    steps = list(zip((0, 0, 0), *shifts, strict=True))
    return triple(math.ceil(-min(along)) for along in steps), triple(math.ceil(max(along)) for along in steps)
