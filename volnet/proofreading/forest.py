"""The segments after the answers: each answer adds a link to the trees, and may take one away.

    same        links its two fragments firmly. If they were in one tree, the weakest link between them goes.
    different   removes the weakest link between its fragments, now and whenever a later answer joins them.

Answers apply in order, so a later one never takes back a cut that it does not contradict. Trees have one path
between two fragments, so there is no other by which they could stay joined.
"""

import copy
import functools
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from scipy import sparse
from scipy.sparse import csgraph

from volnet.proofreading.folder import GRAPH
from volnet.proofreading.graph import Graph, best_of

FIRM = 0  # the link of an answer. Any other is named by the fragment that has it in the graph's tree


def roots_of(parent: np.ndarray) -> np.ndarray:
    """Of a forest in which a root's parent is 0, and 0 is no node."""
    root = np.where(parent == 0, np.arange(len(parent)), parent)
    while not np.array_equal(further := root[root], root):
        root = further
    return root


def sums_below(parent: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Over each node and all that hang below it. Each round reaches twice as deep."""
    sums, nodes, above = values.astype(float), np.flatnonzero(parent), parent.copy()
    while len(nodes):
        sums += np.bincount(above[nodes], sums[nodes], len(sums))
        above[nodes] = above[above[nodes]]
        nodes = nodes[above[nodes] != 0]
    return sums


class Trees:
    """Whole trees, with their `fragments` numbered from 1 in rising order."""

    def __init__(
        self, fragments: np.ndarray, parent: np.ndarray, link: np.ndarray, order: np.ndarray
    ) -> None:
        self.fragments = np.insert(fragments, 0, 0)
        self.parent, self.link = self.number(parent[self.fragments]), link[self.fragments]
        self._order = order

    def number(self, fragments: ArrayLike) -> np.ndarray:
        return np.searchsorted(self.fragments, fragments)

    def apply(self, answers: np.ndarray) -> None:
        """Rows of a, b and same, none of which contradicts the others."""
        tree, apart = roots_of(self.parent), np.zeros((0, 2), np.int64)
        for (a, b), same in zip(self.number(answers[:, :2]).tolist(), answers[:, 2].tolist(), strict=True):
            if not same:
                apart = np.append(apart, [[a, b]], axis=0)
            elif tree[a] != tree[b]:
                self._link(a, b)
                tree[tree == tree[a]] = tree[b]
            elif self._cut_between(a, b):
                self._link(a, b)
            while len(joined := apart[tree[apart[:, 0]] == tree[apart[:, 1]]]):
                self._cut_between(*joined[0].tolist())
                tree = roots_of(self.parent)

    def _path(self, node: int) -> list[int]:
        path, parent = [], self.parent.data
        while node:
            path.append(node)
            node = parent[node]
        return path

    def weakest(self, a: int, b: int) -> int:
        """The node below the weakest link between two nodes of one tree, or 0 if all are firm."""
        nodes = np.array([0, *set(self._path(a)) ^ set(self._path(b))])
        return int(nodes[np.argmax(self._order[self.link[nodes]])])

    def merged_by(self, node: int) -> tuple[np.ndarray, np.ndarray]:
        """The fragments that stronger links hold to `node`, and to its parent."""
        order = self._order[self.link]
        group = roots_of(self.parent * (order < order[node]))
        return self.fragments[group == node], self.fragments[group == group[self.parent[node]]]

    def _cut_between(self, a: int, b: int) -> bool:
        self.parent[node := self.weakest(a, b)] = 0
        return bool(node)

    def _link(self, a: int, b: int) -> None:
        """Turn the links above `a` around, and hang it below `b`, which is in another tree."""
        path = np.array(self._path(a))
        self.parent[path[1:]], self.link[path[1:]] = path[:-1], self.link[path[:-1]]
        self.parent[a], self.link[a] = b, FIRM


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
        self._start = np.where(self.segments == 0, self.highest + self.link, self.segments)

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
                sides = trees(first).merged_by(int(trees(first).number(a if self.parent[a] == b else b)))
            found.append(sorted(int(side[np.argmax(self.graph.sizes[side])]) for side in sides))
        return found

    def contact_between(self, a: int, b: int) -> int | None:
        """The row of the best contact between their segments or, within one, of their weakest link."""
        contacts, segments = self.graph.contacts, self.segments
        if segments[a] == segments[b]:
            trees = self.trees(self.members(segments[[a]]))
            node = segments[a] and trees.weakest(*trees.number([a, b]).tolist())
            return int(self.graph.tree.contact[trees.link[node]]) if node else None
        side = (segments == segments[a]) + 2 * (segments == segments[b]).astype(np.uint8)
        rows = np.flatnonzero(side[contacts.a] + side[contacts.b] == 3)
        return int(rows[np.argmax(contacts.take(rows).merit(self.graph.sizes))]) if len(rows) else None

    def with_answers(self, answers: np.ndarray) -> np.ndarray:
        """The segments that other answers would give."""
        trial = copy.copy(self)
        trial.segments, trial.parent, trial.link = self.segments.copy(), self.parent.copy(), self.link.copy()
        trial.follow(answers)
        return trial.segments

    def follow(self, answers: np.ndarray) -> np.ndarray:
        """Make these the answers. Returns the fragments of the segments whose trees may have changed."""
        before, self.answers = self.answers, answers
        if not len(changes := _differences(before, answers)):
            return np.zeros(0, np.int64)
        both, shared = np.concatenate([answers, changes]), len(answers)

        # A group is the graph's segments that answers link. Those with new answers are worked out anew.
        named, ends = np.unique(self._start[both[:, :2]], return_inverse=True)
        same = both[:, 2] == 1
        links = sparse.coo_array((np.ones(same.sum()), tuple(ends[same].T)), (len(named),) * 2)
        group = csgraph.connected_components(links, directed=False)[1]
        within = group[ends[shared:]]
        stale = np.isin(group, within[within[:, 0] == within[:, 1]])
        group_of = np.full(self.id_count, -1, np.int32)
        group_of[named[stale]] = group[stale]
        fragments = np.flatnonzero(self.flags(named[stale])[self._start])
        groups, of_answers = group_of[self._start[fragments]], group_of[self._start[answers[:, :2]]]
        inside = (of_answers[:, 0] == of_answers[:, 1]) & (of_answers[:, 0] >= 0)
        by_group = _split(answers[inside], of_answers[inside, 0])
        for each, members in _split(fragments, groups).items():
            self._resolve(members, by_group.get(each, answers[:0]))
        return fragments

    def _resolve(self, fragments: np.ndarray, answers: np.ndarray) -> None:
        graph = self.graph
        self.link[fragments] = fragments
        trees = Trees(fragments, graph.tree.parent, self.link, graph.tree.order)
        trees.apply(answers)
        self.parent[fragments], self.link[fragments] = trees.fragments[trees.parent[1:]], trees.link[1:]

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
