"""The region graph: which fragments touch, how strongly, and in what order they merge."""

from typing import NamedTuple, Protocol

import numpy as np

from volnet.affinities.edges import Affinities, as_levels, nearest_channels
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.geometry import Box
from volnet.kernels import graph as kernels

FRAGMENTS = 1.0  # the threshold of the labels that merging starts from: no edge is taken on trust


class Scoring(NamedTuple):
    """What a method's scores need of the contacts, beside the sums of the edges between neighbours."""

    long_range: bool = False
    histograms: bool = False
    whole_marks: bool = False  # the level and the place of the strongest edge


class Contacts(Protocol):
    """The graph of labels that are numbered from 1 in scan order."""

    @property
    def box(self) -> Box: ...

    @property
    def sizes(self) -> np.ndarray:
        """The voxels of each, from 0, which has none."""

    def contacts(self, *, saved: bool = False) -> np.ndarray:
        """A new table of `kernels.graph.pairs`. A MARK may be just 1 or 0, unless `saved` or scored."""


class Fragments(Contacts, Protocol):
    """With their voxels, in memory or on disk."""

    def read(self, box: Box) -> np.ndarray: ...

    def histograms(self, rows: np.ndarray) -> np.ndarray:
        """Those of the `rows` from `contacts`, if the `Scoring` has any."""


class RegionGraph(NamedTuple):
    """`merges` are pairs of fragments, in order. A merge happens at any threshold below its `level`.

    A graph that is saved also has the `contacts` of each two fragments that touch, and their `scores`.
    """

    merges: np.ndarray
    levels: np.ndarray
    contacts: np.ndarray = np.zeros((0, 5), np.int64)
    scores: np.ndarray = np.zeros(0)


def in_parts(rows: np.ndarray, count: int = 2**20) -> list[np.ndarray]:
    """Views of about `count` rows each, of a table that may be too large to copy."""
    return np.array_split(rows, len(rows) // count + 1)


def merged_ids(count: int, merges: np.ndarray) -> np.ndarray:
    """For the regions 0 to `count`, their segment after the merges. Scan order is kept, and so is 0."""
    parent = kernels.sets.new_sets(count + 1)
    kernels.sets.join_pairs(parent, np.ascontiguousarray(merges, np.int64))
    return kernels.sets.number_sets(parent, first=1)


def contact_edges(affinities: Affinities, long_range: bool) -> tuple[np.ndarray, np.ndarray]:
    """Levels and offsets as `pairs.contacts` takes them: the three between neighbours come first."""
    nearest = nearest_channels(affinities.offsets).values()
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
    a, b = ids[rows[:, 0]], ids[rows[:, 1]]
    remain = (a != b) & (a != 0) & (b != 0)
    rows = rows.compress(remain, axis=0).astype(np.int64, copy=False)
    rows[:, 0], rows[:, 1] = np.minimum(a, b)[remain], np.maximum(a, b)[remain]
    return rows, remain


def pooled_contacts(rows: np.ndarray, ids: np.ndarray, *, touching: bool = False) -> np.ndarray:
    """Those between the regions `ids[region]`, of all rows or just of those whose regions are `touching`."""
    combine, parts = kernels.pairs.combine, in_parts(rows, 2**16)
    used = (part.compress(part[:, kernels.pairs.MARK] > 0, axis=0) for part in parts) if touching else parts
    return combine(np.concatenate([combine(renamed(part, ids)[0]) for part in used]))
