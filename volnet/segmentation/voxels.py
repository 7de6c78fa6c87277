"""Connected components and the watershed.

Each returns labels numbered from 1 in scan order, with 0 outside the mask.
"""

import numpy as np

from volnet.affinities.edges import Affinities, as_levels, edge_ends, edges_within
from volnet.affinities.ids import renumber
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.kernels.graph.ascent import basins
from volnet.kernels.graph.height import heights
from volnet.kernels.graph.links import label_links, links_above, look_up
from volnet.segmentation.regions import merged_ids
from volnet.segmentation.settings import Settings


def components(affinities: Affinities, threshold: float, mask: np.ndarray | None) -> np.ndarray:
    """Join neighbours over the edges strictly above the threshold."""
    nearest = affinities.nearest()
    if nearest.dtype == np.float16:  # which kernels cannot read
        nearest = nearest.astype(np.float32)
    return label_links(links_above(nearest, affinities.cut(threshold)), mask)


def _sure_pairs(labels: np.ndarray, nearest: np.ndarray, axes: np.ndarray, cut: float) -> np.ndarray:
    """The pairs of labels across an edge above `cut`, if neither of its voxels has an edge in doubt.

    An edge is in doubt from 255 - `cut` to `cut`. One stray edge would otherwise join two cells for good.
    """
    ends = {axis: edge_ends(labels.shape, DEFAULT_OFFSETS[axis]) for axis in np.flatnonzero(axes)}
    sure, pairs = np.ones(labels.shape, bool), [np.zeros((0, 2), labels.dtype)]
    for axis, (near, far) in ends.items():
        clear = (nearest[axis][near] > cut) | (nearest[axis][near] < 255 - cut)
        sure[near] &= clear
        sure[far] &= clear
    for axis, (near, far) in ends.items():
        across = (nearest[axis][near] > cut) & sure[near] & sure[far] & (labels[near] != labels[far])
        pairs.append(np.stack([labels[near][across], labels[far][across]], axis=1))
    return np.concatenate(pairs, dtype=np.int64)


def watershed(
    affinities: Affinities, threshold: float, mask: np.ndarray | None, settings: Settings
) -> np.ndarray:
    """Join each voxel to its steepest neighbour, and also over the edges surely above the threshold."""
    nearest, axes = as_levels(affinities.nearest()), affinities.axes()
    if mask is not None:
        nearest = nearest * edges_within(mask, DEFAULT_OFFSETS)
    axes[0] &= not settings.fragments_per_section
    spacing = settings.voxel_size or (1.0, 1.0, 1.0)
    labels = basins(nearest, heights(nearest, axes, spacing), axes, spacing, mask)
    if threshold < 1:
        pairs = _sure_pairs(labels, nearest, axes, Affinities(nearest, DEFAULT_OFFSETS).cut(threshold))
        look_up(merged_ids(int(labels.max()), pairs), labels, in_place=True)
    return labels if mask is None else renumber(labels * mask)[0]
