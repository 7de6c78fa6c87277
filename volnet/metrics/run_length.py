"""Expected run length (Januszewski et al. 2018), and the splits and mergers along traced skeletons.

    skeleton   o---o---o---o---o---o---o
    segments   1   1   1   2   2   0   2        runs: 2 edges in segment 1, and 1 in segment 2

An edge is correct if both its nodes lie in one segment, which is not 0 and touches no other skeleton. A run
is all the correct edges of one segment in one connected piece of a skeleton.
"""

import functools
from collections.abc import Iterator

import numpy as np

from volnet.metrics.titles import Report
from volnet.metrics.tracings import Tracings
from volnet.objects.skeletons.skeleton import components


def _numbered(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For pairs of small numbers, in rising order: the first place of each, and the pair at every place."""
    return np.unique(a.astype(np.int64) * (b.max(initial=0) + 1) + b, return_index=True, return_inverse=True)[
        1:
    ]


def _without_strays(ids: np.ndarray, owners: np.ndarray, most: int) -> np.ndarray:
    """With 0 where a skeleton has up to `most` nodes in a segment, unless it has the most there."""
    segments = np.unique(ids, return_inverse=True)[1]
    firsts, pairs = _numbered(segments, owners)
    counts = np.bincount(pairs)
    stays, order = counts > most, np.argsort(-counts, kind="stable")
    stays[order[np.unique(segments[firsts][order], return_index=True)[1]]] = True
    return ids * stays[pairs]


class Runs:
    """`ids` has the segment at each node."""

    def __init__(self, tracings: Tracings, ids: np.ndarray) -> None:
        self.tracings, self.ids = tracings, _without_strays(ids, tracings.owners, tracings.stray_nodes)

    @functools.cached_property
    def _segments(self) -> np.ndarray:
        """The ids as small numbers."""
        return np.unique(self.ids, return_inverse=True)[1]

    @functools.cached_property
    def _merged(self) -> np.ndarray:
        """Whether each node's segment touches several skeletons."""
        firsts = _numbered(self._segments, self.tracings.owners)[0]
        return (np.bincount(self._segments[firsts]) > 1)[self._segments] & (self.ids != 0)

    @functools.cached_property
    def _runs(self) -> tuple[np.ndarray, np.ndarray]:
        """The first node of each run, and its length as if there were no mergers, for every node in it."""
        graph = self.tracings.graph
        (a, b), (firsts, run) = graph.edges.T, _numbered(graph.pieces, self._segments)
        within = (self.ids[a] == self.ids[b]) & (self.ids[a] != 0)
        return firsts, np.bincount(run[a], graph.lengths * within, len(firsts))[run]

    @functools.cached_property
    def _splits(self) -> np.ndarray:
        """Pairs of nodes in two segments that an edge joins, or a stretch of label 0."""
        edges, empty = self.tracings.graph.edges, self.ids == 0
        direct = edges[~empty[edges].any(axis=1) & (self.ids[edges[:, 0]] != self.ids[edges[:, 1]])]
        gaps = components(len(empty), edges[empty[edges].all(axis=1)])
        shores = edges[empty[edges].sum(axis=1) == 1]
        gap, node = gaps[shores[empty[shores]]], shores[~empty[shores]]
        firsts = _numbered(gap, self._segments[node])[0]
        gap, node = gap[firsts], node[firsts]
        return np.concatenate([direct, np.column_stack([node[:-1], node[1:]])[gap[:-1] == gap[1:]]])

    def scores(self) -> Report:
        tracings, (firsts, runs) = self.tracings, self._runs
        graph, unit = tracings.graph, tracings.unit
        total = graph.cable_length
        expected = float(np.square(runs[firsts][~self._merged[firsts]]).sum() / total)
        greatest = float(np.square(np.bincount(graph.pieces[graph.edges[:, 0]], graph.lengths)).sum() / total)
        return {
            "run_length_nm": None,
            f"run_length_{unit}": expected,
            "run_length_share": expected / greatest,
            f"greatest_run_length_{unit}": greatest,
            "skeleton_splits": len(self._splits),
            "skeleton_mergers": len(np.unique(self.ids[self._merged])),
            "skeletons": len(np.unique(tracings.owners)),
            f"skeleton_length_{unit}": total,
            "skeleton_unlabelled": float(
                graph.lengths[(self.ids[graph.edges] == 0).any(axis=1)].sum() / total
            ),
            "nodes_outside": tracings.outside,
        }

    def errors(self, most: int | None) -> Report:
        """The `most` costly of each kind. A cost is the run length that mending it alone would add."""
        runs, total = self._runs[1], self.tracings.graph.cable_length
        costs = 2 * runs[self._splits].prod(axis=1) / total
        splits = [
            {
                "skeleton": self.tracings.names[self.tracings.owners[self._splits[at, 0]]],
                "segments": self.ids[self._splits[at]].tolist(),
                "cost": float(costs[at]),
                **self._place(self._splits[at, 1]),
            }
            for at in np.argsort(-costs, kind="stable")[:most]
        ]
        return {"worst_skeleton_splits": splits, "worst_skeleton_mergers": list(self._mergers(most))}

    def _mergers(self, most: int | None) -> Iterator[Report]:
        """Each is placed at the node of the segment's second skeleton that comes nearest to its first."""
        from scipy.spatial import KDTree

        tracings, (firsts, runs) = self.tracings, self._runs
        costs = np.bincount(self._segments[firsts], np.square(runs[firsts])) / tracings.graph.cable_length
        nodes = np.flatnonzero(self._merged)
        nodes = nodes[self._segments[nodes].argsort(kind="stable")]
        segments, starts = np.unique(self._segments[nodes], return_index=True)
        by_segment = np.split(nodes, starts[1:])
        for at in np.argsort(-costs[segments], kind="stable")[:most]:
            own = by_segment[at]
            owners, counts = np.unique(tracings.owners[own], return_counts=True)
            owners = owners[np.argsort(-counts, kind="stable")]
            main, second = (own[tracings.owners[own] == owner] for owner in owners[:2])
            distances = KDTree(tracings.graph.vertices[main]).query(tracings.graph.vertices[second])[0]
            yield {
                "segment": self.ids[own[0]].item(),
                "skeletons": [tracings.names[owner] for owner in owners],
                "cost": float(costs[segments[at]]),
                **self._place(second[distances.argmin()]),
            }

    def _place(self, node: int) -> Report:
        tracings = self.tracings
        in_nm = tracings.voxel_size and tracings.graph.vertices[node].tolist()
        return {"position": tracings.voxels[node].tolist(), "position_nm": in_nm}
