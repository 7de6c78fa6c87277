"""Write each cell's shard of a saved graph, or read a cell's contacts from the shards of one."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
from safetensors.numpy import save

from volnet.errors import InputError
from volnet.geometry import format_position
from volnet.jobs.folder_output import FolderOutput
from volnet.kernels.graph.pairs import COUNT, MARK, TOTAL, A, B, marked_position
from volnet.segmentation.budget import swept_bytes
from volnet.segmentation.graph_folder import COLUMNS, INDEX, SavedGraph, Shard, index_of, shard_name
from volnet.segmentation.joining import Records
from volnet.segmentation.pieces import narrowed
from volnet.segmentation.sharded import marks
from volnet.segmentation.sharded.agglomeration import Agglomeration
from volnet.segmentation.sharded.fragments import JoinedByNames
from volnet.segmentation.sharded.nodes import HEIGHT, SIZE
from volnet.segmentation.sharded.steps import Steps, Table
from volnet.segmentation.source import Source


def add_saving(
    steps: Steps, output: FolderOutput, merged: Agglomeration, names_of: Callable[[int], np.ndarray]
) -> None:
    """`names_of` gives the id by which the user knows each of a cell's fragments."""
    tree, title, shape = steps.tree, "Saving the graph", steps.tree.tiling.box.shape

    def write_shard(cell: int) -> Table:
        graph, names, merges = merged.contacts.graph(cell), names_of(cell), merged.merges[cell]
        nodes, rows, levels = graph.pop("nodes"), graph.pop("rows"), merges["levels"]
        scores = np.full(len(rows), np.nan)
        scores[merges["places"]] = levels
        touching = rows[:, MARK] > 0
        rows, order = rows.compress(touching, axis=0), np.argsort(names[1:]) + 1
        voxels = np.unravel_index(marked_position(marks.plain(rows[:, MARK])), shape)
        columns = names[rows[:, A]], names[rows[:, B]], *voxels, rows[:, COUNT], rows[:, TOTAL]
        table = dict(zip(COLUMNS, columns, strict=False))
        table |= {"fragments": names[order], "sizes": nodes[order, SIZE]}
        table["shared"] = names[order][nodes[order, HEIGHT] > 0]
        table = {name: narrowed(column) for name, column in table.items()} | {"merge_score": scores[touching]}
        del rows, voxels, columns
        output.write([(shard_name(cell), save(table))])
        return {"range": names[order[[0, -1]]] if len(order) else np.zeros(2, np.uint64)}

    def write_index(_: int) -> None:
        shards = [Shard(tree.box(cell), *ranges[cell]["range"].tolist()) for cell in range(tree.cells)]
        output.write([(INDEX, index_of(shape, shards, output.partial.stamp.fingerprint))])

    ranges = steps.add(title, tree.cells, write_shard, 3)
    steps.add(title, 1, write_index)


class SavedContacts:
    """What `WholeContacts` and `Agglomeration.merges` would hold, from a graph that was saved."""

    def __init__(
        self,
        steps: Steps,
        source: Source,
        records: Records,
        saved: SavedGraph,
        refusing: Callable[[], AbstractContextManager[None]],
    ) -> None:
        self.steps, self.saved, self._refusing, title = steps, saved, refusing, "Reading the graph"
        self._rows = steps.add(title, steps.tree.cells, self._read, 2)
        self.fragments = JoinedByNames(steps, source, records, lambda cell: self._rows[cell]["names"].ravel())
        self.kept = self.merges = steps.add(title, steps.tree.cells, self._renamed, 8)

    def _read(self, cell: int) -> Table:
        parts, count, each = [], 0, swept_bytes(False)
        for part in self.saved.parts(self.steps.tree.box(cell)):
            if self.steps.limit.holds(each * (count := count + len(part["a"]))):  # or else only count on
                merges = ~np.isnan(part["merge_score"])
                found = {"names": "ab", "sums": ("edges", "total"), "voxels": "zyx"}
                table = {key: np.stack([part[name] for name in names], 1) for key, names in found.items()}
                table["voxels"], table["levels"] = table["voxels"][merges], part["merge_score"][merges]
                parts.append(table | {"merges": merges})
        self.steps.limit.require(each * count, f"{count} contacts of a part of {self.saved.path}")
        return {name: np.concatenate([part.pop(name) for part in parts]) for name in list(parts[0])}

    def _renamed(self, cell: int) -> Table:
        read, (names, named) = self._rows[cell], self.fragments.by_name(cell)
        fragments, merges, voxels = self.fragments.grouping(cell), read["merges"], read["voxels"]
        rows = np.ones((len(merges), 5), np.int64)
        rows[:, :2] = np.sort(named.places[np.searchsorted(names, read["names"])], axis=1)
        rows[:, [COUNT, TOTAL]] = read["sums"]
        there, pairs = self.fragments.gathered(cell, fragments).at(voxels), rows[merges, :2]
        if (wrong := (pairs != there[:, None]).all(axis=1)).any() or not rows[:, A].all():
            where = f" at {format_position(voxels[wrong.argmax()])}" * bool(wrong.any())
            with self._refusing():
                raise InputError(
                    f"{self.saved.path} names other fragments than there are{where}. "
                    "Give the fragments that the graph was made of, with the same --region and --mask."
                )
        table = {"nodes": fragments.nodes, "pieces": fragments.places, "rows": rows}
        return table | {"pairs": pairs, "levels": read["levels"]}

    def graph(self, cell: int) -> Table:
        return {name: self.kept[cell][name] for name in ("nodes", "rows")}
