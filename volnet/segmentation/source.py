"""What a segmentation in blocks reads, and how much of it each block needs.

    | context  | halo |      block      | halo |  context |     read
               |            labelled           |

The context makes the choices of the labelled voxels those of the whole volume. The halo holds the far ends of
the edges that start in the block, and lies in other blocks, whose labels it is compared with.
"""

import functools
from dataclasses import dataclass, replace

import numpy as np

from volnet.affinities.checks import sample_boxes
from volnet.affinities.edges import Affinities
from volnet.affinities.ids import renumber
from volnet.affinities.layouts import DEFAULT_OFFSETS, Layout
from volnet.affinities.stored import read_affinities
from volnet.geometry import Box, Triple, triple
from volnet.kernels.graph.pairs import A, contacts
from volnet.kernels.graph.running import using_threads
from volnet.segmentation.background import foreground, with_background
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
        if self.layout is None or self.fragments:
            return 0, 0, 0
        if self.settings.method == "components":
            return 1, 1, 1  # for the edges that decide the `foreground`
        offsets = self.layout.offsets
        if self.settings.method == "mutex":
            reach = np.abs(offsets).max(axis=0)
            return triple(np.maximum(reach, _MUTEX_CONTEXT) * (reach > 0))
        outline = Affinities(np.broadcast_to(0, (len(offsets), *self.box.shape)), offsets)
        return triple(np.add(watershed_context(outline.axes(), self.settings), 1))

    def with_background(self) -> "Source":
        """With the level of the background that its samples show, which no block can tell."""
        if self.layout is None or self.fragments:
            return self
        mask, info = self.mask.read if self.mask else None, self.first.info
        settings = with_background(self.settings, self.affinities, mask, self.box.shape)
        if settings.background is None and "method" in info.attrs and info.dtype == np.float32:
            settings = replace(settings, background=0.0)  # a trained net's float is 0 only where a mask was
        return replace(self, settings=settings)

    @functools.cached_property
    def crowding(self) -> tuple[float, float]:
        """For each voxel, the given fragments that fit into a sample, and their contacts."""
        if not self.fragments:
            return 0.0, 0.0
        found = np.zeros(3)
        for box in sample_boxes(self.box.shape):
            labels = renumber(self.fragments.read(box), self.mask.read(box) if self.mask else None)[0]
            inner = Box.of(box.shape).grow(-np.less(box.shape, self.box.shape).astype(int))
            sizes = np.bincount(labels.ravel())
            small = sizes == np.bincount(labels[inner.slices].ravel(), minlength=len(sizes))
            rows = contacts(labels, np.zeros((3, *box.shape), np.uint8), np.array(DEFAULT_OFFSETS))
            found += small[1:].sum(), small[rows[:, A]].sum(), inner.size
        return found[0] / found[2], found[1] / found[2]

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
        if self.layout is None:
            return Block(None, mask, fragments)
        with using_threads(1):  # the others are busy with the block before
            affinities = self.affinities(box)
            mask = mask if self.fragments else foreground(affinities, self.settings, mask)
            return Block(self._lean(affinities), mask, fragments)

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
