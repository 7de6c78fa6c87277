"""The region graph: which fragments touch, how strongly, and in what order they merge."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from volnet.affinities.edges import Affinities, as_levels
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.geometry import Box
from volnet.kernels.graph.merging import NO_HISTOGRAMS, Rule, merge_regions, score_contacts
from volnet.kernels.graph.pairs import COUNT, MARK, TOTAL, A, B, combine, contact_histograms, contacts
from volnet.kernels.graph.sets import join_pairs, new_sets, number_sets
from volnet.segmentation.settings import Settings, favoured_size

_ROWS_AT_ONCE = 2**20  # of a table that may be too large to copy
_LIKELY = 0.6


@dataclass(frozen=True)
class RegionGraph:
    """`contacts` has a row of `kernels.graph.pairs` for each two regions that touch, and `scores` its score.

    `merges` are pairs of such regions, in order. A merge happens at any threshold below its `level`.
    """

    contacts: np.ndarray
    scores: np.ndarray
    merges: np.ndarray
    levels: np.ndarray


def _graph_edges(affinities: Affinities, long_range: bool) -> tuple[np.ndarray, np.ndarray]:
    """Levels and offsets as `contacts` takes them: the three between neighbours come first."""
    nearest = affinities.nearest_channels()
    others = [channel for channel in range(len(affinities.offsets)) if long_range and channel not in nearest]
    offsets = np.array([*DEFAULT_OFFSETS, *(affinities.offsets[channel] for channel in others)])
    offsets[:3][~affinities.axes()] = affinities.shape  # an axis without edges: they all leave the volume
    if not others:
        return as_levels(affinities.nearest()), offsets
    if affinities.offsets[:3] == DEFAULT_OFFSETS:
        return as_levels(affinities.values), offsets
    return np.concatenate([as_levels(affinities.nearest()), as_levels(affinities.values[others])]), offsets


def measure_contacts(
    labels: np.ndarray, affinities: Affinities, settings: Settings, own: Box | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """The contacts of different labels, and their histograms if the score needs them.

    With `own`, only the edges that start in that box count, so that the figures of blocks add up.
    """
    edges = _graph_edges(affinities, bool(settings.long_range))
    rows = contacts(labels, *edges, own)
    return rows, NO_HISTOGRAMS if settings.quantile is None else contact_histograms(labels, *edges, rows, own)


def _object_sizes(rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Roughly, and rather too large: the sizes of the regions once all likely contacts have joined them."""
    parent = new_sets(len(sizes))
    for part in np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1):
        likely = (part[:, MARK] > 0) & (part[:, TOTAL] > _LIKELY * 255.0 * part[:, COUNT])
        join_pairs(parent, part[likely, :2].astype(np.int64))
    return np.bincount(number_sets(parent), sizes)


def _rule(rows: np.ndarray, bins: np.ndarray, sizes: np.ndarray, settings: Settings) -> Rule:
    favour = settings.favour_small
    if favour is None:
        favour = favoured_size(_object_sizes(rows, sizes))
    return Rule(bins, float(settings.quantile or 0), float(favour))


def merge_order(
    rows: np.ndarray, bins: np.ndarray, sizes: np.ndarray, floor: float, settings: Settings
) -> tuple[np.ndarray, np.ndarray]:
    """The merges of every threshold from `floor` up, and their levels. `rows` and `bins` are used up."""
    merges, scores = merge_regions(rows, sizes, _rule(rows, bins, sizes, settings), floor=floor)
    # Long-range edges can lift a later score above an earlier one, which it still has to wait for.
    return merges, np.minimum.accumulate(scores)


def agglomerate(rows: np.ndarray, bins: np.ndarray, sizes: np.ndarray, settings: Settings) -> RegionGraph:
    """The graph of regions with these contacts and voxel counts. `rows` and `bins` are used up."""
    touching = rows[:, MARK] > 0
    scores = score_contacts(rows, sizes, _rule(rows, bins, sizes, settings))[touching]
    return RegionGraph(rows[touching], scores, *merge_order(rows, bins, sizes, 0.0, settings))


def merged_ids(count: int, merges: np.ndarray) -> np.ndarray:
    """For the regions 0 to `count`, their segment after the merges. Scan order is kept, and so is 0."""
    parent = new_sets(count + 1)
    join_pairs(parent, np.ascontiguousarray(merges, np.int64))
    return number_sets(parent, first=1)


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
    parts = np.array_split(rows, len(rows) // _ROWS_AT_ONCE + 1)
    between = (combine(renamed(part.compress(part[:, MARK] > 0, axis=0), ids)[0]) for part in parts)
    pooled = combine(np.concatenate(list(between)))
    merges, _ = merge_regions(pooled, sizes, Rule(), floor=-1.0, small=min(min_size, 2**62))
    return merged_ids(len(sizes) - 1, merges)[ids]


def tidied(
    ids: np.ndarray | None, sizes: np.ndarray, rows: Callable[[], np.ndarray], settings: Settings
) -> np.ndarray:
    """Each region's segment after the rules for segments of one voxel, and then for small ones.

    `ids` are the segments so far, with None for the regions themselves. `rows` gives the regions' contacts.
    """
    ids = np.arange(len(sizes)) if ids is None else ids
    sizes = np.bincount(ids, sizes).astype(np.int64)
    if settings.singletons == "background":
        stays = sizes > 1
        ids, sizes = (np.cumsum(stays) * stays)[ids], np.concatenate([[0], sizes[stays]])
    return _absorb_small(ids, sizes, rows(), settings.min_size) if settings.min_size > 1 else ids
