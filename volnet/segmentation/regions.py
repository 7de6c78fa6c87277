"""The region graph: which fragments touch, how strongly, and in what order they merge."""

from typing import NamedTuple, Protocol

import numpy as np

from volnet.geometry import Box
from volnet.kernels import graph as kernels


class Scoring(NamedTuple):
    """What a method's scores need of the contacts, beside the sums of the edges between neighbours."""

    long_range: bool = False
    histograms: bool = False


class Fragments(Protocol):
    """Labels that are numbered from 1 in scan order, in memory or on disk."""

    @property
    def box(self) -> Box: ...

    @property
    def sizes(self) -> np.ndarray:
        """The voxels of each, from 0, which has none."""

    def read(self, box: Box) -> np.ndarray: ...

    def contacts(self, *, saved: bool = False) -> np.ndarray:
        """A new table of `kernels.graph.pairs`. Unless it is to be `saved`, a MARK may be just 1 or 0."""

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
