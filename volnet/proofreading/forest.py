"""The segments after the answers, and their ids. Only those that an answer concerns are worked out anew."""

import copy
import functools
from pathlib import Path

import numpy as np
from scipy import sparse
from scipy.sparse import csgraph

from volnet.proofreading.folder import GRAPH
from volnet.proofreading.graph import Graph, best_of
from volnet.proofreading.trees import Trees, paths_up, roots_of


class Forest:
    """For each fragment: its segment, its `parent`, and the `link` to that.

    A segment's id stays with its largest fragment, and where two are joined that of the larger wins. A part
    that is left with no id gets the highest of the graph plus its own lowest fragment. So an id depends on no
    answer about other segments.
    """

    def __init__(self, graph: Graph) -> None:
        self.graph, self.answers = graph, np.zeros((0, 3), np.int64)
        self.highest = int(graph.segments.max())
        self.segments, self.parent = graph.segments.astype(np.int64), graph.tree.parent.astype(np.int64)
        self.link = np.arange(len(self.parent))
        self._first_sizes = np.bincount(graph.segments, graph.sizes)

    @property
    def id_count(self) -> int:
        return self.highest + len(self.segments)

    def members(self, segments: np.ndarray) -> np.ndarray:
        """The fragments of these segments, in rising order."""
        return np.flatnonzero(self.flags(segments)[self.segments])

    def flags(self, segments: np.ndarray) -> np.ndarray:
        flags = np.zeros(self.id_count, bool)
        flags[segments] = True
        return flags

    def keys(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """One number for each pair of segments, or of fragments, in either order."""
        return np.minimum(a, b, dtype=np.int64) * self.id_count + np.maximum(a, b)

    def are_apart(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Whether an answer says that these segments differ."""
        differing = self.segments[self.answers[self.answers[:, 2] == 0, :2]]
        return np.isin(self.keys(first, second), self.keys(*differing.T))

    def trees(self, fragments: np.ndarray) -> Trees:
        """A copy of those that consist of these fragments."""
        return Trees(fragments, self.parent, self.link, self.graph.tree.order)

    def representatives(self, pairs: np.ndarray) -> list[list[int]]:
        """For touching pairs, the largest fragments of their segments, or of the groups that they merged.

        The small fragments at a contact often belong to another object than the rest of their segment does.
        """
        fragments = self.members(self.segments[pairs])
        members = _split(fragments, self.segments[fragments])
        trees = functools.cache(lambda segment: self.trees(members[segment]))
        found = []
        for (a, b), (first, second) in zip(pairs.tolist(), self.segments[pairs].tolist(), strict=True):
            sides = members[first], members[second]
            if first == second:
                sides = trees(first).merged_by(trees(first).number[a if self.parent[a] == b else b])
            found.append(sorted(int(side[np.argmax(self.graph.sizes[side])]) for side in sides))
        return found

    def best_contacts(self, pairs: np.ndarray) -> np.ndarray:
        """For pairs of segments, the row of the best contact between them, or -1."""
        graph, fragments = self.graph, self.members(pairs)
        owners, found = self.segments[fragments], np.full(len(pairs), -1)
        counts = np.bincount(owners, minlength=self.id_count)[pairs]
        smaller = self.flags(pairs[np.arange(len(pairs)), counts.argmin(axis=1)])
        rows, keys = graph.contacts_of(fragments[smaller[owners]]), self.keys(*pairs.T)
        a, b = self.segments[graph.contacts.a[rows]], self.segments[graph.contacts.b[rows]]
        named = self.flags(pairs)
        near = np.flatnonzero((a != b) & named[a] & named[b])
        near = near[np.argsort(rows[near])]
        rows = rows[near]
        touching, pair = np.unique(self.keys(a[near], b[near]), return_inverse=True)
        best = rows[best_of(pair, graph.contacts.take(rows).merit(graph.sizes), len(touching))]
        there = np.isin(keys, touching)
        found[there] = best[np.searchsorted(touching, keys[there])]
        return found

    def contact_between(self, a: int, b: int) -> int | None:
        """The row of the best contact between their segments or, within one, of their weakest link."""
        if self.segments[a] != self.segments[b]:
            (row,) = self.best_contacts(self.segments[[[a, b]]]).tolist()
            return None if row < 0 else row
        trees = self.trees(np.array(paths_up(self.parent, [a, b])))
        node = self.segments[a] and trees.weakest(trees.number[a], trees.number[b])
        return int(self.graph.tree.contact[trees.link[node]]) if node else None

    def parts(self, a: int, b: int) -> tuple[np.ndarray, np.ndarray] | None:
        """What a cut between two fragments of one segment leaves with each. None if answers join them."""
        trees = self.trees(self.members(self.segments[[a]]))
        if not trees.cut_between(*(ends := trees.number[[a, b]].tolist())):
            return None
        roots = roots_of(trees.parent)
        return trees.fragments[roots == roots[ends[0]]], trees.fragments[roots == roots[ends[1]]]

    def with_answers(self, answers: np.ndarray) -> np.ndarray:
        """The segments that other answers would give."""
        trial = copy.copy(self)
        trial.segments, trial.parent, trial.link = self.segments.copy(), self.parent.copy(), self.link.copy()
        trial.follow(answers)
        return trial.segments

    def follow(self, answers: np.ndarray) -> np.ndarray:
        """Make these the answers. Returns the fragments of the segments whose trees may have changed."""
        before, self.answers = self.answers, answers
        if appended := np.array_equal(before, answers[: len(before)]):
            # The trees go on from where they are. Of the earlier answers, only "different" can still act.
            changes = answers[len(before) :]
            start, answers = self.segments, np.concatenate([before[before[:, 2] == 0], changes])
        else:
            start, changes = self.graph.segments, _differences(before, answers)
        if not len(changes):
            return np.zeros(0, np.int64)
        start = np.where(start == 0, np.arange(self.highest, self.id_count), start)
        start[0] = 0

        # A group is the segments that answers link, or linked. Those with a change inside are stale.
        both = np.concatenate([answers, changes])
        named, ends = np.unique(start[both[:, :2]], return_inverse=True)
        same = both[:, 2] == 1
        links = sparse.coo_array((np.ones(same.sum()), tuple(ends[same].T)), (len(named),) * 2)
        group = csgraph.connected_components(links, directed=False)[1]
        first, second = group[ends.T]
        stale = np.isin(group, first[len(answers) :][(first == second)[len(answers) :]])
        fragments = np.flatnonzero(self.flags(named[stale])[start])
        if not appended:
            self.parent[fragments], self.link[fragments] = self.graph.tree.parent[fragments], fragments
        inside = np.flatnonzero(((first == second) & stale[ends[:, 0]])[: len(answers)])
        for rows in _split(answers[inside], first[inside]).values():
            trees = self.trees(nodes := np.array(paths_up(self.parent, rows[:, :2].ravel().tolist())))
            trees.apply(rows)
            self.parent[nodes], self.link[nodes] = trees.fragments[trees.parent[1:]], trees.link[1:]
        self._name(fragments)
        return fragments

    def _name(self, fragments: np.ndarray) -> None:
        graph, trees = self.graph, self.trees(fragments)
        tree, first = roots_of(trees.parent)[1:], graph.segments[fragments]
        claim = self._first_sizes[first] * ((graph.tree.parent[fragments] == 0) & (first != 0))
        heir = best_of(tree, claim, len(fragments) + 1)[tree]  # with no claim, the lowest fragment
        ids = np.where(claim[heir] > 0, first[heir], self.highest + fragments[heir])
        self.segments[fragments] = ids * ((first != 0) | (np.bincount(tree)[tree] > 1))


def _differences(old: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Rows of either, without which both are the same sequence."""
    old_keys, new_keys = ((rows[:, 0] << 32 | rows[:, 1]) << 1 | rows[:, 2] for rows in (old, new))
    stays, was_there = np.isin(old_keys, new_keys), np.isin(new_keys, old_keys)
    count = min(stays.sum(), was_there.sum())
    alike = np.argmax(np.append(old_keys[stays][:count] != new_keys[was_there][:count], True))
    return np.concatenate([old[~stays], new[~was_there], old[stays][alike:], new[was_there][alike:]])


def _split(values: np.ndarray, groups: np.ndarray) -> dict[int, np.ndarray]:
    order = np.argsort(groups, kind="stable")
    names, starts = np.unique(groups[order], return_index=True)
    return dict(zip(names.tolist(), np.split(values[order], starts)[1:], strict=True))


def answered_ids(folder: Path, answers: np.ndarray) -> np.ndarray:
    """The segment of each fragment of the project in `folder`."""
    forest = Forest(Graph.load(folder / GRAPH))
    forest.follow(answers)
    return forest.segments
