"""Union-find, by rank and with path compression (Tarjan, 1975).

One signed array holds the forest. An element holds its parent, and a root holds `-1 - rank`.
"""

import numpy as np

from volnet.kernels.graph.indices import index_type
from volnet.kernels.graph.running import loop, step


def new_sets(count: int) -> np.ndarray:
    return np.full(count, -1, index_type(count))


@step
def find(parent: np.ndarray, element: int) -> int:
    root = element
    while parent[root] >= 0:
        root = parent[root]
    while element != root:
        above = parent[element]
        parent[element] = root
        element = above
    return root


@step
def _up(parent: np.ndarray, element: int) -> int:
    """An element's parent, or a root itself, without a branch. Two such steps reach most roots."""
    above = np.int64(parent[np.uint64(element)])
    return above + ((element - above) & (above >> 63))  # type: ignore[return-value]


@step
def attach(parent: np.ndarray, root: int, child: int) -> None:
    """Hang the root `child` below `root`."""
    parent[root] = min(parent[root], parent[child] - 1)
    parent[child] = root


@step
def union(parent: np.ndarray, a: int, b: int) -> None:
    a, b = find(parent, _up(parent, a)), find(parent, _up(parent, b))
    if a == b:
        return
    if parent[a] <= parent[b]:
        attach(parent, a, b)
    else:
        attach(parent, b, a)


@loop
def join_pairs(parent: np.ndarray, pairs: np.ndarray) -> None:
    for i in range(len(pairs)):
        union(parent, pairs[i, 0], pairs[i, 1])


@loop
def _number(parent: np.ndarray, ids: np.ndarray, first: int) -> None:
    count = 0
    for element in range(first, len(parent)):
        root = np.uint64(find(parent, _up(parent, _up(parent, element))))
        known = ids[root]
        count += known == 0
        ids[np.uint64(element)] = ids[root] = known + count * (known == 0)


def number_sets(parent: np.ndarray, *, first: int = 0) -> np.ndarray:
    """Each element's set, numbered from 1 in order of first appearance. Elements before `first` get 0."""
    ids = np.zeros(len(parent), parent.dtype)
    _number(parent, ids, first)
    return ids
