"""Connected components and the watershed.

Each returns labels numbered from 1 in scan order, with 0 outside the mask.
"""

import numpy as np

from volnet.affinities.edges import Affinities, as_levels, edge_ends, edges_within
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.kernels.graph.ascent import link_ascent
from volnet.kernels.graph.height import heights
from volnet.kernels.graph.links import X, Y, Z, label_links, links_above
from volnet.segmentation.settings import Settings


def components(affinities: Affinities, threshold: float, mask: np.ndarray | None) -> np.ndarray:
    """Join neighbours over the edges strictly above the threshold."""
    nearest = affinities.nearest()
    if nearest.dtype == np.float16:  # which kernels cannot read
        nearest = nearest.astype(np.float32)
    return label_links(links_above(nearest, affinities.cut(threshold)), mask)


def _sure_links(nearest: np.ndarray, axes: np.ndarray, threshold: float) -> np.ndarray:
    """Link the edges above the threshold whose voxels have no edge in doubt, between it and 1 minus it.

    One stray edge above the threshold would otherwise join two cells for good.
    """
    links = np.zeros(nearest.shape[1:], np.uint8)
    cut = Affinities(nearest, DEFAULT_OFFSETS).cut(threshold)
    if cut == 255:
        return links
    ends = {axis: edge_ends(links.shape, DEFAULT_OFFSETS[axis]) for axis in np.flatnonzero(axes)}
    sure = np.ones(links.shape, bool)
    for axis, (near, far) in ends.items():
        clear = (nearest[axis][near] > cut) | (nearest[axis][near] < 255 - cut)
        sure[near] &= clear
        sure[far] &= clear
    for axis, (near, far) in ends.items():
        links[near] |= ((nearest[axis][near] > cut) & sure[near] & sure[far]) * np.uint8((Z, Y, X)[axis])
    return links


def watershed(
    affinities: Affinities, threshold: float, mask: np.ndarray | None, settings: Settings
) -> np.ndarray:
    """Join each voxel to its steepest neighbour, and also over the edges surely above the threshold."""
    nearest, axes = as_levels(affinities.nearest()), affinities.axes()
    if mask is not None:
        nearest = nearest * edges_within(mask, DEFAULT_OFFSETS)
    axes[0] &= not settings.fragments_per_section
    spacing = settings.voxel_size or (1.0, 1.0, 1.0)
    links = _sure_links(nearest, axes, threshold)
    link_ascent(links, nearest, heights(nearest, axes, spacing), axes, spacing)
    return label_links(links, mask)
