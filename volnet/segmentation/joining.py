"""Join the pieces of all blocks into the fragments of the whole volume, and their contacts into one graph.

The pieces of all blocks are numbered in a row, block after block, each block's piece 0 included. Fragments
are numbered by their first voxels, and contacts are sums and maxima of integers, so nothing that comes out
depends on the blocks.
"""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from volnet.geometry import Box
from volnet.jobs.tiling import Tiling
from volnet.kernels.graph.merging import MANY_EDGES, NO_HISTOGRAMS
from volnet.kernels.graph.pairs import COUNT, MARK, A, B, combine, overlaps
from volnet.kernels.graph.running import index_type
from volnet.kernels.graph.sets import join_pairs, new_sets, number_sets
from volnet.machine import release_memory
from volnet.progress import Progress, Update, silent
from volnet.segmentation.budget import PIECE_BYTES, Room, graph_bytes
from volnet.segmentation.pieces import NOWHERE, Record, paint, stored_contacts
from volnet.segmentation.regions import renamed
from volnet.segmentation.source import Source


@dataclass(frozen=True)
class Records:
    """The stored records of one labelling of all blocks."""

    tiling: Tiling
    path: Callable[[int], Path]
    progress: Progress = silent

    def each(self, task: str) -> Iterator[tuple[int, Record]]:
        for index in range(len(self.tiling)):
            with np.load(self.path(index)) as record:
                yield index, record
            self.progress(Update(task, index + 1, len(self.tiling), "blocks"))

    def gathered(self, name: str) -> list[np.ndarray]:
        """One array of each block that has it."""
        return [record[name] for _, record in self.each("Reading fragments") if name in record]

    def read(self, box: Box, starts: np.ndarray, ids: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """The voxels of any box, with the piece `p` of block `b` as `ids[starts[b] + p]`."""
        labels = np.empty(box.shape, dtype)
        for index in self.tiling.touching(box):
            block = self.tiling[index]
            with np.load(self.path(index)) as record:
                painted = paint(record, ids[starts[index] : starts[index + 1]].astype(dtype), block)
            if block == box:
                return painted
            shared = block.intersect(box)
            labels[shared.relative_to(box).slices] = painted[shared.relative_to(block).slices]
        return labels


@dataclass(frozen=True)
class Joined:
    """The piece `p` of block `b` lies in the fragment `ids[starts[b] + p]`.

    For each fragment from 0, `sizes` has its voxels, and `own_names` its id if the user gave the fragments.
    """

    records: Records
    starts: np.ndarray
    ids: np.ndarray
    sizes: np.ndarray
    own_names: np.ndarray | None
    room: Room

    @property
    def box(self) -> Box:
        return self.records.tiling.box

    @property
    def count(self) -> int:
        return len(self.sizes) - 1

    @property
    def names(self) -> np.ndarray:
        """The id by which the user knows each fragment."""
        return np.arange(len(self.sizes)) if self.own_names is None else self.own_names

    def read(self, box: Box) -> np.ndarray:
        return self.records.read(box, self.starts, self.ids, self.ids.dtype)

    def at(self, voxels: np.ndarray) -> np.ndarray:
        """The fragment at each z, y, x row, and 0 outside the volume."""
        tiling, found = self.records.tiling, np.zeros(len(voxels), self.ids.dtype)
        inside = np.flatnonzero(((voxels >= 0) & (voxels < tiling.box.stop)).all(axis=1))
        homes = np.ravel_multi_index(tuple((voxels[inside] // tiling.block).T), tiling.counts)
        order = np.argsort(homes)
        indices, firsts = np.unique(homes[order], return_index=True)
        for index, rows in zip(indices.tolist(), np.split(inside[order], firsts)[1:], strict=True):
            labels = self.read(tiling[index])
            found[rows] = labels[*(voxels[rows] - tiling[index].start).T]
        return found

    def _renamed(self, task: str) -> Iterator[tuple[Record, np.ndarray, np.ndarray]]:
        for index, record in self.records.each(task):
            if "contacts_0" in record:
                yield record, *renamed(stored_contacts(record), self.ids[self.starts[index] :])

    def _gathered(self, bytes_each: int, dtype: type[np.integer]) -> tuple[np.ndarray, int]:
        """The contacts and their number of edges, or a refusal if there is no room for `bytes_each`."""
        table, count, edges = bytearray(), 0, 0  # bytes grow without a copy
        needed = functools.partial(graph_bytes, self.count, len(self.ids), each=bytes_each)
        for _, rows, _ in self._renamed("Gathering contacts"):
            rows = combine(rows)
            count, edges = count + len(rows), edges + int(rows[:, COUNT].sum())
            if dtype is np.uint32:
                rows[:, MARK] = rows[:, MARK] > 0
            if self.room.holds(needed(count)):  # or else only count on, to say what it takes
                table += rows.astype(dtype).tobytes()
        self.room.require(needed(count), f"graph of {self.count} fragments and {count} contacts")
        rows = combine(np.frombuffer(table, dtype).reshape(-1, 5))
        del table
        release_memory()  # or what the blocks took would add to the peak of merging
        return rows, edges

    def contacts(self, bytes_each: int) -> np.ndarray:
        """The contacts of the fragments, as rows of `kernels.graph.pairs`."""
        return self._gathered(bytes_each, np.int64)[0]

    def narrow_contacts(self, bytes_each: int) -> np.ndarray | None:
        """The same in half the memory, with a MARK of 1 for all that touch. None if a number does not fit."""
        rows, edges = self._gathered(bytes_each, np.uint32)
        return rows if max(edges, self.count) < 2**32 and rows[:, COUNT].max(initial=0) < MANY_EDGES else None

    def histograms(self, rows: np.ndarray, quantile: float | None) -> np.ndarray:
        """Those of the `rows` from `contacts`, if a quantile needs them."""
        if quantile is None:
            return NO_HISTOGRAMS
        bins, keys = np.zeros((len(rows), 256), np.uint32), self._keys(rows)
        for record, own, remain in self._renamed("Gathering histograms"):
            places = np.zeros(len(remain), np.int64)
            places[remain] = np.searchsorted(keys, self._keys(own))
            row, level = np.divmod(record["bins"].astype(np.int64), 256)
            used = remain[row]
            np.add.at(bins, (places[row[used]], level[used]), record["counts"][used].astype(np.uint32))
        return bins

    def _keys(self, rows: np.ndarray) -> np.ndarray:
        return rows[:, A].astype(np.uint64) * np.uint64(len(self.sizes)) + rows[:, B].astype(np.uint64)


def _agreed(rows: np.ndarray) -> np.ndarray:
    """The overlaps that are most of both their pieces, for labels that two blocks see differently."""
    sizes = [np.bincount(rows[:, side], rows[:, COUNT])[rows[:, side]] for side in (A, B)]
    return rows[2 * rows[:, COUNT] > np.maximum(*sizes)]


def _sets_by_faces(records: Records, starts: np.ndarray, *, exact: bool) -> np.ndarray:
    """Each piece's set, after joining those that two blocks have put on the same voxels."""
    parent = new_sets(int(starts[-1]))
    for index, record in records.each("Joining blocks"):
        for name in (name for name in record if name.startswith("halo_")):
            other = int(name.removeprefix("halo_"))
            with np.load(records.path(other)) as theirs:
                if "values" not in theirs:
                    continue
                rows = overlaps(record[name].astype(np.int64), theirs[f"rim_{index}"].astype(np.int64))
            pairs = (rows if exact else _agreed(rows))[:, :2]
            join_pairs(parent, pairs + starts[[index, other]])
    return number_sets(parent)


def join(source: Source, records: Records, room: Room) -> Joined:
    """The fragments that the pieces form."""
    sizes = records.gathered("sizes")
    starts = np.cumsum([0, *map(len, sizes)])
    room.require(int(starts[-1]) * PIECE_BYTES, f"joining of {starts[-1] - len(sizes)} pieces of fragments")
    if source.fragments:
        zero = np.zeros(1, source.fragments.info.dtype)
        named = [record.get("names", zero) for _, record in records.each("Joining blocks")]
        names, sets = np.unique(np.concatenate(named), return_inverse=True)
    else:
        names, sets = None, _sets_by_faces(records, starts, exact=source.settings.method != "mutex")
    totals = np.bincount(sets, np.concatenate(sizes, dtype=np.float64))
    firsts = np.full(len(totals), NOWHERE)
    np.minimum.at(firsts, sets, np.concatenate(records.gathered("firsts")))
    order = np.argsort(firsts, kind="stable")[: np.count_nonzero(totals)]  # quick on runs that are in order
    numbers = np.zeros(len(totals), index_type(len(totals)))
    numbers[order] = np.arange(1, len(order) + 1)
    own_names = None if names is None else np.insert(names[order], 0, 0)
    return Joined(
        records, starts, numbers[sets], np.insert(totals[order].astype(np.int64), 0, 0), own_names, room
    )
