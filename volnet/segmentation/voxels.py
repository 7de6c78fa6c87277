"""The methods that work on voxels: connected components, the watershed and the mutex watershed.

Each returns labels numbered from 1 in scan order, with 0 outside the mask.
"""

import numpy as np

from volnet.affinities.edges import Affinities, as_levels, edges_within, full_scale
from volnet.affinities.ids import renumber
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.errors import InputError
from volnet.geometry import Triple
from volnet.kernels.graph.ascent import link_ascent
from volnet.kernels.graph.height import heights
from volnet.kernels.graph.links import Z, label_links, links_above
from volnet.kernels.graph.mutex import mutex_sets
from volnet.kernels.graph.running import index_type
from volnet.kernels.graph.sets import number_sets
from volnet.kernels.graph.sort import falling_keys, sort_by_key
from volnet.segmentation.settings import Settings

THICK_SECTIONS = 2.5  # from this ratio of z to the finest voxel size, fragments keep to their section


def components(affinities: Affinities, threshold: float, mask: np.ndarray | None) -> np.ndarray:
    """Join neighbours over the edges strictly above the threshold."""
    nearest = affinities.nearest()
    if nearest.dtype == np.float16:  # which kernels cannot read
        nearest = nearest.astype(np.float32)
    return label_links(links_above(nearest, affinities.cut(threshold)), mask)


def watershed(
    affinities: Affinities, threshold: float, mask: np.ndarray | None, settings: Settings
) -> np.ndarray:
    """Join each voxel to its steepest neighbour, and also over the edges above the threshold."""
    nearest, axes = as_levels(affinities.nearest()), affinities.axes()
    if mask is not None:
        nearest = nearest * edges_within(mask, DEFAULT_OFFSETS)
    spacing = settings.voxel_size or (1.0, 1.0, 1.0)
    links = links_above(nearest, Affinities(nearest, DEFAULT_OFFSETS).cut(threshold))
    if settings.per_section:
        axes[0] = False
        links &= ~np.uint8(Z)
    link_ascent(links, nearest, heights(nearest, axes, spacing), axes, spacing)
    return label_links(links, mask)


def _biases(affinities: Affinities, bias: tuple[float, ...] | None) -> tuple[float, ...]:
    count = len(affinities.offsets)
    if bias is not None and len(bias) == count:
        return bias
    if bias is not None and len(bias) != 1:
        raise InputError(
            f"--bias has {len(bias)} numbers. Give one for all long-range channels, or {count}: one for each."
        )
    return tuple(bias[0] if bias and _is_long(offset) else 0.0 for offset in affinities.offsets)


def _is_long(offset: Triple) -> bool:
    return sum(map(abs, offset)) > 1


def _weighted_edges(
    affinities: Affinities, threshold: float, mask: np.ndarray | None, settings: Settings, kind_bits: int
) -> tuple[np.ndarray, np.ndarray]:
    """Sort keys, and the edges as `mutex_sets` takes them, in order of channel and then of position."""
    values, shape = affinities.values, affinities.shape
    used = edges_within(np.ones(shape, bool) if mask is None else mask, affinities.offsets)
    on_grid = np.zeros(shape, bool)
    on_grid[tuple(slice(None, None, stride) for stride in settings.strides or (1, 1, 1))] = True
    used[[_is_long(offset) for offset in affinities.offsets]] &= on_grid
    zeros = [threshold - bias for bias in _biases(affinities, settings.bias)]
    tables = np.arange(256) / full_scale(values) - np.array(zeros)[:, None]
    # Bytes have few weights, so their ranks make keys that one pass sorts.
    ranks = np.unique(-abs(tables), return_inverse=True)[1].reshape(tables.shape).astype(np.uint32)

    ends = np.cumsum([0, *map(np.count_nonzero, used)])
    edges = np.empty(ends[-1], index_type(on_grid.size << kind_bits))
    keys = np.empty(ends[-1], np.uint32 if values.dtype == np.uint8 else np.result_type(values, np.float32))
    voxels = np.arange(on_grid.size, dtype=edges.dtype).reshape(shape) << kind_bits
    for channel, zero in enumerate(zeros):
        span, chosen = slice(ends[channel], ends[channel + 1]), values[channel][used[channel]]
        if values.dtype == np.uint8:
            keys[span] = ranks[channel].take(chosen)
            repels = chosen < np.count_nonzero(tables[channel] <= 0)
        else:
            repels = np.subtract(chosen, zero, dtype=keys.dtype, out=keys[span]) <= 0
        edges[span] = voxels[used[channel]] | channel << 1 | repels
    return keys if values.dtype == np.uint8 else falling_keys(keys), edges


def mutex(
    affinities: Affinities, threshold: float, mask: np.ndarray | None, settings: Settings
) -> np.ndarray:
    """The mutex watershed on the weights `affinity + bias - threshold`."""
    depth, height, width = affinities.shape
    kind_bits = (2 * len(affinities.offsets) - 1).bit_length()
    edges = sort_by_key(*_weighted_edges(affinities, threshold, mask, settings, kind_bits))
    jumps = np.array(affinities.offsets) @ np.array([height * width, width, 1])
    labels = number_sets(mutex_sets(depth * height * width, edges, kind_bits, jumps)).reshape(
        affinities.shape
    )
    return labels if mask is None else renumber(labels * mask)[0]
