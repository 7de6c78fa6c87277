"""Join the pieces of all blocks into the fragments of the whole volume, and their contacts into one graph.

The pieces of all blocks are numbered in a row, block after block, each block's piece 0 included. Fragments
are numbered by their first voxels, and contacts are sums and maxima of integers, so nothing that comes out
depends on the blocks.
"""

import bisect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from volnet.geometry import Box
from volnet.jobs.job import Job
from volnet.jobs.tiling import Tiling
from volnet.kernels.graph.indices import index_type
from volnet.kernels.graph.merging import MANY_EDGES, NO_HISTOGRAMS
from volnet.kernels.graph.pairs import COUNT, MARK, A, B, combine, overlaps
from volnet.kernels.graph.sets import join_pairs, new_sets, number_sets
from volnet.machine import release_memory
from volnet.progress import Update
from volnet.segmentation.budget import PIECE_BYTES, MemoryLimit, contact_bytes, graph_bytes
from volnet.segmentation.methods.base import Method
from volnet.segmentation.pieces import NOWHERE, Record
from volnet.segmentation.regions import renamed
from volnet.segmentation.source import Source


@dataclass(frozen=True)
class Records:
    """The records of all blocks, or `only` of some, labelled at one `level`, in the folder of a job."""

    job: Job
    tiling: Tiling
    level: float
    only: Sequence[int] | None = None

    @property
    def blocks(self) -> Sequence[int]:
        """In rising order."""
        return range(len(self.tiling)) if self.only is None else self.only

    def place(self, index: int) -> int | None:
        """That of a block among the `blocks`."""
        place = bisect.bisect_left(self.blocks, index)
        return place if index in self.blocks[place : place + 1] else None

    def _name(self, index: int) -> str:
        return f"pieces-{self.level}/{index // 1000}/{index}.npz"

    def save(self, index: int, record: Record) -> None:
        with self.job.saving(self._name(index)) as file:
            np.savez(file, **record)  # type: ignore[arg-type]

    def open(self, index: int) -> np.lib.npyio.NpzFile:
        return np.load(self.job.folder / self._name(index))

    def each(self, task: str) -> Iterator[tuple[int, Record]]:
        for index in self.blocks:
            with self.open(index) as record:
                yield index, record
            if self.only is None:
                self.job.progress(Update(task, index + 1, len(self.tiling), "blocks"))

    def read(self, box: Box, ids: Callable[[int], np.ndarray], dtype: np.dtype) -> np.ndarray:
        """The voxels of any box, with the piece `p` of block `b` as `ids(b)[p]`."""
        labels = np.zeros(box.shape, dtype)
        for index in self.tiling.touching(box):
            block, own = self.tiling[index], ids(index).astype(dtype)
            with self.open(index) as record:
                if "values" not in record:
                    continue
                painted = np.repeat(own[record["values"]], record["lengths"]).reshape(block.shape)
            if block == box:
                return painted
            shared = block.intersect(box)
            labels[shared.relative_to(box).slices] = painted[shared.relative_to(block).slices]
        return labels


def meeting(record: Record, index: int, theirs: Record, other: int, method: Method) -> np.ndarray:
    """The pairs of pieces that are one, where the halo of the block `index` lies in the `other`."""
    halo, rim = record[f"halo_{other}"], theirs[f"rim_{index}"]
    return method.joined(overlaps(halo.astype(np.int64), rim.astype(np.int64)))[:, :2]


def sets_by_faces(records: Records, starts: np.ndarray, method: Method) -> np.ndarray:
    """Each piece's set, after joining those that two of the blocks have put on the same voxels."""
    parent = new_sets(int(starts[-1]))
    for start, (index, record) in zip(starts, records.each("Joining blocks"), strict=False):
        for other in (int(name.removeprefix("halo_")) for name in record if name.startswith("halo_")):
            if (place := records.place(other)) is not None:
                with records.open(other) as theirs:
                    if "values" in theirs:
                        pairs = meeting(record, index, theirs, other, method)
                        join_pairs(parent, pairs + np.array([start, starts[place]]))
    return number_sets(parent)


class Gathered:
    """The `Fragments` of some blocks. The piece `p` of the `i`-th lies in `ids[starts[i] + p]`."""

    def __init__(
        self,
        method: Method,
        records: Records,
        limit: MemoryLimit,
        starts: np.ndarray,
        ids: np.ndarray,
        sizes: np.ndarray,
    ) -> None:
        self.method, self.records, self.limit, self.box = method, records, limit, records.tiling.box
        self.starts, self.ids, self.sizes, self.count = starts, ids, sizes, len(sizes) - 1

    def _ids_of(self, index: int) -> np.ndarray:
        place = self.records.place(index)
        assert place is not None
        return self.ids[self.starts[place] : self.starts[place + 1]]

    def read(self, box: Box) -> np.ndarray:
        return self.records.read(box, self._ids_of, np.dtype(index_type(self.count)))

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
                rows = np.stack([record[f"contacts_{column}"] for column in range(5)], axis=1, dtype=np.int64)
                yield record, *renamed(rows, self._ids_of(index))

    def contacts(self, *, saved: bool = False, wide: bool = False) -> np.ndarray:
        """In 32 bits where those can hold them, or a refusal if they do not fit into the memory."""
        narrow = not (saved or wide or self.method.scoring.whole_marks)
        dtype = np.uint32 if narrow else np.int64
        each = contact_bytes(self.method, narrow=narrow, saved=saved)
        table, count, edges, needed = bytearray(), 0, 0, graph_bytes(self.count, len(self.ids), 0, each)
        for _, rows, _ in self._renamed("Gathering contacts"):
            rows = combine(rows)
            count, edges = count + len(rows), edges + int(rows[:, COUNT].sum())
            if narrow:
                rows[:, MARK] = rows[:, MARK] > 0
            needed = graph_bytes(self.count, len(self.ids), count, each)
            if self.limit.holds(needed):  # or else only count on, to say what it takes
                table += rows.astype(dtype).tobytes()  # bytes grow without a copy
        self.limit.require(needed, f"graph of {self.count} fragments and {count} contacts")
        rows = combine(np.frombuffer(table, dtype).reshape(-1, 5), in_runs=True)
        del table
        release_memory()  # or what the blocks took would add to the peak of merging
        if narrow and (max(edges, self.count) >= 2**32 or rows[:, COUNT].max(initial=0) >= MANY_EDGES):
            del rows
            return self.contacts(wide=True)
        return rows

    def histograms(self, rows: np.ndarray) -> np.ndarray:
        if not self.method.scoring.histograms:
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


class Joined(Gathered):
    """Those of the whole volume, joined by one process."""

    def __init__(self, source: Source, records: Records, limit: MemoryLimit) -> None:
        sizes = [record["sizes"] for _, record in records.each("Reading fragments")]
        starts = np.cumsum([0, *map(len, sizes)])
        limit.require(starts[-1] * PIECE_BYTES, f"joining of {starts[-1] - len(sizes)} pieces of fragments")
        if source.fragments:
            zero = np.zeros(1, source.fragments.info.dtype)
            named = [record.get("names", zero) for _, record in records.each("Joining blocks")]
            names, sets = np.unique(np.concatenate(named), return_inverse=True)
        else:
            names, sets = None, sets_by_faces(records, starts, source.method)
        totals = np.bincount(sets, np.concatenate(sizes, dtype=np.float64))
        firsts = np.full(len(totals), NOWHERE)
        of_blocks = (record["firsts"] for _, record in records.each("Joining blocks"))
        np.minimum.at(firsts, sets, np.concatenate(list(of_blocks)))
        order = np.argsort(firsts, kind="stable")[: np.count_nonzero(totals)]  # quick on runs in order
        numbers = np.zeros(len(totals), index_type(len(totals)))
        numbers[order] = np.arange(1, len(order) + 1)
        self._given_names = None if names is None else np.insert(names[order], 0, 0)
        totals = np.insert(totals[order].astype(np.int64), 0, 0)
        super().__init__(source.method, records, limit, starts, numbers[sets], totals)

    @property
    def names(self) -> np.ndarray:
        """The id by which the user knows each fragment."""
        return np.arange(len(self.sizes)) if self._given_names is None else self._given_names
