"""A centre line as a graph."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph


def components(count: int, edges: np.ndarray) -> np.ndarray:
    """The connected piece of each of `count` vertices, numbered from 0 in order of first appearance."""
    return csgraph.connected_components(_matrix(count, edges), directed=False)[1]


def _matrix(count: int, edges: np.ndarray) -> sparse.csr_array:
    return sparse.csr_array((np.ones(len(edges)), (edges[:, 0], edges[:, 1])), (count, count))


@dataclass(frozen=True)
class Skeleton:
    """`vertices` are `(n, 3)` as z, y, x, in the unit of `radii`. `edges` are `(m, 2)` numbers of vertices.

    It may have several pieces. One that was traced elsewhere may have cycles, too.
    """

    vertices: np.ndarray
    edges: np.ndarray
    radii: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        """Of each edge."""
        return np.linalg.norm(self.vertices[self.edges[:, 0]] - self.vertices[self.edges[:, 1]], axis=1)

    @property
    def cable_length(self) -> float:
        return float(self.lengths.sum())

    @property
    def degrees(self) -> np.ndarray:
        return np.bincount(self.edges.ravel(), minlength=len(self.vertices))

    @property
    def branch_points(self) -> int:
        """How many vertices have three edges or more."""
        return int((self.degrees > 2).sum())

    @property
    def pieces(self) -> np.ndarray:
        return components(len(self.vertices), self.edges)
