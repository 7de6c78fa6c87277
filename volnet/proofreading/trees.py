"""Trees of fragments under answers, each of which adds a link or takes one away.

    same        links its two fragments firmly. If they were in one tree, the weakest link between them goes.
    different   removes the weakest link between its fragments, now and whenever a later answer joins them.

Answers apply in order, so a later one never takes back a cut that it does not contradict. Trees have one path
between two fragments, so there is no other by which they could stay joined.
"""

import numpy as np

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


def paths_up(parent: np.ndarray, nodes: list[int]) -> list[int]:
    """The nodes, and all that they hang below."""
    found, above = {0}, parent.data
    for node in nodes:
        while node not in found:
            found.add(node)
            node = above[node]
    return sorted(found)[1:]


class Trees:
    """A copy of some `fragments` of a forest, with all that they hang below. `number` gives each one's node.

    A link is the weaker, the higher its `order`.
    """

    def __init__(
        self, fragments: np.ndarray, parent: np.ndarray, link: np.ndarray, order: np.ndarray
    ) -> None:
        self.fragments, self.number = np.append(0, fragments), np.zeros(len(parent), np.int64)
        self.number[fragments] = np.arange(1, len(self.fragments))
        self.parent, self.link = self.number[parent[self.fragments]], link[self.fragments]
        self._order = order

    def apply(self, answers: np.ndarray) -> None:
        """Rows of a, b and same, none of which contradicts the others."""
        tree, apart = roots_of(self.parent), np.zeros((0, 2), np.int64)
        for (a, b), same in zip(self.number[answers[:, :2]].tolist(), answers[:, 2].tolist(), strict=True):
            if not same:
                apart = np.append(apart, [[a, b]], axis=0)
            elif tree[a] != tree[b]:
                self._link(a, b)
                tree[tree == tree[a]] = tree[b]
            elif self.cut_between(a, b):
                self._link(a, b)
            while len(joined := apart[tree[apart[:, 0]] == tree[apart[:, 1]]]):
                self.cut_between(*joined[0].tolist())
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

    def cut_between(self, a: int, b: int) -> bool:
        self.parent[node := self.weakest(a, b)] = 0
        return bool(node)

    def _link(self, a: int, b: int) -> None:
        """Turn the links above `a` around, and hang it below `b`, which is in another tree."""
        path = np.array(self._path(a))
        self.parent[path[1:]], self.link[path[1:]] = path[:-1], self.link[path[:-1]]
        self.parent[a], self.link[a] = b, FIRM
