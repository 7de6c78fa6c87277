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
from volnet.proofreading.forest import FIRM, Forest, roots_of, sums_below
from volnet.proofreading.graph import best_of

_FIRST_BATCH = 256


class Candidates(NamedTuple):
    """Each is asked at the graph's row `contact`."""

    contact: np.ndarray
    stake: np.ndarray
    features: Features


class Table(NamedTuple):
    """With the segments on either side, and the gain in bits."""

    contact: np.ndarray
    first: np.ndarray
    second: np.ndarray
    probability: np.ndarray
    gain: np.ndarray

    def take(self, rows: np.ndarray | slice) -> "Table":
        return Table(*(column[rows] for column in self))


def _stake(n: np.ndarray, m: np.ndarray) -> np.ndarray:
    return n * np.log2(1 + m / n) + m * np.log2(1 + n / m)


class Ranking:
    """The early table has the questions at its start, and the late one those of segments changed since."""

    def __init__(self, forest: Forest) -> None:
        self.forest, self.graph = forest, forest.graph
        self.sizes, self._surface, self._total = np.zeros((3, forest.id_count))
        self._changed = np.zeros(forest.id_count, bool)
        self._early = self._table(np.flatnonzero(forest.segments))
        self._early = self._early.take(np.argsort(-self._early.gain))
        self._late = self._early.take(slice(0))

    def update(self, fragments: np.ndarray, before: np.ndarray) -> None:
        """For the `fragments` of whole segments, whose ids were `before`."""
        changed = self.forest.flags(np.concatenate([before, self.forest.segments[fragments]]))
        self._changed |= changed
        kept = self._late.take(~(changed[self._late.first] | changed[self._late.second]))
        new = self._table(fragments[self.forest.segments[fragments] != 0])
        self._late = Table(*map(np.concatenate, zip(kept, new, strict=True)))

    def total(self, checked: np.ndarray) -> float:
        """The gain of all questions but those about the `checked` segments."""
        done = self.forest.flags(checked)
        tables = (self._early, done | self._changed), (self._late, done)
        return sum(float(each.gain @ ~(gone[each.first] | gone[each.second])) for each, gone in tables)

    def best(self, count: int, skipped: np.ndarray, checked: np.ndarray) -> Table:
        """Without the `skipped` pairs of fragments, the `checked` segments, and segments that differ.

        Of equal gains, the lower contact goes first.
        """
        forest, contacts, done = self.forest, self.graph.contacts, self.forest.flags(checked)
        settled = forest.segments[np.concatenate([forest.answers[forest.answers[:, 2] == 0, :2], skipped])]
        settled = self._keys(*settled[settled[:, 0] != settled[:, 1]].T)

        def is_open(table: Table) -> np.ndarray:
            asked = self._keys(contacts.a[table.contact], contacts.b[table.contact])
            closed = np.isin(self._keys(table.first, table.second), settled)
            return ~(closed | np.isin(asked, self._keys(*skipped.T)) | done[table.first] | done[table.second])

        batch = max(_FIRST_BATCH, 2 * count)
        while True:
            early, late = self._early.take(slice(batch)), self._late
            least = early.gain[-1] if batch < len(self._early.gain) else -1  # all above this are at hand
            if batch < len(late.gain):
                least = max(least, np.partition(late.gain, -batch)[-batch])
            parts = early.take(self._is_current(early) & (early.gain > least)), late.take(late.gain > least)
            found = Table(*map(np.concatenate, zip(*parts, strict=True)))
            found = found.take(is_open(found))
            if len(found.gain) >= count or least < 0:
                return found.take(np.lexsort((found.contact, -found.gain))[:count])
            batch *= 4

    def _keys(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.minimum(a, b, dtype=np.int64) * self.forest.id_count + np.maximum(a, b)

    def _is_current(self, early: Table) -> np.ndarray:
        return ~(self._changed[early.first] | self._changed[early.second])

    def _table(self, fragments: np.ndarray) -> Table:
        contacts, segments = self.graph.contacts, self.forest.segments
        kinds = (self.splits(fragments), doubts.SPLIT), (self.mergers(fragments), doubts.MERGER)
        contact = np.concatenate([each.contact for each, _ in kinds])
        wrong = np.concatenate([doubts.probability(weights, each.features) for each, weights in kinds])
        gain = wrong * np.concatenate([each.stake for each, _ in kinds]) / self.graph.sizes.sum()
        return Table(contact, segments[contacts.a[contact]], segments[contacts.b[contact]], wrong, gain)

    def splits(self, fragments: np.ndarray) -> Candidates:
        """Those of the segments that consist of these fragments, whose sums are brought up to date."""
        graph, segments, count = self.graph, self.forest.segments, self.forest.id_count
        own = np.zeros(len(segments), bool)
        own[fragments] = True
        rows = np.flatnonzero(own[graph.contacts.a] | own[graph.contacts.b])
        a, b = segments[graph.contacts.a[rows]], segments[graph.contacts.b[rows]]
        apart = a != b
        rows, a, b = rows[apart], a[apart], b[apart]
        contacts = graph.contacts.take(rows)
        pairs, pair = np.unique(self._keys(a, b), return_inverse=True)
        edges, total = (np.bincount(pair, each) for each in (contacts.edges, contacts.edges * contacts.mean))
        contact = rows[best_of(pair, contacts.merit(graph.sizes), len(pairs))]
        a, b = np.divmod(pairs, count)

        ids = segments[fragments]
        self.sizes[ids] = np.bincount(ids, graph.sizes[fragments])[ids]
        for sums, each in ((self._surface, edges), (self._total, total)):
            sums[ids] = np.bincount(np.concatenate([a, b]), np.tile(each, 2), count)[ids]

        a, b, edges, total, contact = (each[a != 0] for each in (a, b, edges, total, contact))
        small, large = np.where(self.sizes[a] > self.sizes[b], (b, a), (a, b))
        features = {"mean": odds(total / edges), "edges": np.log(edges)}
        for side, ids in (("small", small), ("large", large)):
            features |= {
                f"{side}_size": np.log(self.sizes[ids]),
                f"{side}_surface": np.log(self._surface[ids]),
                f"{side}_rest": odds((self._total[ids] - total + 0.3) / (self._surface[ids] - edges + 1)),
            }
        return Candidates(contact, _stake(self.sizes[a], self.sizes[b]), features)

    def mergers(self, fragments: np.ndarray) -> Candidates:
        """The links in the trees of these fragments that no answer has made."""
        graph, tree, trees = self.graph, self.graph.tree, self.forest.trees(fragments)
        below = sums_below(trees.parent, graph.sizes[trees.fragments])
        nodes = np.flatnonzero((trees.parent != 0) & (trees.link != FIRM))
        below, beyond = below[nodes], below[roots_of(trees.parent)[nodes]] - below[nodes]
        link = trees.link[nodes]
        contacts = graph.contacts.take(tree.contact[link])
        features = {
            "mean": odds(tree.mean[link]),
            "edges": np.log(tree.edges[link]),
            "small_size": np.log(tree.small[link]),
            "large_size": np.log(tree.large[link]),
            "small_part": np.log(np.minimum(below, beyond)),
            "large_part": np.log(np.maximum(below, beyond)),
            "own_mean": odds(contacts.mean),
            "own_edges": np.log(contacts.edges),
            "own_size": np.log(np.minimum(graph.sizes[contacts.a], graph.sizes[contacts.b])),
        }
        return Candidates(tree.contact[link], _stake(below, beyond), features)
