"""The mutex watershed (Wolf et al., 2018).

Edges have signed weights, and are visited from the largest in size down. A positive one joins its two
clusters unless a constraint parts them, and a negative one puts such a constraint between them.
"""

import numpy as np

from volnet.kernels.graph.adjacency import Adjacency, add_edge, contract, edge_between, new_adjacency
from volnet.kernels.graph.running import loop
from volnet.kernels.graph.sets import find, new_sets


@loop
def _visit(
    edges: np.ndarray, kind_bits: int, jumps: np.ndarray, graph: Adjacency, parent: np.ndarray
) -> None:
    constraints = np.int64(0)
    for i in range(len(edges)):
        voxel, kind = edges[i] >> kind_bits, edges[i] & ((1 << kind_bits) - 1)
        a, b = find(parent, voxel), find(parent, voxel + jumps[kind >> 1])
        if a == b:
            continue
        if kind & 1:
            constraints += add_edge(graph, constraints + 1, a, b)
        elif graph.degree[a] == 0 or graph.degree[b] == 0 or not edge_between(graph, a, b):
            contract(graph, parent, a, b)


def mutex_sets(voxels: int, edges: np.ndarray, kind_bits: int, jumps: np.ndarray) -> np.ndarray:
    """The union-find of the voxels after visiting `edges` in order.

    An edge is `voxel << kind_bits | channel << 1 | repels`, and leads to `voxel + jumps[channel]`.
    """
    parent = new_sets(voxels)
    _visit(edges, kind_bits, jumps, new_adjacency(voxels, int(np.count_nonzero(edges & 1))), parent)
    return parent
