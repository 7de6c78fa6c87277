"""A phase of learned merging in cells.

The features of a contact need its own sums, and then sums over all contacts of its two segments. So two
exchanges come before the merging.
"""

import functools
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from volnet.geometry import Triple
from volnet.kernels.graph.pairs import COUNT, MARK, TOTAL
from volnet.segmentation.learned.features import Segments, pooled_surfaces, surfaces_of, voxel_steps
from volnet.segmentation.methods.agglomerate import Agglomerate
from volnet.segmentation.regions import pooled_contacts
from volnet.segmentation.sharded import marks
from volnet.segmentation.sharded.contacts import WholeContacts
from volnet.segmentation.sharded.exchange import Exchange, Sent, scattered
from volnet.segmentation.sharded.merging import Linkage, Merging
from volnet.segmentation.sharded.nodes import HEIGHT, ID, SIZE, Grouping
from volnet.segmentation.sharded.steps import Steps, Table

_TITLE = "Scoring contacts"


def _plainly_marked(rows: np.ndarray) -> np.ndarray:
    rows = rows.copy()
    rows[:, MARK] = marks.plain(rows[:, MARK])
    return rows


def _table(segments: Grouping, places: np.ndarray, rows: np.ndarray, moments: np.ndarray) -> Table:
    """That of a phase. `places` are the segments of the nodes that the `rows` name."""
    rows = pooled_contacts(rows, places)
    return {"nodes": segments.nodes, "places": segments.places, "rows": rows, "moments": moments}


def first_segments(segments: Grouping, rows: np.ndarray, shape: Triple) -> Table:
    """What the first learned phase starts from, given the whole contacts of a cell's fragments."""
    sizes = np.zeros(len(segments.places))
    moments = Segments.of(segments.places, sizes, _plainly_marked(rows), shape, None).moments
    return _table(segments, segments.places, rows, moments.T)


def _totals(sent: Table, senders: np.ndarray) -> Table:
    ids, owners = np.unique(sent["ids"], return_inverse=True)
    moments = np.zeros((len(ids), sent["moments"].shape[1]), np.int64)
    np.add.at(moments, owners, sent["moments"])
    surfaces = pooled_surfaces(sent["surfaces"].T, owners, len(ids)).T
    return {"moments": moments[owners], "surfaces": surfaces[owners]}


class LearnedPhase:
    """`start` gives a cell's segments: the "places" of its fragments, and its share of their "moments"."""

    def __init__(
        self, steps: Steps, method: Agglomerate, start: Callable[[int], Table], highest: float, floor: float
    ) -> None:
        self.steps, self.method = steps, method
        self._contacts = WholeContacts(steps, _TITLE, start, 1)
        self._sums = Exchange(steps, _TITLE, self._shared_sums, _totals)
        linkage = Linkage(floor, level=functools.partial(np.minimum, highest))
        self.merging = Merging(steps, "Merging", self._scored, linkage, 1)

    def _shared_sums(self, cell: int) -> Sent:
        graph = self._contacts.graph(cell)
        nodes, surfaces = graph["nodes"], surfaces_of(graph["rows"], len(graph["nodes"])).T
        is_open, moments = nodes[:, HEIGHT] > 0, self._contacts.kept[cell]["moments"]
        sent = {"ids": nodes[is_open, ID], "surfaces": surfaces[is_open], "moments": moments[is_open]}
        return Sent(sent, scattered(sent["ids"], self.steps.tree.cells), {"surfaces": surfaces})

    def _scored(self, cell: int) -> Table:
        graph, totals = self._contacts.graph(cell), self._sums.answers(cell)
        nodes, rows = graph["nodes"], graph["rows"]
        surfaces, moments = self._sums.kept[cell]["surfaces"], self._contacts.kept[cell]["moments"]
        surfaces[nodes[:, HEIGHT] > 0], moments[nodes[:, HEIGHT] > 0] = totals["surfaces"], totals["moments"]
        shape, steps = self.steps.tree.tiling.box.shape, voxel_steps(self.method.voxel_size)
        segments = Segments(np.zeros(0), nodes[:, SIZE], rows, moments.T, shape, steps, surfaces.T)
        assert self.method.model
        rows[:, TOTAL] = (
            replace(segments, rows=_plainly_marked(rows)).levels(self.method.model) * rows[:, COUNT]
        )
        return graph

    def _merged(self, cell: int) -> Grouping:
        nodes = self._contacts.kept[cell]["nodes"]
        return self.merging.resolved(cell, Grouping(nodes, np.arange(len(nodes))))

    def segments(self, cell: int) -> Grouping:
        """The cell's fragments at the end of the phase."""
        nodes, places = self._merged(cell)
        return Grouping(nodes, places[self._contacts.kept[cell]["places"]])

    def next_segments(self, cell: int) -> Table:
        """What the next phase starts from."""
        (nodes, places), kept = self._merged(cell), self._contacts.kept[cell]
        moments = np.zeros((len(nodes), (before := kept["moments"]).shape[1]), np.int64)
        np.add.at(moments, places, before)
        segments = Grouping(nodes, places[kept["places"]])
        return _table(segments, places, self._contacts.graph(cell)["rows"], moments)
