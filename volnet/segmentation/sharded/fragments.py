"""The fragments that each cell knows: its pieces, joined to those of all other cells.

Two cells both work out which of their pieces meet in a halo. Each such group gets a port: a node without
voxels, which both cells link their own pieces to. A user's own fragments are joined by their names.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from volnet.kernels.graph.sets import join_pairs, new_sets, number_sets
from volnet.segmentation.budget import NODE_BYTES, PIECE_BYTES
from volnet.segmentation.joining import Gathered, Records, meeting, sets_by_faces
from volnet.segmentation.pieces import NOWHERE
from volnet.segmentation.sharded.exchange import Exchange, Sent, scattered
from volnet.segmentation.sharded.nodes import BACKGROUND, ID, SIZE, Grouping
from volnet.segmentation.sharded.steps import Files, Steps, Table
from volnet.segmentation.sharded.sweeps import uniting
from volnet.segmentation.source import Source

# The ids of nodes that have no first voxel, beyond those of all voxels.
_IN_HALO, _PORT = 2**61, 2**62
_TITLE = "Joining blocks"


class CellFragments:
    """Piece `p` of a cell's block `b` is its element `starts[b] + p`."""

    files: Files

    def __init__(self, steps: Steps, source: Source, records: Records) -> None:
        self.steps, self.source, self.records = steps, source, records

    def grouping(self, cell: int) -> Grouping:
        """The cell's pieces, as fragments."""
        raise NotImplementedError

    def gathered(self, cell: int, fragments: Grouping) -> Gathered:
        starts, sizes = self.files[cell]["block starts"], fragments.nodes[:, SIZE]
        method, limit = self.source.method, self.steps.limit
        return Gathered(method, self._records(cell), limit, starts, fragments.places, sizes)

    def _records(self, cell: int) -> Records:
        return replace(self.records, only=self.steps.tree.blocks(cell))

    def _starts(self, cell: int) -> np.ndarray:
        starts = np.cumsum([0, *(len(record["sizes"]) for _, record in self._records(cell).each(_TITLE))])
        self.steps.limit.require(starts[-1] * PIECE_BYTES, f"joining of {starts[-1]} pieces of fragments")
        return starts

    def _sets_as_nodes(self, cell: int, sets: np.ndarray, count: int) -> np.ndarray:
        """For each set of pieces, its first voxel and its size in the cell."""
        needed = len(sets) * PIECE_BYTES + count * NODE_BYTES
        self.steps.limit.require(needed, f"joining of {len(sets)} pieces into {count} regions")
        nodes, start = np.zeros((count, 3), np.int64), 0
        nodes[:, ID] = NOWHERE
        for _, record in self._records(cell).each(_TITLE):
            own = sets[start : (start := start + len(sizes := record["sizes"]))]
            np.minimum.at(nodes[:, ID], own, record["firsts"])
            np.add.at(nodes[:, SIZE], own, sizes.astype(np.int64))
        return nodes


class JoinedByFaces(CellFragments):
    def __init__(self, steps: Steps, source: Source, records: Records) -> None:
        super().__init__(steps, source, records)
        self._sweep = uniting(steps, _TITLE, self._linked, 2)
        self.files = self._sweep.files[0]

    def grouping(self, cell: int) -> Grouping:
        stored = self.files[cell]
        sets = Grouping(stored["sets"], stored["pieces"])
        return sets.then(self._sweep.resolved(cell, sets.nodes)).without_small(1)

    def _linked(self, cell: int) -> Table:
        starts = self._starts(cell)
        sets = sets_by_faces(self._records(cell), starts, self.source.method)
        sets[starts[:-1]] = 0
        nodes = self._sets_as_nodes(cell, sets, int(sets.max()) + 1)
        unseen = np.flatnonzero(nodes[:, ID] == NOWHERE)
        nodes[unseen, ID] = _IN_HALO + unseen * self.steps.tree.cells + cell
        nodes[0] = BACKGROUND
        own = Grouping.of(nodes)
        pieces, ports, links, count = own.places[sets], [own.nodes], [np.zeros((0, 2), np.int64)], len(nodes)
        for start, (new, linked) in self._ports(cell, starts):
            links.append(np.stack([pieces[start + linked[:, 0]], count + linked[:, 1]], axis=1))
            ports.append(new)
            count += len(new)
        nodes, places = Grouping.of(np.concatenate(ports))
        kept = {"sets": own.nodes, "pieces": pieces, "block starts": starts}
        return kept | {"nodes": nodes, "rows": places[np.concatenate(links)]}

    def _ports(self, cell: int, starts: np.ndarray) -> Iterator[tuple[int, tuple[np.ndarray, np.ndarray]]]:
        """For each zone that a block shares with another cell: the block's start, and `_ports_of` it."""
        tree = self.steps.tree
        for start, (block, record) in zip(starts, self._records(cell).each(_TITLE), strict=False):
            for kind, _, number in (name.partition("_") for name in record):
                if kind in ("halo", "rim") and (other := tree.cell_of(int(number))) != cell:
                    with self.records.open(int(number)) as theirs:
                        if "values" not in theirs:
                            continue
                        side, height = int(kind == "rim"), int(tree.height(cell, other))
                        (near, first), (far, second) = [(block, record), (int(number), theirs)][
                            :: 1 - 2 * side
                        ]
                        pairs = meeting(first, near, second, far, self.source.method)
                    yield start, self._ports_of(pairs, near, far, side, height)

    def _ports_of(
        self, pairs: np.ndarray, near: int, far: int, side: int, height: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where the halo of `near` lies in `far`: the ports, and each piece of one `side` with its port."""
        tiling, shift = self.records.tiling, int(pairs[:, 0].max(initial=0)) + 1
        parent = new_sets(shift + int(pairs[:, 1].max(initial=0)) + 1)
        join_pairs(parent, pairs + np.array([0, shift]))
        groups, ports = np.unique(number_sets(parent)[pairs[:, 0]], return_inverse=True)
        zone = tiling.touching(self.source.labelled(tiling[near])).index(far) * len(tiling) + near
        ids = _PORT + zone * tiling[0].size + np.arange(len(groups))
        nodes = np.stack([ids, np.zeros_like(ids), np.full_like(ids, height)], axis=1)
        return nodes, np.stack([pairs[:, side], ports], axis=1)


class JoinedByNames(CellFragments):
    """A fragment may lie anywhere. `mentioned` gives the names that a cell must know beside its voxels'."""

    def __init__(
        self,
        steps: Steps,
        source: Source,
        records: Records,
        mentioned: Callable[[int], np.ndarray] = lambda cell: np.zeros(0, np.uint64),
    ) -> None:
        super().__init__(steps, source, records)
        self._mentioned = mentioned
        self._exchange = Exchange(steps, _TITLE, self._named, self._totals, weight=2)
        self.files = self._exchange.kept

    def by_name(self, cell: int) -> tuple[np.ndarray, Grouping]:
        """The cell's names in order, from 0, and the fragments that they are."""
        nodes = np.concatenate([BACKGROUND, self._exchange.answers(cell)["nodes"]])
        return self.files[cell]["names"], Grouping.of(nodes).without_small(1)

    def grouping(self, cell: int) -> Grouping:
        nodes, places = self.by_name(cell)[1]
        return Grouping(nodes, places[self.files[cell]["pieces"]])

    def _named(self, cell: int) -> Sent:
        starts, zero = self._starts(cell), np.zeros(1, np.uint64)
        named = [
            record.get("names", zero).astype(np.uint64) for _, record in self._records(cell).each(_TITLE)
        ]
        names, pieces = np.unique(np.concatenate([*named, self._mentioned(cell)]), return_inverse=True)
        pieces = pieces[: starts[-1]]
        sent = {"names": names[1:], "nodes": self._sets_as_nodes(cell, pieces, len(names))[1:]}
        kept = {"names": names, "pieces": pieces, "block starts": starts}
        return Sent(sent, scattered(names[1:], self.steps.tree.cells), kept)

    def _totals(self, sent: Table, cells: np.ndarray) -> Table:
        _, firsts, named = np.unique(sent["names"], return_index=True, return_inverse=True)
        totals, heights = (
            np.zeros((3, len(firsts)), np.int64),
            self.steps.tree.height(cells, cells[firsts][named]),
        )
        totals[ID] = NOWHERE
        parts = (*sent["nodes"].T[:2], heights)
        for total, combine, part in zip(totals, (np.minimum, np.add, np.maximum), parts, strict=True):
            combine.at(total, named, part)
        return {"nodes": totals.T[named]}
