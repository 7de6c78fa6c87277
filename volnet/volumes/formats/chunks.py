"""Finding a store's chunks, so that one that is out of place never reads as the fill value.

Writers leave out chunks that hold only the fill value, so an absent file is no fault by itself. A chunk that
reads as fill is looked for under the other names that writers give it, and a sample of the files is checked
against the metadata when the store is opened.
"""

import bz2
import contextlib
import functools
import gzip
import itertools
import lzma
import math
import os
import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from volnet.errors import InputError, import_extra
from volnet.volumes import Index, Source, VolumeName
from volnet.volumes.cutting import chunks_in
from volnet.volumes.formats.store import Store, is_denied, tensorstore

Cell = tuple[int, ...]  # a chunk's place in the grid

LISTED_FILES, LISTED_PER_FOLDER, SEARCHED_PER_FOLDER = 4000, 1000, 200_000
PROBED_CHUNKS, PROBED_AT_ONCE = 512, 64


def _decode(codec: str, packed: bytes) -> bytes:
    return getattr(import_extra("imagecodecs", "formats", f"A {codec} chunk"), f"{codec}_decode")(packed)


# CloudVolume adds these to the names of local chunks.
UNPACK: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".br": functools.partial(_decode, "brotli"),
    ".zstd": functools.partial(_decode, "zstd"),
    ".xz": lzma.decompress,
    ".bz2": bz2.decompress,
}


def numbers_in(key: str) -> Cell:
    return tuple(map(int, re.findall("[0-9]+", key)))


@dataclass
class Chunks:
    """An open `array`, whose axes are in stored order and start at 0, and its files in `store`.

    `keys` gives the key that the metadata states for a cell, and then any others under which it is read.
    `cell_of` gives the cell that a file's name suggests. `prefix` is what tensorstore puts before a key.
    `shards` is the number of files, where a hash assigns the chunks to them.
    """

    array: Any
    store: Store
    keys: Callable[[Cell], Sequence[str]]
    cell_of: Callable[[str], Cell] = numbers_in
    prefix: str = ""
    shards: int = 0
    _extended: dict[str, dict[str, str]] = field(default_factory=dict)

    @functools.cached_property
    def grid(self) -> Cell:
        sizes = zip(self.array.shape, self.array.chunk_layout.write_chunk.shape, strict=True)
        return (self.shards,) if self.shards else tuple(-(-size // step) for size, step in sizes)

    def found(self, cells: Sequence[Cell], which: slice = slice(None)) -> dict[Cell, str]:
        """The first of `which` keys that each cell is stored under, for those that are."""
        pairs = [(cell, key) for cell in cells for key in self.keys(cell)[which]][::-1]
        return dict(itertools.compress(pairs, self.store.has([key for _, key in pairs])))

    def check_absent(self, name: VolumeName, cell: Cell) -> None:
        """Refuse a local chunk that is a broken link, or whose file has some ending."""
        key = self.keys(cell)[0]
        folder, _, file = (path := f"{self.store.location}/{key}").rpartition("/")
        if os.path.islink(path):  # noqa: PTH114
            raise _misplaced(name, f"{key} is a broken link")
        if folder not in self._extended:
            names = (entry.name for entry in _entries(folder, SEARCHED_PER_FOLDER))
            stems = filter(None, map(re.compile("c?([-_.]*[0-9]++(?![a-z]))++(?=.)").match, names))
            self._extended[folder] = {stem[0]: stem.string for stem in stems}
        if other := self._extended[folder].get(file):
            raise _misplaced(name, f"{other} seems to be its chunk {key}")

    def any_stored(self, name: VolumeName) -> bool:
        """Whether a sample shows a chunk. A file that seems to be one, but would not be read, is refused."""
        if self.store.remote:  # a server need not list its keys
            count, draw = math.prod(self.grid), random.Random(0)
            cells = [tuple(size // 2 for size in self.grid)]
            if count <= PROBED_CHUNKS:
                cells += np.ndindex(self.grid)
            else:
                cells += [(0,) * len(self.grid)]
                cells += [tuple(map(draw.randrange, self.grid)) for _ in range(PROBED_CHUNKS)]
            starts = [0, *range(1, len(cells), PROBED_AT_ONCE), len(cells)]
            return any(
                self.found(cells[a:b], which)
                for a, b in itertools.pairwise(starts)
                for which in (slice(1), slice(1, None))
            )
        stored, outside = False, None
        for key in itertools.islice(_files(self.store.location), LISTED_FILES):
            cell = self.cell_of(key)[: len(self.grid)]
            if len(cell) == len(self.grid) and all(0 <= a < n for a, n in zip(cell, self.grid, strict=True)):
                if not any(os.path.isfile(f"{self.store.location}/{each}") for each in self.keys(cell)):  # noqa: PTH113
                    raise _misplaced(name, f"{key} seems to be its chunk {self.keys(cell)[0]}")
                stored = True
            elif not os.path.exists(f"{self.store.location}/{key}"):  # noqa: PTH110
                raise _misplaced(name, f"{key} is a broken link")
            elif re.match("c?[./]?-?[0-9]", key):
                outside = key
        if outside and not stored:
            raise _misplaced(name, f"its files, such as {outside}, do not fit its metadata")
        return stored


def _misplaced(name: VolumeName, cause: str) -> InputError:
    return InputError(
        f"{name}: some of its data cannot be found: {cause}. Put the files right, or add @sparse to the name "
        "to take absent chunks as empty."
    )


def _entries(folder: str, count: int) -> Iterator[os.DirEntry[str]]:
    with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(folder) as found:
        yield from itertools.islice(found, count)


def _files(folder: str, below: str = "") -> Iterator[str]:
    """Some of the files under a folder, but for hidden ones."""
    for entry in _entries(folder, LISTED_PER_FOLDER):
        if entry.is_dir():
            yield from _files(entry.path, f"{below}{entry.name}/") if below.count("/") < 8 else ()
        elif not entry.name.startswith("."):
            yield below + entry.name


def source_of(
    name: VolumeName, chunks: Chunks, *, levels: Iterable[Chunks], may_be_empty: bool = True, **details: Any
) -> Source:
    """The source for an open array. `levels` are those of its pyramid."""
    store, array = chunks.store, chunks.array
    details.setdefault("dataset", store.location.removeprefix(Store.named(name).location))
    empty = not (name.sparse or chunks.any_stored(name))
    if empty and not details.get("record"):
        if others := [each.store for each in levels if each.store != store and each.any_stored(name)]:
            raise InputError(
                f"{name}: no chunk is found in {store.location}. Name a level that has some, such as "
                f"{others[0].location}, or add @sparse to the name if this one is empty."
            )
        if store.remote or not may_be_empty:
            raise _misplaced(name, f"no chunk is found in {store.location}")
    return Source(
        tuple(array.shape),
        array.dtype.numpy_dtype,
        functools.partial(_read, name, chunks),
        stamp=lambda: store.stamp(array),
        chunks=array.chunk_layout.read_chunk.shape,
        empty=empty,
        **details,
    )


def _read(name: VolumeName, chunks: Chunks, index: Index) -> np.ndarray:
    store, array, region = chunks.store, chunks.array, chunks.array[index].translate_to[0]
    fill = np.zeros((), array.dtype.numpy_dtype) if array.fill_value is None else array.fill_value
    parts = {cell: part for cell, part, _ in chunks_in(index, array.chunk_layout.write_chunk.shape)}
    try:
        block = region.read(order="C").result()
    except ValueError as error:
        if not (is_denied(error) and store.denies_absent_keys()):
            raise
        block = np.full(region.shape, fill)
        for part, reading in [(part, region[part].read()) for part in parts.values()]:
            if not is_denied(reading.exception()):
                block[part] = reading.result()
    if chunks.shards:
        return block
    is_fill = np.isnan if fill != fill else fill.__eq__
    likely = [cell for cell, part in parts.items() if is_fill(block[tuple(r.start for r in part)])]
    blank = [cell for cell in likely if is_fill(block[parts[cell]]).all()]
    present = chunks.found(blank, slice(1))
    absent = [cell for cell in blank if cell not in present]
    renamed = chunks.found(absent, slice(1, None))
    for cell in () if store.remote or name.sparse else set(absent) - set(renamed):
        chunks.check_absent(name, cell)
    if renamed:
        # tensorstore decodes them from a store in memory, where they have the keys that it expects.
        spec = region.spec().to_json() | {"kvstore": "memory://"}
        copy, files = tensorstore().open(spec, open=True, assume_metadata=True).result(), store.keys()
        for cell, key, reading in [(cell, key, files.read(key)) for cell, key in renamed.items()]:
            unpack = UNPACK.get("." + key.rpartition(".")[2], bytes)
            copy.kvstore.write(chunks.prefix + chunks.keys(cell)[0], unpack(reading.result().value)).result()
            block[parts[cell]] = copy[parts[cell]].read().result()
    return block
