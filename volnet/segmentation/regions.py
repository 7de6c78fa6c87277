"""The region graph: which fragments touch, how strongly, and in what order they merge."""

from dataclasses import dataclass

import numpy as np

from volnet.affinities.edges import Affinities, as_levels
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.kernels.graph.merging import NO_HISTOGRAMS, merge_regions, score_contacts
from volnet.kernels.graph.pairs import MARK, A, B, combine, contact_histograms, contacts
from volnet.kernels.graph.sets import join_pairs, new_sets, number_sets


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


def region_contacts(labels: np.ndarray, affinities: Affinities) -> np.ndarray:
    """The contacts between neighbouring voxels of different labels."""
    return contacts(labels, *_graph_edges(affinities, long_range=False))


def agglomerate(
    fragments: np.ndarray, affinities: Affinities, *, floor: float, quantile: float | None, long_range: bool
) -> RegionGraph:
    """The graph of fragments numbered from 1, with the merges of every threshold from `floor` up."""
    edges = _graph_edges(affinities, long_range)
    rows = contacts(fragments, *edges)
    bins = NO_HISTOGRAMS if quantile is None else contact_histograms(fragments, *edges, rows)
    share, touching = float(quantile or 0), rows[:, MARK] > 0
    scores = score_contacts(rows, bins, share)
    sizes = np.zeros(rows[:, B].max(initial=0) + 1, np.int64)
    merges, merge_scores = merge_regions(rows, sizes, floor=floor, bins=bins, quantile=share)
    # Long-range edges can lift a later score above an earlier one, which it still has to wait for.
    return RegionGraph(rows[touching], scores[touching], merges, np.minimum.accumulate(merge_scores))


def merged_ids(count: int, merges: np.ndarray) -> np.ndarray:
    """For the regions 0 to `count`, their segment after the merges. Scan order is kept, and so is 0."""
    parent = new_sets(count + 1)
    join_pairs(parent, np.ascontiguousarray(merges))
    return number_sets(parent, first=1)


def absorb_small(ids: np.ndarray, sizes: np.ndarray, rows: np.ndarray, min_size: int) -> np.ndarray:
    """New `ids`, where segments with `sizes` under `min_size` have joined their best neighbours.

    `rows` are the contacts of the regions that index `ids`. The strongest contact on average goes first.
    """
    rows = rows.copy()
    rows[:, :2] = np.sort(ids[rows[:, :2]], axis=1)
    rows = combine(rows[(rows[:, A] != rows[:, B]) & (rows[:, A] != 0)])
    merges, _ = merge_regions(rows, sizes, floor=-1.0, small=min(min_size, 2**62))
    return merged_ids(len(sizes) - 1, merges)[ids]
