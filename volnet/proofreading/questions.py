"""The open questions, ranked by the VOI that each is expected to remove.

Joining two parts of one object, or parting two objects, of n and m voxels takes (n + m) H(n / (n + m)) bits
off VOI's sum over all voxels. That is a question's stake, and its gain is the stake times the probability
that the present state is wrong. There is a question for each two segments that touch, and for each link of
each tree.
"""

from typing import NamedTuple

import numpy as np

from volnet.proofreading import doubts
from volnet.proofreading.doubts import Features, odds
from volnet.proofreading.forest import Forest
from volnet.proofreading.trees import FIRM, roots_of, sums_below

_FIRST_BATCH = 256


class Candidates(NamedTuple):
    features: Features
    stake: np.ndarray


class Table(NamedTuple):
    """Questions about the segments `first` and `second`, at the graph's row `contact`."""

    first: np.ndarray
    second: np.ndarray
    contact: np.ndarray
    probability: np.ndarray
    gain: np.ndarray


def _stake(n: np.ndarray, m: np.ndarray) -> np.ndarray:
    return n * np.log2(1 + m / n) + m * np.log2(1 + n / m)


class Ranking:
    """The rows of `borders` are: two segments that touch, their edges, and the total of those in 255ths.

    They hold whole numbers, so that moving fragments in and out of a segment leaves no rounding behind.
    `_splits` has the probability and the gain of each border, and `_mergers` those of each fragment's link.
    """

    def __init__(self, forest: Forest) -> None:
        self.forest, self.graph, self._voxels = forest, forest.graph, max(forest.graph.sizes.sum(), 1)
        self._sizes, self._surface, self._total = np.zeros((3, forest.id_count))
        self._mergers = np.zeros((2, len(forest.segments)))
        fragments, segments = np.arange(1, len(forest.segments)), forest.segments.astype(np.uint32)
        self._score_links(fragments)
        apart = np.flatnonzero(segments[self.graph.contacts.a] != segments[self.graph.contacts.b])
        self.borders = self._pooled(self._contacts(apart, forest.segments))
        self._splits = self._score_borders(self.borders, fragments)

    def update(self, fragments: np.ndarray, before: np.ndarray) -> None:
        """For the `fragments` of whole segments. `before` has the segment that every fragment had."""
        segments = self.forest.segments
        self._score_links(fragments)
        if not len(moved := fragments[segments[fragments] != before[fragments]]):
            return
        rows, changed = (
            self.graph.contacts_of(moved),
            self.forest.flags(np.append(segments[moved], before[moved])),
        )
        changed[0] = False
        gone = self._contacts(rows, before) * [[1], [1], [-1], [-1]]
        stale = changed[self.borders[0]] | changed[self.borders[1]] | (self.borders[0] == 0)
        new = self._pooled(np.hstack([self.borders[:, stale], gone, self._contacts(rows, segments)]))
        scores = self._score_borders(new, fragments[changed[segments[fragments]]])
        self.borders = np.hstack([self.borders.compress(~stale, axis=1), new])
        self._splits = np.hstack([self._splits.compress(~stale, axis=1), scores])

    def best(self, count: int, skipped: np.ndarray, checked: np.ndarray) -> Table:
        """Without the `skipped` contacts, the `checked` segments, and segments that differ."""
        forest, contacts, done = self.forest, self.graph.contacts, self.forest.flags(checked)
        of_skipped = forest.segments[skipped]
        skipped_splits = forest.keys(*of_skipped[of_skipped[:, 0] != of_skipped[:, 1]].T)
        gains, batch = np.append(self._splits[1], self._mergers[1]), max(_FIRST_BATCH, 2 * count)
        while True:
            sample = np.sort(gains[:: batch // 16])  # whose sixteenth best has about `batch` above it
            least = sample[-16] if len(sample) > 16 else 0
            found = self._above(least)
            closed = done[found.first] | done[found.second] | forest.are_apart(found.first, found.second)
            closed |= np.isin(forest.keys(found.first, found.second), skipped_splits)
            links = np.flatnonzero(found.contact >= 0)
            ends = contacts.a[found.contact[links]], contacts.b[found.contact[links]]
            closed[links] |= np.isin(forest.keys(*ends), forest.keys(*skipped.T))
            if np.count_nonzero(~closed) >= count or least == 0:
                break
            batch *= 4
        order = np.lexsort((found.contact, found.second, found.first, -found.gain))
        found = Table(*(column[order[~closed[order]][:count]] for column in found))
        if (splits := found.contact < 0).any():
            found.contact[splits] = forest.best_contacts(np.column_stack(found[:2])[splits])
        return found

    def _above(self, least: float) -> Table:
        """The questions with more gain. A split has no contact yet, and -1 for it."""
        splits, nodes = (np.flatnonzero(gain > least) for _, gain in (self._splits, self._mergers))
        segments = np.hstack([self.borders[:2, splits], np.tile(self.forest.segments[nodes], (2, 1))])
        contact = np.append(np.full(len(splits), -1), self.graph.tree.contact[self.forest.link[nodes]])
        probability, gain = np.hstack([self._splits[:, splits], self._mergers[:, nodes]])
        return Table(segments[0], segments[1], contact, probability, gain)

    def _contacts(self, rows: np.ndarray, segments: np.ndarray) -> np.ndarray:
        """Those of the graph's `rows` that lie between segments, in the form of `borders`."""
        contacts = self.graph.contacts
        a, b = segments[contacts.a[rows]], segments[contacts.b[rows]]
        a, b, rows = a[apart := a != b], b[apart], rows[apart]
        edges = contacts.edges[rows].astype(np.int64)
        return np.stack([a, b, edges, np.rint(255 * edges * contacts.mean[rows]).astype(np.int64)])

    def _pooled(self, borders: np.ndarray) -> np.ndarray:
        pairs, pair = np.unique(self.forest.keys(borders[0], borders[1]), return_inverse=True)
        sums = (np.bincount(pair, each).astype(np.int64) for each in borders[2:])
        pooled = np.stack([*np.divmod(pairs, self.forest.id_count), *sums])
        return pooled.compress(pooled[2] > 0, axis=1)

    def _score_borders(self, borders: np.ndarray, fragments: np.ndarray) -> np.ndarray:
        """They include all borders of the segments that consist of these fragments."""
        ids = self.forest.segments[fragments]
        self._sizes[ids] = np.bincount(ids, self.graph.sizes[fragments])[ids]
        for sums, each in ((self._surface, borders[2]), (self._total, borders[3])):
            sums[ids] = np.bincount(borders[:2].ravel(), np.tile(each, 2), len(sums))[ids]
        scores, real = np.zeros((2, borders.shape[1])), borders[0] != 0
        scores[:, real] = self._scores(doubts.SPLIT, self.splits(borders[:, real]))
        return scores

    def _score_links(self, fragments: np.ndarray) -> None:
        linked, candidates = self.mergers(fragments)
        self._mergers[:, fragments] = 0
        self._mergers[:, linked] = self._scores(doubts.MERGER, candidates)

    def _scores(self, weights: dict[str, float], candidates: Candidates) -> tuple[np.ndarray, np.ndarray]:
        wrong = doubts.probability(weights, candidates.features)
        return wrong, wrong * candidates.stake / self._voxels

    def splits(self, borders: np.ndarray) -> Candidates:
        a, b, edges, total = borders
        small, large = np.where(self._sizes[a] > self._sizes[b], (b, a), (a, b))
        features = {"mean": odds(total / 255 / edges), "edges": np.log(edges)}
        for side, ids in (("small", small), ("large", large)):
            rest = ((self._total[ids] - total) / 255 + 0.3) / (self._surface[ids] - edges + 1)
            features |= {
                f"{side}_size": np.log(self._sizes[ids]),
                f"{side}_surface": np.log(self._surface[ids]),
                f"{side}_rest": odds(rest),
            }
        return Candidates(features, _stake(self._sizes[a], self._sizes[b]))

    def mergers(self, fragments: np.ndarray) -> tuple[np.ndarray, Candidates]:
        """For the trees of these fragments: those whose link no answer has made, and that link."""
        graph, tree, trees = self.graph, self.graph.tree, self.forest.trees(fragments)
        below = sums_below(trees.parent, graph.sizes[trees.fragments])
        nodes = np.flatnonzero((trees.parent != 0) & (trees.link != FIRM))
        below, beyond = below[nodes], below[roots_of(trees.parent)[nodes]] - below[nodes]
        link, linked = trees.link[nodes], trees.fragments[nodes]
        contact, parents = tree.contact[link], self.forest.parent[linked]
        features = {
            "mean": odds(tree.mean[link]),
            "edges": np.log(tree.edges[link]),
            "small_size": np.log(tree.small[link]),
            "large_size": np.log(tree.large[link]),
            "small_part": np.log(np.minimum(below, beyond)),
            "large_part": np.log(np.maximum(below, beyond)),
            "own_mean": odds(graph.contacts.mean[contact]),
            "own_edges": np.log(graph.contacts.edges[contact]),
            "own_size": np.log(np.minimum(graph.sizes[linked], graph.sizes[parents])),
        }
        return linked, Candidates(features, _stake(below, beyond))
