"""What blocks hold of objects, brought together by id in little memory.

    blocks   each task saves the parts that it found, sorted by id, in one file
    index    one task cuts the ids into groups of about equal bytes, and notes where their parts lie
    ...      each later task loads one group: every part of a range of ids

So there is a file for each block and none for an object.
"""

import functools
import io
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, BinaryIO

import numpy as np

from volnet.geometry import Box
from volnet.jobs.job import Job
from volnet.jobs.stages import Cost, Stage
from volnet.jobs.tiling import Tiling

_INDEX = "index.npy"


@dataclass(frozen=True)
class Parts:
    """Part `i` belongs to the object `ids[i]`. It owns row `i` of each array, or `counts[name][i]` rows.

    Every block of a job gives the same names and types, even one without objects.
    """

    ids: np.ndarray
    arrays: Mapping[str, np.ndarray]
    counts: Mapping[str, np.ndarray] = field(default_factory=dict)

    @functools.cached_property
    def starts(self) -> dict[str, np.ndarray]:
        """For each array, the first row of every part, and then the number of rows."""
        starts = dict.fromkeys(self.arrays, np.arange(len(self.ids) + 1))
        for name, count in self.counts.items():
            starts[name] = np.zeros(len(count) + 1, np.int64)
            count.cumsum(out=starts[name][1:])
        return starts

    def take(self, order: np.ndarray) -> "Parts":
        """The parts with these numbers."""
        counts = {name: each[order].astype(np.int64) for name, each in self.counts.items()}
        return Parts(self.ids[order], {name: self._rows(name, order) for name in self.arrays}, counts)

    def _rows(self, name: str, order: np.ndarray) -> np.ndarray:
        if name not in self.counts:
            return self.arrays[name][order]
        array, firsts, stops = self.arrays[name], self.starts[name][order], self.starts[name][order + 1]
        count = stops - firsts
        if count.sum() > 64 * len(order):  # long parts are far quicker to copy whole
            return np.concatenate([array[a:b] for a, b in zip(firsts.tolist(), stops.tolist(), strict=True)])
        return array[np.repeat(stops - np.cumsum(count), count) + np.arange(count.sum())]

    def sorted(self) -> "Parts":
        """By id. The parts of one object keep their order."""
        return self if (self.ids[1:] >= self.ids[:-1]).all() else self.take(self.ids.argsort(kind="stable"))

    @property
    def firsts(self) -> np.ndarray:
        """Among sorted parts, the first of each object."""
        return np.flatnonzero(np.concatenate([self.ids[:1] != 0, self.ids[1:] != self.ids[:-1]]))

    def objects(self) -> Iterator[tuple[int, "Parts"]]:
        """Among sorted parts, each id with its own."""
        for a, b in itertools.pairwise([*self.firsts.tolist(), len(self.ids)]):
            arrays = {
                key: each[self.starts[key][a] : self.starts[key][b]] for key, each in self.arrays.items()
            }
            counts = {key: each[a:b] for key, each in self.counts.items()}
            yield int(self.ids[a]), Parts(self.ids[a:b], arrays, counts)

    def numbered(self, name: str, of: str) -> np.ndarray:
        """An array that holds numbers of its own part's rows in `of`, as numbers among the rows of all."""
        return self.arrays[name] + self.starts[of][:-1].astype(self.arrays[name].dtype).repeat(
            self.counts[name]
        )

    @classmethod
    def of(cls, parts: Mapping[int, Mapping[str, np.ndarray]], empty: Mapping[str, np.ndarray]) -> "Parts":
        """From each id's rows. `empty` gives the names and types."""
        rows = {name: [part[name] for part in parts.values()] for name in empty}
        return cls(
            np.array(list(parts), np.uint64),
            {
                name: np.concatenate([a, *rows[name]], dtype=a.dtype, casting="unsafe")
                for name, a in empty.items()
            },
            {name: np.array([*map(len, rows[name])], np.int64) for name in empty},
        )

    @classmethod
    def joined(cls, several: Sequence["Parts"]) -> "Parts":
        first = several[0]
        return cls(
            np.concatenate([each.ids for each in several]),
            {name: np.concatenate([each.arrays[name] for each in several]) for name in first.arrays},
            {name: np.concatenate([each.counts[name] for each in several]) for name in first.counts},
        )

    def save(self, file: BinaryIO) -> None:
        """Arrays of NumPy's format in a row: the names, the ids, and each array after its `starts`."""
        np.save(file, np.array([(name, "counted" * (name in self.counts)) for name in self.arrays]))
        np.save(file, self.ids)
        for name, array in self.arrays.items():
            if name in self.counts:
                np.save(file, self.starts[name])
            np.save(file, np.ascontiguousarray(array))

    @classmethod
    def load(cls, file: BinaryIO, first: int = 0, stop: int | None = None) -> "Parts":
        """Only these parts are read."""
        names, ids = np.load(file).tolist(), _read_rows(file, first, stop)[0]
        arrays, counts = {}, {}
        for name, counted in names:
            rows = first, first + len(ids)
            if counted:
                starts = _read_rows(file, rows[0], rows[1] + 1)[0]
                counts[name], rows = np.diff(starts), (int(starts[0]), int(starts[-1]))
            arrays[name] = _read_rows(file, *rows)[0]
        return cls(ids, arrays, counts)


@functools.lru_cache(maxsize=4096)
def _parse_header(header: bytes) -> tuple[tuple[int, ...], bool, np.dtype]:
    """NumPy takes longer to parse one than to read a group's rows, and every group meets the same ones."""
    return np.lib.format.read_array_header_1_0(io.BytesIO(header))


def _read_rows(file: BinaryIO, first: int, stop: int | None) -> tuple[np.ndarray, int]:
    """Some rows of the next array, and the bytes of one. The file is left behind that array."""
    length = file.read(10)[-2:]  # of the header, after the format's mark and version
    (count, *shape), _, dtype = _parse_header(length + file.read(int.from_bytes(length, "little")))
    rows = np.empty(((count if stop is None else stop) - first, *shape), dtype)
    start, row_bytes = file.tell(), dtype.itemsize * math.prod(shape)
    file.seek(start + first * row_bytes)
    file.readinto(rows.reshape(-1).view(np.uint8))  # type: ignore[attr-defined]
    file.seek(start + count * row_bytes)
    return rows, row_bytes


def _read_sizes(file: BinaryIO) -> tuple[np.ndarray, np.ndarray]:
    """The id and the bytes of each saved part."""
    names, ids = np.load(file).tolist(), _read_rows(file, 0, None)[0]
    sizes = np.zeros(len(ids), np.int64)
    for _, counted in names:
        rows = np.diff(_read_rows(file, 0, None)[0]) if counted else 1
        sizes += rows * _read_rows(file, 0, 0)[1]
    return ids, sizes


class PartFiles:
    """The parts of the `blocks` tasks of one stage, in the job's folder under `name`."""

    def __init__(self, job: Job, blocks: int, name: str = "parts") -> None:
        self.job, self.blocks, self.name = job, blocks, name

    def save(self, block: int, parts: Parts) -> None:
        with self.job.saving(self._file(block)) as file:
            parts.sorted().save(file)

    def load(self, block: int, first: int = 0, stop: int | None = None) -> Parts:
        with (self.job.folder / self._file(block)).open("rb") as file:
            return Parts.load(file, first, stop)

    def ids(self, block: int) -> np.ndarray:
        with (self.job.folder / self._file(block)).open("rb") as file:
            return _read_sizes(file)[0]

    def index(self, groups: int | None = None, group_bytes: int = 16 << 20) -> np.ndarray:
        """Rows of group, block, first part and last + 1. There are `groups`, or else as many as need be."""
        found = []
        for block in range(self.blocks):
            with (self.job.folder / self._file(block)).open("rb") as file:
                found.append(_read_sizes(file))
        ids, sizes = (np.concatenate(each) for each in zip(*found, strict=True))
        order = ids.argsort()
        ends, total = np.cumsum(sizes[order]), int(sizes.sum())
        groups = groups or total // group_bytes + 1
        # A group begins with the object that holds its first byte, so that no object is cut.
        bounds = ids[order[np.searchsorted(ends, np.arange(1, groups if total else 1) * (total / groups))]]
        rows = []
        for block, (own, _) in enumerate(found):
            group, firsts = np.unique(np.searchsorted(bounds, own, "right"), return_index=True)
            stops = np.append(firsts, len(own))[1:]
            rows.append(np.column_stack([group, np.full(len(group), block), firsts, stops]))
        index = np.concatenate(rows)
        return index[index[:, 0].argsort(kind="stable")]

    def group(self, index: np.ndarray, group: int) -> Parts:
        """Its parts, by id and then by block. There may be none."""
        rows = index[slice(*np.searchsorted(index[:, 0], (group, group + 1))), 1:].tolist()
        return Parts.joined([self.load(*row) for row in rows or [(0, 0, 0)]]).sorted()

    def groups(self) -> Iterator[Parts]:
        """All parts in the order of their ids, a few MB at a time. There is at least one group."""
        index = self.index()
        return (self.group(index, group) for group in np.unique(index[:, 0]).tolist() or [0])

    def block_stage(
        self,
        title: str,
        tiling: Tiling,
        read: Callable[[Box], Any],
        compute: Callable[[Box, Any], Parts],
        cost: Callable[[], Cost] = Cost,
    ) -> Stage:
        """The stage "blocks", which saves `compute(box, read(box))`."""
        return Stage(
            "blocks",
            title,
            len(tiling),
            compute=lambda index, data: compute(tiling[index], data),
            read=lambda index: read(tiling[index]),
            write=self.save,
            box=tiling.__getitem__,
            cost=cost,
        )

    def group_stages(
        self,
        title: str,
        groups: int,
        compute: Callable[[int, Parts], Any],
        write: Callable[[int, Any], None],
        cost: Callable[[], Cost] = Cost,
    ) -> list[Stage]:
        """The stages "index" and "objects". Task `i` of the second is `write(i, compute(i, its parts))`."""

        def save_index(_: int, index: np.ndarray) -> None:
            with self.job.saving(f"{self.name}/{_INDEX}") as file:
                np.save(file, index)

        index = functools.cache(lambda: np.load(self.job.folder / self.name / _INDEX))
        return [
            Stage("index", "Sorting", 1, lambda *_: self.index(groups), write=save_index),
            Stage(
                "objects",
                title,
                groups,
                compute,
                lambda i: self.group(index(), i),
                write,
                cost=cost,
                unit="group",
            ),
        ]

    def _file(self, block: int) -> str:
        return f"{self.name}/{block // 1000}/{block}"
