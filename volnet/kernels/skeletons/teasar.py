"""TEASAR (Sato et al. 2000) on a graph whose nodes have places and radii.

In each piece, the node furthest from the root that the tree does not yet cover is joined to it by the
cheapest path, until none is left. A node of the tree covers a ball. As in the paper, a step costs less
the nearer its radius is to the piece's greatest. That cost is divided by the radius's fourth power, which
centres thin branches as well as thick ones, and paths end wherever they can best meet the tree.
"""

from typing import NamedTuple

import numpy as np

from volnet.kernels.graph.running import loop, step

ROOT, UNUSED = -1, -2


class _Graph(NamedTuple):
    places: np.ndarray
    starts: np.ndarray  # where each node's edges begin
    ends: np.ndarray
    lengths: np.ndarray


class _Search(NamedTuple):
    costs: np.ndarray
    via: np.ndarray
    settled: np.ndarray
    keys: np.ndarray  # of a binary heap, in which a node may stand several times
    heap: np.ndarray


@step
def squared_distance(places: np.ndarray, a: int, others: np.ndarray, b: int) -> float:
    dz, dy, dx = places[a, 0] - others[b, 0], places[a, 1] - others[b, 1], places[a, 2] - others[b, 2]
    return dz * dz + dy * dy + dx * dx


@loop
def _link(edges: np.ndarray, graph: _Graph) -> None:
    """`starts` comes with where each node's edges end."""
    for i in range(len(edges)):
        length = np.sqrt(squared_distance(graph.places, edges[i, 0], graph.places, edges[i, 1]))
        for k in range(2):
            graph.starts[edges[i, k]] -= 1
            slot = graph.starts[edges[i, k]]
            graph.ends[slot], graph.lengths[slot] = edges[i, 1 - k], length


@step
def _rise(search: _Search, hole: int, key: float, node: int) -> None:
    while hole and search.keys[hole - 1 >> 1] > key:
        above = hole - 1 >> 1
        search.keys[hole], search.heap[hole] = search.keys[above], search.heap[above]
        hole = above
    search.keys[hole], search.heap[hole] = key, node


@step
def _pop(search: _Search, size: int) -> None:
    """`size` is that of the heap afterwards."""
    hole = 0
    while 2 * hole + 1 < size:
        below = 2 * hole + 1 + (search.keys[2 * hole + 2] < search.keys[2 * hole + 1])
        search.keys[hole], search.heap[hole] = search.keys[below], search.heap[below]
        hole = below
    _rise(search, hole, search.keys[size], search.heap[size])


@loop
def _spread(graph: _Graph, weights: np.ndarray, search: _Search, size: int) -> int:
    """Dijkstra's search from the first nodes of the heap, as far as it lowers costs. It counts the nodes."""
    for i in range(size):
        search.keys[i] = search.costs[search.heap[i]] = 0
    count = 0
    while size:
        cost, node = search.keys[0], search.heap[0]
        size -= 1
        _pop(search, size)
        if cost > search.costs[node]:
            continue
        search.settled[count] = node
        count += 1
        for slot in range(graph.starts[node], graph.starts[node + 1]):
            other = graph.ends[slot]
            offer = cost + graph.lengths[slot] * (weights[node] + weights[other])
            if offer < search.costs[other]:
                search.costs[other], search.via[other] = offer, node
                _rise(search, size, offer, other)
                size += 1
    return count


@loop
def _order(graph: _Graph, ones: np.ndarray, search: _Search, pieces: np.ndarray, order: np.ndarray) -> None:
    """List each piece from its root outwards. The root is the node furthest from its first."""
    listed = 0
    for first in range(len(pieces)):
        if search.costs[first] == np.inf:
            search.heap[0] = first
            count = _spread(graph, ones, search, 1)
            for node in search.settled[:count]:
                search.costs[node] = np.inf
            search.heap[0] = search.settled[count - 1]
            for node in search.settled[: _spread(graph, ones, search, 1)]:
                order[listed], pieces[node] = node, first
                listed += 1


@loop
def _grow(
    graph: _Graph,
    weights: np.ndarray,
    search: _Search,
    targets: np.ndarray,
    forced: np.ndarray,
    parents: np.ndarray,
    balls: tuple[np.ndarray, ...],
    axis: int,
) -> None:
    """`swept` has the nodes by piece and along the axis, so that those in a ball are found quickly."""
    reaches, pieces, swept, ranks, covered = balls
    for turn in range(len(targets)):
        node, size = targets[turn], 0
        if parents[node] != UNUSED or (covered[node] and not forced[turn]):
            continue
        while node != ROOT and parents[node] == UNUSED:
            search.heap[size], parents[node] = node, search.via[node]
            size += 1
            for way in (-1, 1):
                rank = ranks[node]
                while 0 <= rank < len(swept) and pieces[swept[rank]] == pieces[node]:
                    other = swept[rank]
                    if abs(graph.places[other, axis] - graph.places[node, axis]) > reaches[node]:
                        break
                    if not covered[other]:
                        covered[other] = (
                            squared_distance(graph.places, node, graph.places, other) <= reaches[node] ** 2
                        )
                    rank += way
            node = parents[node]
        _spread(graph, weights, search, size)


def teasar(
    places: np.ndarray, radii: np.ndarray, edges: np.ndarray, reaches: np.ndarray, required: np.ndarray
) -> np.ndarray:
    """Each node's parent, or ROOT, or UNUSED. A node covers those within its reach.

    The tree also joins the nodes that are `required`.
    """
    count, slots = len(places), edges.size
    starts = np.bincount(edges.ravel(), minlength=count + 1).cumsum()
    _link(edges, graph := _Graph(places, starts, np.empty(slots, np.uint32), np.empty(slots, np.float32)))
    via, settled, pieces, order, ranks, parents = np.empty((6, count), np.int32)
    heap = np.empty(slots + count + 1), np.empty(slots + count + 1, np.uint32)
    _order(
        graph, np.ones(count), search := _Search(np.full(count, np.inf), via, settled, *heap), pieces, order
    )
    search.costs[:], via[:], parents[:] = np.inf, ROOT, UNUSED

    # First the roots, then each piece's other end even if it is covered, and then all from far to near.
    bounds = np.flatnonzero(np.diff(pieces[order], prepend=-1))
    targets = np.concatenate([order[bounds], order[bounds - 1], order[::-1], required], dtype=np.int32)
    forced = np.ones(len(targets), bool)
    forced[2 * len(bounds) :][:count] = False
    axis = int(np.ptp(places, axis=0).argmax())
    swept = np.lexsort((places[:, axis], pieces))
    ranks[swept] = np.arange(count)
    balls = reaches, pieces, swept, ranks, np.zeros(count, bool)
    np.maximum.at(thickest := np.zeros(count), pieces, radii)
    _grow(graph, (1.05 - radii / thickest[pieces]) / radii**4, search, targets, forced, parents, balls, axis)
    return parents
