"""`Agglomerate.merge` in cells: the size to favour, the plain phase, and any learned ones."""

import functools
from collections.abc import Callable

import numpy as np

from volnet.kernels.graph.pairs import MARK
from volnet.segmentation.learned.phases import PLAIN_FLOOR, SURE, learned_phases, plain_levels
from volnet.segmentation.methods.agglomerate import Agglomerate, favoured_size, likely_pairs
from volnet.segmentation.sharded import marks
from volnet.segmentation.sharded.contacts import WholeContacts
from volnet.segmentation.sharded.learned import LearnedPhase, first_segments
from volnet.segmentation.sharded.merging import Linkage, Merging
from volnet.segmentation.sharded.nodes import ID, SIZE, Grouping
from volnet.segmentation.sharded.steps import Steps, Table
from volnet.segmentation.sharded.sweeps import uniting


def _measured_favour(steps: Steps, contacts: WholeContacts) -> Callable[[], float]:
    title, tree = "Measuring objects", steps.tree

    def linked(cell: int) -> Table:
        graph = contacts.graph(cell)
        return graph | {"rows": likely_pairs(graph["rows"])}

    def counted(cell: int) -> Table:  # an object counts in the cell of its first voxel
        nodes, box = objects.resolved(cell, contacts.kept[cell]["nodes"]).nodes[1:], tree.box(cell)
        firsts = np.stack(np.unravel_index(nodes[:, ID], tree.tiling.box.shape), axis=1)
        own = ((firsts >= box.start) & (firsts < box.stop)).all(axis=1)
        return dict(zip(("sizes", "counts"), np.unique(nodes[own, SIZE], return_counts=True), strict=True))

    def chosen(_: int) -> Table:
        sizes, counts = np.zeros((2, 1), np.int64)
        for stored in map(histograms.__getitem__, range(tree.cells)):
            sizes, which = np.unique(np.concatenate([sizes, stored["sizes"]]), return_inverse=True)
            counts = np.bincount(which, np.concatenate([counts, stored["counts"]]))
        return {"favour": np.array([favoured_size(sizes, counts)])}

    objects = uniting(steps, title, linked, 2)
    histograms = steps.add(title, tree.cells, counted)
    favour = steps.add(title, 1, chosen)
    return lambda: float(favour[0]["favour"][0])


class Agglomeration:
    """The merges down to the lowest of the `thresholds`, or with `saved` all.

    Unless one threshold is all that is wanted, `merges` has for each cell the "places" among its contacts of
    those that merge, their "pairs" and their "levels".
    """

    def __init__(
        self, steps: Steps, method: Agglomerate, contacts: WholeContacts, thresholds: list[float], saved: bool
    ) -> None:
        self.contacts, self.floor = contacts, 0.0 if saved else min(thresholds)
        self._is_learned = bool(method.model)
        self._traced = saved or not all(map(self.ends_at, thresholds))
        if method.model or method.favour_small is not None:
            favour: Callable[[], float] = functools.partial(float, method.favour_small or 0)
        else:
            favour = _measured_favour(steps, contacts)
        linkage = Linkage(self.floor, method.quantile or 0.0, favour)
        if method.model:
            linkage = Linkage(PLAIN_FLOOR, favour=favour, level=plain_levels)
        plain = Merging(steps, "Merging", functools.partial(self._graph, bins=True), linkage, 12)
        self._phases, self.segments = [plain], functools.partial(self._after_plain, plain)
        start: Callable[[int], Table] = functools.partial(self._first_segments, plain)
        for highest, floor in learned_phases(self.floor) if method.model else ():
            phase = LearnedPhase(steps, method, start, highest, floor)
            self._phases.append(phase.merging)
            start, self.segments = phase.next_segments, functools.partial(phase.segments)
        if self._traced:
            self.merges = steps.add("Merging", steps.tree.cells, self._own_merges, 2)

    def ends_at(self, threshold: float) -> bool:
        """Whether the `segments` are those of this threshold. Learned merging goes on to `SURE`."""
        return threshold == self.floor and not (self._is_learned and threshold > SURE - 1e-9)

    def _graph(self, cell: int, *, bins: bool = False) -> Table:
        graph = self.contacts.graph(cell, bins=bins)
        if self._traced:
            graph["rows"][:, MARK] = marks.distinct(graph["rows"][:, MARK])
        return graph

    def _after_plain(self, plain: Merging, cell: int) -> Grouping:
        nodes = self.contacts.kept[cell]["nodes"]
        return plain.resolved(cell, Grouping(nodes, np.arange(len(nodes))))

    def _first_segments(self, plain: Merging, cell: int) -> Table:
        shape = plain.steps.tree.tiling.box.shape
        return first_segments(self._after_plain(plain, cell), self._graph(cell)["rows"], shape)

    def _own_merges(self, cell: int) -> Table:
        rows = self._graph(cell)["rows"]
        order, levels = np.argsort(rows[:, MARK]), np.full(len(rows), np.nan)
        rising = np.append(rows[order, MARK], -1)  # where a mark beyond the last is looked for
        for theirs, found in (each for phase in self._phases for each in phase.merges(cell)):
            places = np.searchsorted(rising[:-1], theirs)
            own = rising[places] == theirs
            levels[order[places[own]]] = found[own]
        places = np.flatnonzero(~np.isnan(levels))
        return {"places": places, "pairs": rows[places, :2], "levels": levels[places]}
