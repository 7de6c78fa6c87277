"""What a segmentation in blocks reads, and how much of it each block needs.

    | context  | halo |      block      | halo |  context |     read
               |            labelled           |

The context makes the choices of the labelled voxels those of the whole volume. The halo holds the far ends of
the edges that start in the block, and lies in other blocks, whose labels it is compared with.
"""

import functools
from dataclasses import dataclass

import numpy as np

from volnet.affinities.edges import Affinities
from volnet.affinities.layouts import Layout
from volnet.affinities.stored import read_affinities
from volnet.geometry import Box, Triple, triple
from volnet.kernels.graph.running import using_threads
from volnet.segmentation.settings import Settings
from volnet.segmentation.voxels import watershed_context
from volnet.volumes import Volume

# No context makes the mutex watershed exact. This much spans a membrane and a thin neurite.
_MUTEX_CONTEXT = 16
_MUTEX_HALO = 2


@dataclass(frozen=True)
class Block:
    """The voxels in `Source.needed` of one block."""

    affinities: Affinities | None
    mask: np.ndarray | None
    fragments: np.ndarray | None


@dataclass(frozen=True)
class Source:
    """Volumes of one shape. `first` holds affinities in `layout` or, with None, is `fragments` itself."""

    first: Volume
    layout: Layout | None
    settings: Settings
    mask: Volume | None = None
    fragments: Volume | None = None

    @property
    def box(self) -> Box:
        return self.first.info.box

    @property
    def has_contacts(self) -> bool:
        """Whether the blocks have to measure the contacts between their labels."""
        return bool(self.layout) and (self.settings.method == "agglomerate" or self.settings.min_size > 1)

    @functools.cached_property
    def halo(self) -> tuple[Triple, Triple]:
        """Its thickness before a block, and after it."""
        if self.layout is None:
            return (0, 0, 0), (0, 0, 0)
        if self.settings.method == "mutex":
            return triple(_MUTEX_HALO), triple(_MUTEX_HALO)
        offsets = np.array(
            [(-1, -1, -1), (0, 0, 0), *(self.layout.offsets if self.settings.long_range else ())]
        )
        return triple(-offsets.min(axis=0)), triple(offsets.max(axis=0))

    @functools.cached_property
    def context(self) -> Triple:
        if self.layout is None or self.fragments or self.settings.method == "components":
            return 0, 0, 0
        offsets = self.layout.offsets
        if self.settings.method == "mutex":
            reach = np.abs(offsets).max(axis=0)
            return triple(np.maximum(reach, _MUTEX_CONTEXT) * (reach > 0))
        outline = Affinities(np.broadcast_to(0, (len(offsets), *self.box.shape)), offsets)
        return watershed_context(outline.axes(), self.settings)

    def labelled(self, block: Box) -> Box:
        return block.grow(*self.halo).intersect(self.box)

    def needed(self, block: Box) -> Box:
        box = self.labelled(block).grow(self.context).intersect(self.box)
        # Neighbours agree better where they keep the same long-range edges.
        return box.grow(np.mod(box.start, self.settings.strides or 1), 0)

    def read(self, block: Box) -> Block | None:
        """What a block needs, or None if the mask leaves nothing of it."""
        box = self.needed(block)
        mask = self.mask.read(box) if self.mask else None
        if mask is not None and not mask[block.relative_to(box).slices].any():
            return None
        fragments = self.fragments.read(box) if self.fragments else None
        with using_threads(1):  # the others are busy with the block before
            affinities = self._lean(self.affinities(box)) if self.layout else None
        return Block(affinities, mask, fragments)

    def affinities(self, box: Box) -> Affinities:
        assert self.layout
        return read_affinities(self.first, self.layout, box)

    def _lean(self, affinities: Affinities) -> Affinities:
        """Only the channels, and the precision, that the method uses."""
        if self.settings.method == "mutex":
            return affinities
        used = [channel for channel in affinities.nearest_channels() if channel is not None]
        if 0 < len(used) < len(affinities.offsets) and not self.settings.long_range:
            affinities = Affinities(affinities.values[used], tuple(affinities.offsets[each] for each in used))
        return affinities if self.settings.method == "components" else affinities.in_levels()
