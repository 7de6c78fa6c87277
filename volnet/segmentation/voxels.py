"""The methods that label voxels: connected components, the watershed and the mutex watershed.

Each returns labels numbered from 1 in scan order, with 0 outside the mask.
"""

import numpy as np

from volnet.affinities.edges import Affinities, as_levels, edge_ends, edges_within
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.geometry import Box, Triple, triple
from volnet.kernels.graph.ascent import LOOKOUT, basins
from volnet.kernels.graph.height import height_context, heights
from volnet.kernels.graph.links import compacted, label_links, links_above, look_up
from volnet.segmentation.background import EMPTY_CONTEXT, NO_BACKGROUND, not_empty
from volnet.segmentation.mutex import mutex
from volnet.segmentation.regions import merged_ids
from volnet.segmentation.settings import Settings

FRAGMENTS = 1.0  # the threshold of the watershed that agglomeration starts from: no edge is taken on trust


def components(affinities: Affinities, threshold: float, mask: np.ndarray | None) -> np.ndarray:
    """Join neighbours over the edges strictly above the threshold."""
    nearest = affinities.nearest()
    if nearest.dtype == np.float16:  # which kernels cannot read
        nearest = nearest.astype(np.float32)
    return label_links(links_above(nearest, affinities.cut(threshold)), mask)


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


def _climbed_axes(axes: np.ndarray, settings: Settings) -> np.ndarray:
    return axes & [not settings.fragments_per_section, True, True]


def watershed_context(axes: np.ndarray, settings: Settings) -> Triple:
    """How far away the voxels that decide where one points can be, in a volume with edges along `axes`."""
    reach = height_context(_climbed_axes(axes, settings), settings.voxel_size or (1.0, 1.0, 1.0))
    return triple(np.maximum(np.add(reach, 1), EMPTY_CONTEXT) * axes)


def watershed(
    affinities: Affinities,
    threshold: float,
    mask: np.ndarray | None,
    settings: Settings,
    within: Box | None = None,
) -> np.ndarray:
    """Join each voxel to its steepest neighbour, and also over the edges surely above the threshold.

    With `within`, the labels are those of that box alone, and the rest is its `watershed_context`.
    """
    nearest, axes = as_levels(affinities.nearest()), _climbed_axes(affinities.axes(), settings)
    if mask is not None:
        nearest = nearest * edges_within(mask, DEFAULT_OFFSETS)
    if settings.background != NO_BACKGROUND:
        mask = not_empty(nearest, affinities.axes(), mask)
    spacing, whole = settings.voxel_size or (1.0, 1.0, 1.0), Box.of(affinities.shape)
    level = heights(nearest, axes, spacing)
    near = (within or whole).grow(LOOKOUT + 1).intersect(whole)  # only the heights need more
    nearest, level = (np.ascontiguousarray(each[..., *near.slices]) for each in (nearest, level))
    mask = None if mask is None else np.ascontiguousarray(mask[near.slices])
    kept = (within or whole).relative_to(near)
    labels = basins(nearest, level, axes, spacing, mask, kept)
    if threshold < 1:
        pairs = _sure_pairs(labels, nearest, axes, Affinities(nearest, DEFAULT_OFFSETS).cut(threshold), kept)
        look_up(merged_ids(int(labels.max()), pairs), labels, in_place=True)
    if mask is None and kept.shape == labels.shape:
        return labels
    del nearest, level
    return compacted(labels[kept.slices], None if mask is None else mask[kept.slices])


def label(
    affinities: Affinities,
    threshold: float,
    mask: np.ndarray | None,
    settings: Settings,
    within: Box | None = None,
) -> np.ndarray:
    """The labels by the method of `settings`, before any merging. Outside `within` lies only context."""
    if settings.method in ("agglomerate", "watershed"):
        return watershed(affinities, threshold, mask, settings, within)
    if settings.method == "components":
        labels = components(affinities, threshold, mask)
    else:
        labels = mutex(affinities, threshold, mask, settings)
    return (
        labels if within is None or within.shape == labels.shape else compacted(labels[within.slices], None)
    )
