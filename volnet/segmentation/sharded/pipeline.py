"""The steps from the blocks' records to the ids of their pieces in each output: `cuts.cut`, in cells."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from volnet.files.recipe import fingerprint
from volnet.geometry import triple
from volnet.jobs.folder_output import FolderOutput
from volnet.kernels.graph.pairs import MARK
from volnet.segmentation.budget import spare
from volnet.segmentation.graph_folder import SavedGraph
from volnet.segmentation.joining import Records
from volnet.segmentation.methods.agglomerate import Agglomerate
from volnet.segmentation.regions import pooled_contacts
from volnet.segmentation.sharded import marks
from volnet.segmentation.sharded.agglomeration import Agglomeration
from volnet.segmentation.sharded.contacts import WholeContacts
from volnet.segmentation.sharded.dropping import Dropping
from volnet.segmentation.sharded.fragments import CellFragments, JoinedByFaces, JoinedByNames
from volnet.segmentation.sharded.merging import Linkage, Merging
from volnet.segmentation.sharded.nodes import Grouping
from volnet.segmentation.sharded.numbering import Numbering
from volnet.segmentation.sharded.saved import SavedContacts, add_saving
from volnet.segmentation.sharded.steps import Files, Steps, Table
from volnet.segmentation.sharded.sweeps import uniting
from volnet.segmentation.sharded.tree import Tree

if TYPE_CHECKING:
    from volnet.segmentation.stages import Key, Segmentation

Segmented = Callable[[int], Grouping]
"""The fragments of each cell, as segments."""


class _Level:
    """The steps for the blocks that were labelled at one level."""

    fragments: CellFragments
    contacts: WholeContacts | SavedContacts | None = None

    def __init__(self, steps: Steps, planned: "Segmentation", level: float) -> None:
        self.steps, source, self.method = steps, planned.source, planned.source.method
        records = Records(steps.job, planned.tiling, level)
        if planned.saved:
            self.contacts = SavedContacts(
                steps, source, records, SavedGraph(planned.saved), planned.abandoning
            )
            self.fragments = self.contacts.fragments
            return
        self.fragments = (JoinedByNames if source.fragments else JoinedByFaces)(steps, source, records)
        if self.method.merges or self.method.absorbs:
            self.contacts = WholeContacts(steps, "Gathering contacts", self._gathered, 5)

    def _gathered(self, cell: int) -> Table:
        fragments = self.fragments.grouping(cell)
        gathered = self.fragments.gathered(cell, fragments)
        table = {"nodes": fragments.nodes, "pieces": fragments.places, "rows": gathered.contacts(wide=True)}
        table["rows"][:, MARK] = marks.widened(table["rows"][:, MARK])
        return table | (
            {"bins": gathered.histograms(table["rows"])} if self.method.scoring.histograms else {}
        )

    def pieces(self, cell: int) -> Grouping:
        if self.contacts is None:
            return self.fragments.grouping(cell)
        return Grouping(self.contacts.kept[cell]["nodes"], self.contacts.kept[cell]["pieces"])

    def unmerged(self, cell: int) -> Grouping:
        nodes = self.pieces(cell).nodes
        return Grouping(nodes, np.arange(len(nodes)))

    def given_names(self, cell: int) -> np.ndarray:
        assert isinstance(self.fragments, JoinedByNames)
        names, (nodes, places) = self.fragments.by_name(cell)
        found = np.zeros(len(nodes), np.uint64)
        found[places] = names * (places > 0)
        return found

    def cut(self, merges: Files, threshold: float) -> Segmented:
        def linked(cell: int) -> Table:
            stored = merges[cell]
            return {"nodes": self.pieces(cell).nodes, "rows": stored["pairs"][stored["levels"] > threshold]}

        sweep = uniting(self.steps, "Cutting the graph", linked, 1)
        return lambda cell: sweep.resolved(cell, self.pieces(cell).nodes)

    def tidied(self, segments: Segmented) -> Segmented:
        """After the rules for segments of one voxel, and then for small ones."""
        method = self.method

        def counted(cell: int) -> Grouping:
            return segments(cell).without_small(2) if method.singletons == "background" else segments(cell)

        def touching(cell: int) -> Table:
            assert self.contacts
            (nodes, places), rows = counted(cell), self.contacts.graph(cell)["rows"]
            return {"nodes": nodes, "rows": pooled_contacts(rows, places, touching=True)}

        if not method.absorbs:
            return counted
        linkage = Linkage(-1.0, small=method.absorbed_size)
        merging = Merging(self.steps, "Merging small segments", touching, linkage, 2)
        return lambda cell: merging.resolved(cell, counted(cell)).without_small(method.least_size)


class InCells:
    """As `whole_graph.InOneTask`."""

    def __init__(self, planned: "Segmentation", plan: Mapping[str, Any]) -> None:
        tree = Tree(planned.tiling, [triple(parts) for parts in plan["levels"]])
        memory = spare(planned.memory) if planned.memory else plan["memory"]
        tag = fingerprint(list(planned.outputs), bool(planned.graph))[:4]
        steps = Steps(planned.job, tree, memory, planned.limit, plan["sweeps"], tag)
        self.planned, self.steps, self.stages = planned, steps, steps.stages
        self._ids: dict[Key, tuple[Numbering, Files]] = {}
        self._dropping: dict[Key, Dropping] = {}
        for level, served in planned.levels.items():
            self._add_level(_Level(steps, planned, level), served)

    def _add_level(self, level: _Level, thresholds: list[float]) -> None:
        planned, steps, method = self.planned, self.steps, self.planned.source.method
        if "fragments" in planned.outputs:
            self._add_output("fragments", level, level.unmerged)
        merged = None
        if isinstance(method, Agglomerate) and not planned.saved and (thresholds or planned.graph):
            assert isinstance(level.contacts, WholeContacts)
            merged = Agglomeration(steps, method, level.contacts, thresholds, bool(planned.graph))
        if merged and isinstance(planned.graph, FolderOutput):
            add_saving(steps, planned.graph, merged, self._names(level))
        for threshold in thresholds:
            segments: Segmented = level.unmerged
            if isinstance(level.contacts, SavedContacts):
                segments = level.cut(level.contacts.merges, threshold)
            elif merged:
                segments = (
                    merged.segments if merged.ends_at(threshold) else level.cut(merged.merges, threshold)
                )
            self._add_output(threshold, level, level.tidied(segments))

    def _names(self, level: _Level) -> Callable[[int], np.ndarray]:
        if self.planned.source.fragments:
            return level.given_names
        if "fragments" in self._ids:
            return self._ids["fragments"][0].numbers
        return Numbering(self.steps, level.unmerged, lambda count: None).numbers

    def _add_output(self, key: "Key", level: _Level, segments: Segmented) -> None:
        planned, steps = self.planned, self.steps
        numbering = Numbering(steps, segments, functools.partial(planned.require_numbers, key))

        def of_pieces(cell: int) -> Table:
            starts = level.fragments.files[cell]["block starts"]
            return {"ids": numbering.numbers(cell)[level.pieces(cell).places], "starts": starts}

        self._ids[key] = numbering, steps.add("Numbering", steps.tree.cells, of_pieces)
        if planned.drops(key):
            labels = functools.partial(planned.labels, key)
            self._dropping[key] = Dropping(steps, planned.dropping, labels, planned.written)

    def ids(self, key: "Key", block: int) -> np.ndarray:
        cell = self.steps.tree.cell_of(block)
        stored, place = self._ids[key][1][cell], self.steps.tree.blocks(cell).index(block)
        return stored.rows("ids", *stored.rows("starts", place, place + 2))

    def kept(self, key: "Key", written: int) -> np.ndarray:
        return self._dropping[key].kept(written)

    def count(self, key: "Key") -> int:
        return self._dropping[key].count if key in self._dropping else self._ids[key][0].count
