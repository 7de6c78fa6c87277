"""A phase of agglomeration, as sweeps up the tree.

In each part the open regions are frozen, and so is whatever would merge with a frozen one. The contacts
between frozen regions go up. The rest are merged, or can never merge again. A node that goes up has a fourth
column: twice the height of the open region that it waits for. Below that height it only passes through.

A long neurite stays open up to the top, and so do the slivers that wait to join it, so what goes up grows
with the volume and not only with the faces. A part that cannot hold it all takes the regions with the best
scores, and merges only down to the best that it left out. The next sweep starts from what is left.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from volnet.kernels.graph.merging import ANY_SIZE, NO_HISTOGRAMS, Rule, merge_contacts, score_contacts
from volnet.kernels.graph.pairs import COUNT, MARK, A, B
from volnet.segmentation.budget import swept_bytes
from volnet.segmentation.regions import renamed
from volnet.segmentation.sharded.nodes import HEIGHT, ID, SIZE, Grouping
from volnet.segmentation.sharded.steps import Steps, Stored, Table
from volnet.segmentation.sharded.sweeps import Children, Sweep, changes, handed_up, pooled

# Those at which a part may stop. Most scores lie close to 1.
FLOORS = 1 - np.geomspace(1, 1e-9, 4096)
_OF_ROWS = "rows", "keys", "bins"


@dataclass(frozen=True)
class Linkage:
    """The arguments of `merge_regions`. `level` turns the score of a merge into its level."""

    floor: float
    quantile: float = 0.0
    favour: Callable[[], float] = float
    small: int = ANY_SIZE
    level: Callable[[np.ndarray], np.ndarray] = np.asarray


class Merging:
    """`start` gives a cell's "nodes", its "rows" in the order of their pairs, and perhaps their "bins".

    Ties go by the ids of the pair that a contact had at the start, which it carries as its "keys".
    """

    def __init__(
        self, steps: Steps, title: str, start: Callable[[int], Table], linkage: Linkage, weight: float
    ) -> None:
        self.steps, self.start, self.linkage = steps, start, linkage
        self.sweeps = [
            Sweep(steps, title, functools.partial(self._settle, turn), weight / 8**turn)
            for turn in range(steps.sweeps)
        ]

    def _needed(self, before: int | None = None) -> Iterator[Sweep]:
        """The sweeps up to the first that reached the floor."""
        for sweep in self.sweeps[:before]:
            yield sweep
            if self._is_last(sweep):
                return

    def _is_last(self, sweep: Sweep) -> bool:
        return bool(sweep.files[-1][0]["floor"][0] == self.linkage.floor)

    def resolved(self, cell: int, start: Grouping) -> Grouping:
        """The segments that a cell's nodes at the `start` have become."""
        for sweep in self._needed():
            start = start.then(sweep.resolved(cell, start.nodes))
        return start

    def merges(self, cell: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The MARKs and the levels of merges, among which are all whose strongest edge is in the cell."""
        for sweep in self._needed():
            for stored in sweep.ancestors(cell):
                yield stored["marks"], self.linkage.level(stored["scores"])

    def _settle(self, turn: int, level: int, part: int, children: Children) -> Table | None:
        if any(map(self._is_last, self._needed(turn))):
            return None
        floor = self.linkage.floor
        if level:
            floor = self._floor(children, is_last=turn == len(self.sweeps) - 1)
            graph = pooled([self._taken(child, floor) for child in children()])
            order = np.argsort(graph["keys"].view(complex).ravel(), kind="stable")  # by both columns
            for name in graph.keys() & _OF_ROWS:
                graph[name] = graph[name][order]
            del order
        elif turn:
            graph = self._left(self.sweeps[turn - 1], part)
        else:
            graph = self.start(part)
            self._require(len(graph["rows"]), "bins" in graph)
        return self._merged(graph, level, floor)

    def _require(self, contacts: int, has_bins: bool) -> None:
        self.steps.limit.require(contacts * swept_bytes(has_bins), f"merging of {contacts} contacts at once")

    def _floor(self, children: Children, *, is_last: bool) -> float:
        """The lowest at which the contacts that matter fit into the memory."""
        floor, counts, has_bins = self.linkage.floor, np.zeros(len(FLOORS) + 1, np.int64), False
        for child in children():
            counts += np.bincount(child["ranks"], minlength=len(counts))
            floor, has_bins = max(floor, child["floor"][0]), "bins" in child
        # `above[i]` contacts matter above `FLOORS[i - 1]`.
        above, lowest = np.cumsum(counts[::-1])[::-1], _rank(floor)
        fitting = np.searchsorted(-above, -(self.steps.memory // swept_bytes(has_bins)))
        if not is_last and lowest < fitting < len(above):
            return float(FLOORS[fitting - 1])
        if not is_last and fitting == len(above):
            floor = max(floor, float(FLOORS[-1]))
        self._require(int(above[_rank(floor)]), has_bins)
        return float(floor)

    def _taken(self, child: Stored, floor: float) -> Table:
        matter = child["ranks"] >= _rank(floor)
        graph = {name: child[name].compress(matter, axis=0) for name in _OF_ROWS if name in child}
        return graph | {"nodes": handed_up(child["nodes"], graph["rows"][:, :2])}

    def _left(self, before: Sweep, cell: int) -> Table:
        """What a cell handed up in the sweep `before`, with the merges that were made above it."""
        stored = before.files[0][cell]
        nodes, places = before.resolved(cell, stored["nodes"][:, :3], above=True)
        rows, remain = renamed(stored["rows"], places)
        graph = {name: stored[name].compress(remain, axis=0) for name in _OF_ROWS[1:] if name in stored}
        return graph | {"nodes": nodes, "rows": rows}

    def _merged(self, graph: Table, level: int, floor: float) -> Table:
        linkage, (nodes, causes) = self.linkage, np.hsplit(graph.pop("nodes"), [3])
        if "keys" not in graph:  # made only for the rows that go up
            graph["keys"] = graph["rows"][:, :2].astype(np.uint32)
        rule = Rule(graph.get("bins", NO_HISTOGRAMS), linkage.quantile, linkage.favour())
        rows, frozen = graph["rows"], (causes[:, 0] if level else 2 * nodes[:, HEIGHT]).astype(np.uint8)
        frozen *= frozen // 2 > level
        merged, scores = merge_contacts(rows, nodes[:, SIZE].copy(), rule, floor, linkage.small, frozen)
        joined = Grouping.joining(nodes, rows[merged, :2])
        # Long-range edges can lift a score above an earlier one, which it still has to wait for.
        table = {"marks": rows[merged, MARK], "scores": np.minimum.accumulate(scores)}
        table |= changes(nodes, joined) | {"floor": np.array([floor])}

        sizes, causes = joined.nodes[:, SIZE].copy(), np.bincount(joined.places, frozen).astype(np.int64)
        waiting = joined.places * (causes > 0)[joined.places]
        a, b = waiting[rows[:, A]], waiting[rows[:, B]]
        up = (a != b) & (a != 0) & (b != 0) & (rows[:, COUNT] != 0)
        if linkage.small < ANY_SIZE:
            up &= (sizes < linkage.small)[a] | (sizes < linkage.small)[b]
        rows[:, A], rows[:, B] = a, b
        del rows, rule, a, b
        for name in graph:
            graph[name] = graph[name].compress(up, axis=0)
        if graph["keys"].dtype == np.uint32:
            graph["keys"] = nodes[:, ID].astype(float)[graph["keys"]]
        graph["ranks"] = self._ranks(graph, joined.nodes, level)
        return (
            table
            | graph
            | {"nodes": handed_up(np.column_stack([joined.nodes, causes]), graph["rows"][:, :2])}
        )

    def _ranks(self, graph: Table, nodes: np.ndarray, level: int) -> np.ndarray:
        """For each contact, the number of `FLOORS` above which both its regions may still merge."""
        rule = Rule(graph.get("bins", NO_HISTOGRAMS), self.linkage.quantile, self.linkage.favour())
        rows, best = graph["rows"], np.where(nodes[:, HEIGHT] > level, 1.0, -1.0)
        scores = score_contacts(rows, nodes[:, SIZE].copy(), rule)
        for side in (A, B):
            np.maximum.at(best, rows[:, side], scores)
        ranks = np.searchsorted(FLOORS, best + 1e-12).astype(np.uint16)  # more than a score's rounding
        return np.minimum(ranks[rows[:, A]], ranks[rows[:, B]])


def _rank(floor: float) -> int:
    """The least rank of a contact that can matter above this floor."""
    return int(np.searchsorted(FLOORS, floor, "right"))
