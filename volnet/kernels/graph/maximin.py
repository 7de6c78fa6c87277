"""Count the pairs of voxels for which each edge is the bottleneck (Turaga et al., 2009).

Kruskal's algorithm visits the edges in order. An edge that joins two clusters is the weakest on the best
path between any voxel of one and any voxel of the other.
"""

import numpy as np

from volnet.kernels.graph.adjacency import Adjacency, add_edge, contract, new_adjacency
from volnet.kernels.graph.indices import index_type
from volnet.kernels.graph.running import loop, step
from volnet.kernels.graph.sets import find, new_sets
from volnet.kernels.graph.sort import sort_by_key

_MIXED = -1


@step
def _drop_last_of_squares(
    p: np.ndarray, p_far: np.ndarray, q: np.ndarray, q_far: np.ndarray, dropped: np.ndarray
) -> None:
    """Flag the last of four edges in each square of a row. The arguments are in order of edge index."""
    for x in range(len(dropped)):
        last = max(max(p_far[x], p[x]), max(q_far[x], q[x]))
        dropped[x] = 3 if q[x] == last else 2 if q_far[x] == last else 1 if p[x] == last else 0


@step
def _clear(keep: np.ndarray, dropped: np.ndarray, which: int) -> None:
    for x in range(len(dropped)):
        keep[x] &= dropped[x] != which


@loop
def _prune(keys: np.ndarray, keep: np.ndarray, scratch: np.ndarray) -> None:
    """The last edge of a square closes a cycle, so it is in no spanning tree and need not be sorted.

    At its corner v, a square on the axes i < j has the edges p (along i) and q (along j):

               q_far
           +-----------+ v - i
     p_far |           | p
           +-----------+ v
         v - j   q
    """
    _, depth, height, _ = keys.shape
    for z in range(depth):
        for y in range(height):
            for i, j in ((0, 1), (0, 2), (1, 2)):
                zi, yi, yj, x = z - (i == 0), y - (i == 1), y - (j == 1), np.int64(j == 2)
                if min(zi, yi, yj) < 0:
                    continue
                dropped = scratch[x:]
                _drop_last_of_squares(
                    keys[i, z, y, x:], keys[i, z, yj], keys[j, z, y, x:], keys[j, zi, yi, x:], dropped
                )
                sides = keep[i, z, yj], keep[i, z, y, x:], keep[j, zi, yi, x:], keep[j, z, y, x:]
                for which in range(4):
                    _clear(sides[which], dropped, which)


@loop
def _kruskal(
    edges: np.ndarray,
    jumps: np.ndarray,
    objects: np.ndarray,
    mass: np.ndarray,
    parent: np.ndarray,
    graph: Adjacency,
    shares: np.ndarray,
    merger: np.ndarray,
    splitter: np.ndarray,
) -> None:
    """A cluster of one object notes it in `objects`. A mixed one has an edge in `graph` to each of its
    objects, which are the nodes after the voxels, and `shares` holds how much of each it has."""
    voxels, used = len(parent), np.int64(0)
    for i in range(len(edges)):
        edge = np.int64(edges[i])
        axis = (edge >= voxels) + (edge >= 2 * voxels)
        voxel = edge - axis * voxels
        a, b = find(parent, voxel), find(parent, voxel - jumps[axis])
        if a == b:
            continue
        pairs = same = mass[a] * mass[b]
        joint = objects[a] or objects[b]
        mixing = objects[a] and objects[b] and (objects[a] != objects[b] or joint == _MIXED)
        if mixing:
            joint, same = _MIXED, 0
            for cluster in (a, b):
                if objects[cluster] != _MIXED:
                    used += 1
                    add_edge(graph, used, cluster, voxels + objects[cluster])
                    shares[used] = mass[cluster]
        root, twins = contract(graph, parent, a, b)
        for k in range(twins):
            gone, kept = graph.twins[k, 0], graph.twins[k, 1]
            same += shares[gone] * shares[kept]
            shares[kept] += shares[gone]
        objects[root], mass[root] = joint, mass[a] + mass[b]
        merger[edge], splitter[edge] = max(pairs - same, 0), same


def bottleneck_pairs(
    keys: np.ndarray, present: np.ndarray, objects: np.ndarray, mass: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For each edge, the pairs of two objects and the pairs of one object whose bottleneck it is.

    `keys` and `present` are `(3, z, y, x)`. The edges that are present are visited by rising key, then by
    index. `objects` numbers the voxels' objects from 1, and a pair counts as the product of its `mass`es.
    """
    _, _, height, width = keys.shape
    keep = present.copy()
    # An absent edge is the last of its squares, so it costs no other edge its place.
    _prune(keys | (~present * ~keys.dtype.type(0)), keep, np.empty(width, np.uint8))
    edges = np.flatnonzero(keep)
    edges = sort_by_key(keys.reshape(-1)[edges], edges.astype(index_type(keys.size)))

    voxels = objects.size
    graph = new_adjacency(voxels + int(objects.max()) + 1, voxels)
    merger, splitter, shares = (np.zeros(size, mass.dtype) for size in (keys.size, keys.size, voxels + 1))
    jumps = np.array([height * width, width, 1])
    _kruskal(
        edges, jumps, objects.flatten(), mass.flatten(), new_sets(voxels), graph, shares, merger, splitter
    )
    return merger.reshape(keys.shape), splitter.reshape(keys.shape)
