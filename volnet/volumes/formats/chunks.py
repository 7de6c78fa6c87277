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
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError, import_extra
from volnet.volumes import Index, Source, VolumeName
from volnet.volumes.cutting import chunks_in
from volnet.volumes.formats.store import Store, is_denied, tensorstore
from volnet.volumes.metadata import read_record, shared_attrs

Cell = tuple[int, ...]  # a chunk's place in the grid

LISTED_FILES, LISTED_PER_FOLDER, SEARCHED_PER_FOLDER = 4000, 1000, 200_000
PROBED_CHUNKS, PROBED_AT_ONCE = 512, 64
STATED, OTHERS = slice(1), slice(1, None)  # among the keys of a cell
_EVICTED = re.compile(r"\.((?:c\.|-?[0-9]|[0-9a-f]+\.shard).*)\.icloud")  # what iCloud leaves of a chunk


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

    def found(self, cells: Iterable[Cell], which: slice) -> dict[Cell, str]:
        """The first of `which` keys that each cell is stored under, for those that are."""
        pairs = [(cell, key) for cell in cells for key in self.keys(cell)[which]][::-1]
        return dict(itertools.compress(pairs, self.store.has([key for _, key in pairs])))

    def misplaced(self, cause: str) -> InputError:
        return InputError(
            f"{self.store.location}: some of its data cannot be found: {cause}. Put the files right, or add "
            "@sparse to the name to take absent chunks as empty."
        )

    def entries(self, folder: str, count: int) -> Iterator[os.DirEntry[str]]:
        path = Path(self.store.location, folder)
        with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(path) as found:
            for entry in itertools.islice(found, count):
                if evicted := _EVICTED.fullmatch(entry.name):
                    raise self.misplaced(f"{folder}{evicted[1]} is still to be downloaded from iCloud")
                yield entry

    def files(self, folder: str = "") -> Iterator[str]:
        """The keys of some of its files, but for hidden ones."""
        for entry in self.entries(folder, LISTED_PER_FOLDER):
            if entry.is_dir():
                yield from self.files(f"{folder}{entry.name}/") if folder.count("/") < 8 else ()
            elif not entry.name.startswith("."):
                yield folder + entry.name

    def check_absent(self, key: str) -> None:
        """Refuse a local chunk that is a broken link, or whose file has some ending."""
        if os.path.islink(f"{self.store.location}/{key}"):  # noqa: PTH114
            raise self.misplaced(f"{key} is a broken link")
        file = key.rpartition("/")[2]
        if (folder := key.removesuffix(file)) not in self._extended:
            names = (entry.name for entry in self.entries(folder, SEARCHED_PER_FOLDER))
            stems = filter(None, map(re.compile("c?([-_.]*[0-9]++(?![a-z]))++(?=.)").match, names))
            self._extended[folder] = {stem[0]: stem.string for stem in stems}
        if other := self._extended[folder].get(file):
            raise self.misplaced(f"{other} seems to be its chunk {key}")

    def any_stored(self) -> bool:
        """Whether a sample shows a chunk. A file that seems to be one, but would not be read, is refused."""
        if self.store.remote:
            return any(self.found(cells, which) for cells in self.probes() for which in (STATED, OTHERS))
        stored, outside = False, None
        for key in itertools.islice(self.files(), LISTED_FILES):
            cell = self.cell_of(key)[: len(self.grid)]
            if len(cell) == len(self.grid) and all(0 <= a < n for a, n in zip(cell, self.grid, strict=True)):
                if not (self.found([cell], STATED) or self.found([cell], OTHERS)):
                    raise self.misplaced(f"{key} seems to be its chunk {self.keys(cell)[0]}")
                stored = True
            elif not Path(self.store.location, key).exists():
                raise self.misplaced(f"{key} is a broken link")
            elif re.match("c?[./]?-?[0-9]", key):
                outside = key
        if outside and not stored:
            raise self.misplaced(f"its files, such as {outside}, do not fit its metadata")
        return stored

    def probes(self) -> list[list[Cell]]:
        """Batches of cells to ask a server for, since it need not list its keys. The middle comes first."""
        drawn = np.random.default_rng(0).integers(self.grid, size=(PROBED_CHUNKS, len(self.grid)))
        few = math.prod(self.grid) <= PROBED_CHUNKS
        cells = list(np.ndindex(self.grid)) if few else [(0,) * len(self.grid), *map(tuple, drawn.tolist())]
        batches = [cells[at : at + PROBED_AT_ONCE] for at in range(0, len(cells), PROBED_AT_ONCE)]
        return [[tuple(size // 2 for size in self.grid)], *batches]

    def source(
        self,
        name: VolumeName,
        attrs: Mapping[str, Any],
        levels: Iterable["Chunks"],
        *,
        may_be_empty: bool = True,
    ) -> Source:
        """`levels` are those of its pyramid.

        Zarr and N5 store no chunk of zeros, so a folder without any may be whole. volnet's record tells.
        """
        store, array, record = self.store, self.array, read_record(attrs.get("volnet"), name)
        empty = not (name.sparse or self.any_stored())
        may_be_missed = store.remote and math.prod(self.grid) > PROBED_CHUNKS
        other = empty and next((each.store.location for each in levels if each.any_stored()), None)
        doubted = other or store.remote or not may_be_empty
        if empty and (record.get("chunk_files") and not may_be_missed if record else doubted):
            remedy = f"Name a level that has some, such as {other}" if other else "Copy or write it again"
            raise InputError(
                f"{name}: no chunk is found in {store.location}. {remedy}, or add @sparse to the name if it "
                "is meant to be empty."
            )
        return Source(
            tuple(array.shape),
            array.dtype.numpy_dtype,
            functools.partial(self.read, sparse=name.sparse),
            stamp=lambda: store.stamp(array),
            chunks=array.chunk_layout.read_chunk.shape,
            empty=empty,
            attrs=shared_attrs(attrs),
            record=record,
            dataset=store.location.removeprefix(Store.named(name).location),
        )

    def read(self, index: Index, *, sparse: bool) -> np.ndarray:
        store, array, region = self.store, self.array, self.array[index].translate_to[0]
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
        if self.shards:
            return block
        is_fill = np.isnan if fill != fill else fill.__eq__
        likely = [cell for cell, part in parts.items() if is_fill(block[tuple(r.start for r in part)])]
        blank = {cell for cell in likely if is_fill(block[parts[cell]]).all()}
        absent = blank - self.found(blank, STATED).keys()
        renamed = self.found(absent, OTHERS)
        for cell in () if store.remote or sparse else absent - renamed.keys():
            self.check_absent(self.keys(cell)[0])
        if renamed:
            # tensorstore decodes them from a store in memory, where they have the keys that it expects.
            spec = region.spec().to_json() | {"kvstore": "memory://"}
            copy, files = tensorstore().open(spec, open=True, assume_metadata=True).result(), store.keys()
            for cell, key, reading in [(cell, key, files.read(key)) for cell, key in renamed.items()]:
                content = UNPACK.get(Path(key).suffix, bytes)(reading.result().value)
                copy.kvstore.write(self.prefix + self.keys(cell)[0], content).result()
                block[parts[cell]] = copy[parts[cell]].read().result()
        return block
