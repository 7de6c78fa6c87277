"""The watershed: join each voxel to its steepest neighbour, and over the edges surely above the threshold."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from volnet.affinities.edges import Affinities, as_levels, edge_ends, edges_within, linked_axes
from volnet.affinities.layouts import DEFAULT_OFFSETS, Offsets
from volnet.geometry import Box, Triple, triple
from volnet.kernels import graph as kernels
from volnet.options import option
from volnet.segmentation.background import EMPTY_CONTEXT, NO_BACKGROUND, not_empty
from volnet.segmentation.methods.base import Method
from volnet.segmentation.regions import merged_ids
from volnet.volumes import Volume


@dataclass(frozen=True)
class Watershed(Method):
    name = "watershed"
    threshold = 0.999
    sweep: ClassVar[Sequence[float]] = (0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999)
    split_faces = 0.25  # their paths leave the block

    fragments_per_section: bool = option(False, "Keep each fragment within its section.", shapes=True)

    def knows_threshold(self, volume: Volume) -> bool:
        # Fragments take only edges that are all but certain, whatever another method needed.
        return not self.merges or super().knows_threshold(volume)

    def _climbed(self, axes: np.ndarray) -> np.ndarray:
        return axes & [not self.fragments_per_section, True, True]

    def context(self, offsets: Offsets, shape: Triple) -> Triple:
        axes = linked_axes(offsets, shape)
        reach = kernels.height.height_context(self._climbed(axes), self.voxel_size or (1.0, 1.0, 1.0))
        return triple(np.maximum(np.add(reach, 1), EMPTY_CONTEXT) * axes + super().context(offsets, shape))

    def voxel_bytes(self, channels: int) -> int:
        return 22

    def foreground(self, affinities: Affinities, mask: np.ndarray | None) -> np.ndarray | None:
        # Without a level it is left to `not_empty`, which keeps membranes.
        return mask if self.background is None else super().foreground(affinities, mask)

    def prepare(self, affinities: Affinities) -> Affinities:
        used = affinities if self.scoring.long_range else affinities.without_long_range()
        # Once, for the steps that would each round. Where only 0 is the background, no other value becomes 0.
        return Affinities(as_levels(used.values, least=int(self.background == 0)), used.offsets)

    def label_part(
        self, affinities: Affinities, threshold: float, mask: np.ndarray | None, part: Box
    ) -> np.ndarray:
        nearest, axes = as_levels(affinities.nearest()), self._climbed(affinities.axes())
        if mask is not None:
            nearest = nearest * edges_within(mask, DEFAULT_OFFSETS)
        if self.background != NO_BACKGROUND:
            mask = not_empty(nearest, affinities.axes(), mask)
        spacing = self.voxel_size or (1.0, 1.0, 1.0)
        level = kernels.height.heights(nearest, axes, spacing)
        # Only the heights need more context than this.
        near = part.grow(kernels.ascent.LOOKOUT + 1).intersect(Box.of(affinities.shape))
        nearest, level = (np.ascontiguousarray(each[..., *near.slices]) for each in (nearest, level))
        mask = None if mask is None else np.ascontiguousarray(mask[near.slices])
        kept = part.relative_to(near)
        labels = kernels.ascent.basins(nearest, level, axes, spacing, mask, kept)
        if threshold < 1:
            cut = Affinities(nearest, DEFAULT_OFFSETS).cut(threshold)
            pairs = _sure_pairs(labels, nearest, axes, cut, kept)
            kernels.relabelling.look_up(merged_ids(int(labels.max()), pairs), labels, in_place=True)
        if mask is None and kept.shape == labels.shape:
            return labels
        del nearest, level
        return kernels.relabelling.compacted(labels[kept.slices], None if mask is None else mask[kept.slices])


def _sure_pairs(
    labels: np.ndarray, nearest: np.ndarray, axes: np.ndarray, cut: float, within: Box
) -> np.ndarray:
    """The pairs of labels across an edge above `cut`, if neither of its voxels has an edge in doubt.

    An edge is in doubt from 255 - `cut` to `cut`. One stray edge would otherwise join two cells for good.
    """
    ends = {axis: edge_ends(labels.shape, DEFAULT_OFFSETS[axis]) for axis in np.flatnonzero(axes)}
    sure, pairs = np.zeros(labels.shape, bool), [np.zeros((0, 2), labels.dtype)]
    sure[within.slices] = True
    for axis, (near, far) in ends.items():
        clear = (nearest[axis][near] > cut) | (nearest[axis][near] < 255 - cut)
        sure[near] &= clear
        sure[far] &= clear
    for axis, (near, far) in ends.items():
        across = (nearest[axis][near] > cut) & sure[near] & sure[far] & (labels[near] != labels[far])
        pairs.append(np.stack([labels[near][across], labels[far][across]], axis=1))
    return np.concatenate(pairs, dtype=np.int64)
