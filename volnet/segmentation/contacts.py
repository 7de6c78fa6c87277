"""The contacts between labels: which edges make them, and how small segments are removed by them."""

from collections.abc import Callable

import numpy as np

from volnet.affinities.edges import Affinities, as_levels
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.kernels.graph.merging import Rule, merge_regions
from volnet.kernels.graph.pairs import MARK, A, B, combine
from volnet.segmentation.methods.base import Method
from volnet.segmentation.regions import in_parts, merged_ids


def contact_edges(affinities: Affinities, long_range: bool) -> tuple[np.ndarray, np.ndarray]:
    """Levels and offsets as `pairs.contacts` takes them: the three between neighbours come first."""
    nearest = affinities.nearest_channels()
    others = [channel for channel in range(len(affinities.offsets)) if long_range and channel not in nearest]
    offsets = np.array([*DEFAULT_OFFSETS, *(affinities.offsets[channel] for channel in others)])
    offsets[:3][~affinities.axes()] = affinities.shape  # an axis without edges: they all leave the volume
    if not others:
        return as_levels(affinities.nearest()), offsets
    if affinities.offsets[:3] == DEFAULT_OFFSETS:
        return as_levels(affinities.values), offsets
    return np.concatenate([as_levels(affinities.nearest()), as_levels(affinities.values[others])]), offsets


def renamed(rows: np.ndarray, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The contacts once each region has become `ids[region]`, not yet combined, and which rows remain."""
    a, b = ids[rows[:, A]], ids[rows[:, B]]
    remain = (a != b) & (a != 0) & (b != 0)
    rows = rows.compress(remain, axis=0).astype(np.int64, copy=False)
    rows[:, A], rows[:, B] = np.minimum(a, b)[remain], np.maximum(a, b)[remain]
    return rows, remain


def _absorb_small(ids: np.ndarray, sizes: np.ndarray, rows: np.ndarray, min_size: int) -> np.ndarray:
    """New `ids`, where segments with `sizes` under `min_size` have joined their best neighbours.

    `rows` are the contacts of the regions that index `ids`. The strongest contact on average goes first.
    """
    between = (combine(renamed(part.compress(part[:, MARK] > 0, axis=0), ids)[0]) for part in in_parts(rows))
    pooled = combine(np.concatenate(list(between)))
    merges, _ = merge_regions(pooled, sizes, Rule(), floor=-1.0, small=min(min_size, 2**62))
    return merged_ids(len(sizes) - 1, merges)[ids]


def tidied(
    ids: np.ndarray | None, sizes: np.ndarray, rows: Callable[[], np.ndarray], method: Method
) -> np.ndarray:
    """Each region's segment after the rules for segments of one voxel, and then for small ones.

    `ids` are the segments so far, with None for the regions themselves. `rows` gives the regions' contacts.
    """
    ids = np.arange(len(sizes)) if ids is None else ids
    sizes = np.bincount(ids, sizes).astype(np.int64)
    if method.singletons == "background":
        stays = sizes > 1
        ids, sizes = (np.cumsum(stays) * stays)[ids], np.concatenate([[0], sizes[stays]])
    return _absorb_small(ids, sizes, rows(), method.min_size) if method.min_size > 1 else ids
