"""A graph whose nodes can be contracted, which agglomeration, the mutex watershed and ZALIS share.

Edge `e` has the two halves `2e` and `2e + 1`. Each node chains the halves that end at it, and one hash table
finds the edge between two nodes. Moving the shorter chain onto the longer moves a half O(log n) times.
Edges count from 1, so that 0 means none, and a new graph is all zeros.
"""

from typing import NamedTuple

import numpy as np

from volnet.kernels.graph.indices import index_type
from volnet.kernels.graph.pairs import scramble
from volnet.kernels.graph.running import at, step
from volnet.kernels.graph.sets import attach

GONE = -1


class Adjacency(NamedTuple):
    ends: np.ndarray  # for each half: its node, or GONE
    following: np.ndarray  # for each half: the next one in its node's chain
    first: np.ndarray  # for each node: the first half in its chain
    degree: np.ndarray  # for each node: the length of its chain, in which removed edges may linger
    table: np.ndarray  # edges, by the hash of their nodes, with linear probing
    twins: np.ndarray  # rows of (removed edge, surviving edge), from the last contraction


def new_adjacency(nodes: int, edges: int) -> Adjacency:
    """A graph without edges, with room for edges 1 to `edges`."""
    halves = 2 * edges + 2
    shapes = halves, halves, nodes, nodes, 1 << (3 * edges // 2 + 1).bit_length(), (min(nodes, edges), 2)
    return Adjacency(*(np.zeros(shape, index_type(max(nodes, halves))) for shape in shapes))


@step
def _home(graph: Adjacency, a: int, b: int) -> int:
    return scramble(min(a, b), max(a, b), len(graph.table))


@step
def ends_of(graph: Adjacency, edge: int) -> tuple[np.int64, np.int64]:
    return np.int64(graph.ends[at(2 * edge)]), np.int64(graph.ends[at(2 * edge + 1)])


@step
def _slot(graph: Adjacency, a: int, b: int) -> int:
    """Where the table holds the edge between two nodes, or else where it would."""
    slot = _home(graph, a, b)
    while graph.table[at(slot)]:
        u, v = ends_of(graph, np.int64(graph.table[at(slot)]))
        if u ^ v == a ^ b and (u == a) | (u == b):
            break
        slot = (slot + 1) & (len(graph.table) - 1)
    return slot


@step
def edge_between(graph: Adjacency, a: int, b: int) -> int:
    return graph.table[_slot(graph, a, b)]


@step
def _chain(graph: Adjacency, half: int, node: int) -> None:
    graph.ends[at(half)] = node
    graph.following[at(half)] = graph.first[at(node)]
    graph.first[at(node)] = half
    graph.degree[at(node)] += 1


@step
def add_edge(graph: Adjacency, edge: int, a: int, b: int) -> bool:
    """Put `edge` between two nodes, unless they have one. Returns whether it was put."""
    slot = _slot(graph, a, b)
    if graph.table[slot]:
        return False
    graph.table[slot] = edge
    _chain(graph, 2 * edge, a)
    _chain(graph, 2 * edge + 1, b)
    return True


@step
def _forget(graph: Adjacency, edge: int, a: int, b: int) -> None:
    """Take an edge out of the table, and close the gap, so that the table never fills with tombstones."""
    table, gap = graph.table, _home(graph, a, b)
    wrap = len(table) - 1
    while table[at(gap)] != edge:
        gap = (gap + 1) & wrap
    slot = (gap + 1) & wrap
    while table[at(slot)]:
        u, v = ends_of(graph, np.int64(table[at(slot)]))
        table[at(gap)] = table[at(slot)]  # which is overwritten again unless it may move there
        gap = slot if (slot - _home(graph, u, v)) & wrap >= (slot - gap) & wrap else gap
        slot = (slot + 1) & wrap
    table[at(gap)] = 0


@step
def contract(graph: Adjacency, parent: np.ndarray, a: int, b: int) -> tuple[int, int]:
    """Join two roots of the union-find `parent`, and give the new root the edges of both.

    The edge between the two goes. So does one of any two edges to the same neighbour. Returns the new
    root and the number of those, which `graph.twins` lists.
    """
    if graph.degree[a] < graph.degree[b] or (graph.degree[a] == graph.degree[b] and parent[a] > parent[b]):
        a, b = b, a
    attach(parent, a, b)
    twins = 0
    half = np.int64(graph.first[b])
    while half:
        after, other = np.int64(graph.following[at(half)]), np.int64(graph.ends[at(half ^ 1)])
        if other != GONE:
            _forget(graph, half >> 1, b, other)
            slot = at(_slot(graph, a, other))
            if other != a and not graph.table[slot]:
                graph.table[slot] = half >> 1
                _chain(graph, half, a)
            else:
                graph.ends[at(half)] = graph.ends[at(half ^ 1)] = GONE
                if other != a:
                    graph.twins[twins, 0], graph.twins[twins, 1] = half >> 1, graph.table[slot]
                    twins += 1
        half = after
    return a, twins
