"""Blocks for a net that states its patch. They follow from the volume alone, and not from memory or region.

volume        |------------------------|
patches    |..|--------|..|    |..|--------|..|        .. is the halo, which is dropped
                    |..|--------|..|
"""

from dataclasses import dataclass

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple, format_shape, triple
from volnet.inference.layout import Layout
from volnet.inference.plan import Plan
from volnet.inference.turns import Turn
from volnet.jobs.tiling import Tiling


@dataclass(frozen=True)
class PatchLayout(Layout):
    @classmethod
    def of(cls, layout: Layout) -> Layout:
        """The layout itself, unless its net states a patch."""
        return cls(**vars(layout)) if layout.graph.patch else layout

    @property
    def _size(self) -> Triple:
        assert self.graph.patch
        return self.graph.patch

    @property
    def _halo(self) -> Triple:
        """None along an axis that one patch spans, so that a volume of the patch's size is run as it is."""
        needed = np.greater(self.whole(self.graph.outputs[0]).shape, self._size) * self.graph.halo
        shifts = [each for turn in self.turns for each in (turn.before, turn.after)]
        return triple(map(max, needed, *shifts))

    def patch(self, block: Box, turn: Turn) -> Box:
        patch = Box.of(self._size, block.grow(self._halo).start)
        return turn.move(patch, self.graph.patches.scale(self.graph.outputs[0]))

    def plan(self) -> Plan:
        block = triple(np.subtract(self._size, np.multiply(self._halo, 2)))
        if min(block) < 1:
            raise InputError(
                f"--tta shifts affinities further than the net's patch of {format_shape(self._size)} has "
                "room for. Leave it out."
            )
        before = np.mod(self.region.relative_to(self.whole(self.graph.outputs[0])).start, block)
        return Plan(Tiling(self.region.grow(before, 0), block), self._size)
