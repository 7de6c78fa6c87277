"""Writing a chunked store. It is built in the job's folder, and then renamed into place or uploaded."""

import json
import os
import shutil
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import keep_mode, sync
from volnet.geometry import Box, Triple, triple
from volnet.progress import Progress
from volnet.volumes import VolumeInfo, VolumeName, WriteOptions
from volnet.volumes.cutting import chunks_within, default_chunks
from volnet.volumes.formats.store import Store, node_at, wait
from volnet.volumes.formats.store_files import (
    delete_drafts,
    files_under,
    foreign,
    is_chunk_file,
    note_chunk_files,
)
from volnet.volumes.formats.upload import Upload
from volnet.volumes.names import enclosing_store
from volnet.volumes.writer import Writer


class StoreWriter(Writer):
    """tensorstore replaces each chunk in one durable step, so there is nothing to flush."""

    array: Any = None
    levels_written = 0
    """How many of the `levels` the job's tasks write, which `finish` then leaves alone."""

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

    @property
    def upload(self) -> Upload:
        return Upload(self.store, self.folder, is_shared=bool(self.options.scratch))

    @property
    def files_hold_channels(self) -> bool:
        return False

    @property
    def levels(self) -> list[VolumeInfo]:
        """The coarser levels of its pyramid."""
        return []

    def write_level(self, level: int, box: Box) -> None:
        """Fill whole files of a level, counted from 1. The level before it is finished."""
        raise NotImplementedError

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
        return iter(self.upload.present()) if self.store.remote else files_under(self.path)

    def refuse_losses(self) -> None:
        if other := next(foreign(self.store, self._keys()), None):
            inside = f", such as {self.name.location.rstrip('/')}/main"
            raise InputError(
                f"{self.name} holds other data, such as {other}, which would be lost. Move that, or choose "
                f"another name{'' if node_at(self.store).is_array else inside}."
            )

    def has_lost_files(self, record: Mapping[str, Any]) -> bool:
        return sum(map(is_chunk_file, self._keys())) < record.get("chunk_files", 0)

    def is_half_published(self) -> bool:
        return self.upload.is_begun() if self.store.remote else not self.staged.exists()

    @abstractmethod
    def open_array(self, *, fresh: bool) -> Any:
        """The staged array, as `(z, y, x)` or `(c, z, y, x)` counted from 0."""

    def group_files(self, group: Store) -> dict[str, Any]:
        """The JSON files that make a folder above the output a group."""
        return {}

    def file_shapes(self, info: VolumeInfo, block: Triple | None) -> list[Triple]:
        chunks = self.options.chunks or (chunks_within(info, block) if block else default_chunks(info))
        return [triple(map(min, chunks, info.shape))]

    def open(self, *, fresh: bool) -> None:
        self.staged.mkdir(parents=True, exist_ok=True)
        self.array = self.open_array(fresh=fresh)

    def clear(self) -> None:
        """Delete what is staged. The metadata go last, so that a kill leaves no chunk to be misread."""
        self.close()
        if self.store.remote:
            self.upload.forget()
        for key in list(filter(is_chunk_file, files_under(self.staged))):
            (self.staged / key).unlink()
        shutil.rmtree(self.staged)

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
        delete_drafts(self.staged)

    def publish(self, progress: Progress) -> None:
        note_chunk_files(self.staged)
        for group in self.groups:
            for key, content in self.group_files(group).items():
                if group.json(key) is None:
                    wait(group.keys().write(key, json.dumps(content)), f"write {group.location}")
        if self.store.remote:
            self.upload.finish(self.staged, progress)
        elif self.staged.exists():
            self.path.parent.mkdir(parents=True, exist_ok=True)
            if self.path.exists():
                keep_mode(self.path, self.staged)
                self.path.rename(self.folder / "replaced")
            self.staged.rename(self.path)
            sync(self.path.parent)
