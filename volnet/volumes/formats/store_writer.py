"""Writing a chunked store. It is built in the job's folder, and then renamed into place or uploaded."""

import json
import os
import re
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError, VolnetError
from volnet.files.atomic import keep_mode, sync, write_json
from volnet.geometry import Box, Triple, triple
from volnet.progress import Progress, Update
from volnet.volumes import VolumeInfo, VolumeName, WriteOptions
from volnet.volumes.cutting import chunks_within, default_chunks
from volnet.volumes.formats import metadata_files
from volnet.volumes.formats.store import Store, node_at
from volnet.volumes.metadata import SHARED_ATTRS
from volnet.volumes.names import enclosing_store
from volnet.volumes.writer import Writer

_CHUNK = re.compile(r"((c[./]?)?[0-9./]*|(-?\d+--?\d+_?){3}(\.\w{2,4})?|[0-9a-f]+\.shard)(\.__lock)?")
_LITTER = (".DS_Store", "Thumbs.db", ".zmetadata")
# What describes the voxels, and so means nothing once they are replaced.
_DESCRIPTIONS = {
    *SHARED_ATTRS,
    *("volnet", "ome", "multiscales", "_ARRAY_DIMENSIONS", "axis_names", "axes", "units", "voxel_size"),
    *("resolution", "offset", "pixelResolution", "transform", "downsamplingFactors", "version"),
    *("n5", "dimensions", "blockSize", "dataType", "compression"),
    *("@type", "type", "data_type", "num_channels", "scales"),
}


def _foreign(store: Store, keys: Iterable[str]) -> Iterator[str]:
    """The files among `keys`, and then the attributes, that are no part of a volume in `store`."""
    top = node_at(store)
    nodes = {"": top} | {f"{level}/": node_at(store / level) for level in top.levels}
    own = {folder + file for folder, node in nodes.items() for file in node.files}
    folders = [folder for folder in nodes if folder or (top.is_array and not top.levels)]
    for key in keys:
        is_chunk = any(key.startswith(each) and _CHUNK.fullmatch(key, len(each)) for each in folders)
        if not (is_chunk or key in own or key.endswith(_LITTER)):
            yield key
    for node in nodes.values():
        attrs = {*node.attrs, *(ome if isinstance(ome := node.attrs.get("ome"), dict) else ())}
        for key in sorted(attrs - (_DESCRIPTIONS if folders else {"n5"})):
            yield f'the attribute "{key}"'


def _is_chunk(key: str) -> bool:
    return key.rpartition("/")[2] not in metadata_files() and not key.endswith(_LITTER)


def _note_chunk_files(staged: Path) -> None:
    """Add their number to volnet's record, since an absent chunk reads as zeros, and nothing else tells."""
    count = sum(map(_is_chunk, _files(staged)))
    for path in filter(Path.is_file, map(staged.joinpath, metadata_files())):
        metadata = json.loads(path.read_bytes())
        if record := metadata.get("attributes", metadata).get("volnet"):
            record["chunk_files"] = count
            write_json(path, metadata)


def _files(root: Path) -> Iterator[str]:
    """Every file under a folder, as a key. A link to a folder counts as a file."""
    for folder, children, files in os.walk(root):
        links = [child for child in children if Path(folder, child).is_symlink()]
        above = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        yield from (above + name for name in (*files, *links))


def wait(future: Any, doing: str) -> Any:
    """The result of tensorstore's work, which reports a full disk or a lost server as a ValueError."""
    try:
        return future.result()
    except ValueError as error:
        cause = str(error).split(" [")[0][:400]
        raise VolnetError(f"Could not {doing}: {cause}. Mend that and repeat the command.") from error


class StoreWriter(Writer):
    """tensorstore replaces each chunk in one durable step, so there is nothing to flush."""

    array: Any = None

    def __init__(self, name: VolumeName, options: WriteOptions) -> None:
        super().__init__(name, options)
        self.store = Store.named(name)
        if name.location.startswith(("http://", "https://")):
            raise InputError(f"{name}: an http(s) address can only be read. Use a folder, s3:// or gs://.")
        root = enclosing_store(self.store.location)
        depth = self.store.location.removeprefix(root[1]).replace(os.sep, "/").count("/") if root else 0
        self.groups = [group for group, _ in self.store.ancestors(depth)][::-1]

    @property
    def staged(self) -> Path:
        """Beside the output whatever --scratch says, since only there can it be renamed."""
        return (self.scratch if self.store.remote else self.folder) / "store"

    def replaced(self) -> list[Path]:
        return []

    def exists(self) -> bool:
        for group in self.groups:
            node, inside = node_at(group), f"{self.store.relative_to(group)}/"
            if node.is_array or any(inside.startswith(f"{at}/") for at in node.levels):
                raise InputError(f"{self.name} lies inside the array {group.location}. Choose another name.")
        if not self.store.remote and self.path.is_file():
            raise InputError(f"{self.name} is a file, and {self.title} is a folder. Choose another name.")
        return any(self._keys())

    def _keys(self) -> Iterator[str]:
        if self.store.remote:
            return map(bytes.decode, wait(self.store.keys().list(), f"list {self.name}"))
        return _files(self.path)

    def refuse_losses(self) -> None:
        if other := next(_foreign(self.store, self._keys()), None):
            inside = f", such as {self.name.location.rstrip('/')}/main"
            raise InputError(
                f"{self.name} holds other data, such as {other}, which would be lost. Move that, or choose "
                f"another name{'' if node_at(self.store).is_array else inside}."
            )

    def has_lost_files(self, record: Mapping[str, Any]) -> bool:
        return sum(map(_is_chunk, self._keys())) < record.get("chunk_files", 0)

    def is_half_published(self) -> bool:
        return (self.folder / "replaced").exists() if self.store.remote else not self.staged.exists()

    @abstractmethod
    def open_array(self, *, fresh: bool) -> Any:
        """The staged array, as `(z, y, x)` or `(c, z, y, x)` counted from 0."""

    def group_files(self, group: Store) -> dict[str, Any]:
        """The JSON files that make a folder above the output a group."""
        return {}

    def choose_chunks(self, info: VolumeInfo, block: Triple | None) -> Triple:
        chunks = self.options.chunks or (chunks_within(info, block) if block else default_chunks(info))
        return triple(map(min, chunks, info.shape))

    def open(self, *, fresh: bool) -> None:
        self.staged.mkdir(parents=True, exist_ok=True)
        self.array = self.open_array(fresh=fresh)

    def _parts(self, box: Box) -> Iterator[tuple[tuple[Any, ...], slice]]:
        """For each time point that `box` meets, an index into the array, and its sections within the box."""
        yield (..., *box.slices), slice(None)

    def write(self, box: Box, array: np.ndarray) -> None:
        for index, sections in self._parts(box):
            part = array[..., sections, :, :]
            writing = self.array[index].write(part, can_reference_source_data_indefinitely=True)
            wait(writing, f"write the region {box} of {self.name}")

    def read(self, box: Box) -> np.ndarray:
        doing = f"read the region {box} of {self.name}"
        return np.concatenate([wait(self.array[index].read(), doing) for index, _ in self._parts(box)], -3)

    def close(self) -> None:
        self.array = None

    def finish(self, progress: Progress) -> None:
        for stale in self.staged.rglob("*.__lock"):  # chunks that a kill caught half written
            stale.unlink()

    def publish(self, progress: Progress) -> None:
        _note_chunk_files(self.staged)
        for group in self.groups:
            for key, content in self.group_files(group).items():
                if group.json(key) is None:
                    wait(group.keys().write(key, json.dumps(content)), f"write {group.location}")
        if self.store.remote:
            self._upload(progress)
        elif self.staged.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists():
                keep_mode(self.path, self.staged)
                self.path.rename(self.folder / "replaced")
            self.staged.rename(self.path)
            sync(self.path.parent)

    def _upload(self, progress: Progress) -> None:
        """The old metadata go first and the new come last, so no reader takes half an array for whole."""
        keys, doing = self.store.keys(), f"upload to {self.name}"
        if not (listed := self.folder / "replaced").exists():  # a repeat deletes no more than was checked
            write_json(listed, list(self._keys()))
        chunks, metadata = _batches(json.loads(listed.read_bytes()))
        for batch in metadata + chunks:
            for future in [keys.write(key, None) for key in batch]:
                wait(future, doing)
        chunks, metadata = _batches(list(_files(self.staged)))
        for done, batch in enumerate(uploads := chunks + metadata, 1):
            for future in [keys.write(key, (self.staged / key).read_bytes()) for key in batch]:
                wait(future, doing)
            progress(Update("Uploading", done, len(uploads), "batches"))


def _batches(keys: list[str]) -> tuple[list[list[str]], list[list[str]]]:
    """The chunks 32 at a time, and the metadata files one by one, the deepest first."""
    chunks = list(filter(_is_chunk, keys))
    metadata = sorted((key for key in keys if not _is_chunk(key)), key=lambda key: -key.count("/"))
    return [chunks[at : at + 32] for at in range(0, len(chunks), 32)], [[key] for key in metadata]
