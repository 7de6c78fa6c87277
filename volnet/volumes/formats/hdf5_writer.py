"""Writing HDF5, which does not survive a kill while it is open for writing.

Blocks are staged in a small HDF5 file's contiguous dataset, by plain writes, so the library never has it
open. Often that file is the output. Otherwise it is packed into a new file, or into a copy of the file that
holds the user's other data, which then takes the old one's place.
"""

import itertools
import json
import os
import shutil
import time
import zlib
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np

from volnet.errors import InputError, VolnetError
from volnet.files.atomic import move_file, sync
from volnet.geometry import Triple, triple
from volnet.machine import format_bytes, usable_cores
from volnet.progress import Progress, Update
from volnet.volumes.cutting import cut, default_chunks, pieces, read_samples
from volnet.volumes.formats import blamed_on
from volnet.volumes.formats.hdf5_file import STAMP_ATTR, close_readers, file_stamp, open_file, writing
from volnet.volumes.metadata import shared_attrs
from volnet.volumes.partial import DEFAULT_DATASET
from volnet.volumes.source import file_stamps
from volnet.volumes.volume import VolumeInfo
from volnet.volumes.writer import FlatWriter


def _deflate(array: np.ndarray) -> bytes:
    """A chunk as HDF5's gzip filter stores it. Unlike the library, zlib lets threads work side by side."""
    return zlib.compress(np.ascontiguousarray(array).data, level=1)


class Writer(FlatWriter):
    title = "HDF5"
    accepts = ("chunks", "compression")
    holds_time = True

    @property
    def dataset(self) -> str:
        return self.name.dataset or DEFAULT_DATASET

    def exists(self) -> bool:
        if not super().exists():
            return False
        if not h5py.is_hdf5(self.path):
            if (is_taken := self.path.stat().st_size > 0) and self.name.dataset:
                raise InputError(f"{self.path} is not an HDF5 file. Move it, or choose another name.")
            return is_taken
        with blamed_on(self.path, "it cannot be read, so nothing can be added"), open_file(self.path) as file:
            parts = self.dataset.split("/")
            for parent in ("/".join(parts[:count]) for count in range(2, len(parts))):
                link, where = file.get(parent, getlink=True), f'{self.name}: "{parent}"'
                if isinstance(link, h5py.ExternalLink):
                    raise InputError(f"{where} is a link into {link.filename}. Name that file instead.")
                if link is not None and ((item := file.get(parent)) is None or item.file != file):
                    raise InputError(f"{where} is a link out of the file. Choose another name.")
                if isinstance(file.get(parent), h5py.Dataset):
                    raise InputError(f"{where} is a dataset and not a group. Choose another name.")
            if isinstance(file.get(self.dataset), h5py.Group):
                raise InputError(f"{self.name} is a group. Name a dataset in it, as in {self.dataset}/main.")
            return self.dataset in file

    def replaced(self) -> list[Path]:
        return [] if h5py.is_hdf5(self.path) else [self.path]

    def check(self, info: VolumeInfo) -> None:
        if self.path.suffix.lower() == ".mat" and not self.path.exists():
            raise InputError(f"{self.name}: volnet writes no MATLAB header. Write .h5, which h5read opens.")
        if np.prod(np.minimum(self.options.chunks or 1, info.shape)) * info.dtype.itemsize >= 1 << 32:
            raise InputError(f"{self.name}: an HDF5 chunk must be under 4 GB. Give smaller --chunks.")

    def _describe(self, dataset: h5py.Dataset) -> None:
        info = self.info
        native = {"resolution": info.voxel_size, "offset": info.offset, **shared_attrs(info.attrs)}
        dataset.attrs.update({key: value for key, value in native.items() if value is not None})
        dataset.attrs["volnet"] = json.dumps(self.record())
        for dimension, axis in zip(dataset.dims, info.file_axes, strict=True):
            dimension.label = axis

    def create(self) -> None:
        if self._holds_other_data() and not self.options.in_place:
            needed = self.path.stat().st_size
            if (free := shutil.disk_usage(self.folder).free) < needed:
                raise InputError(
                    f"{self.path} is changed in a copy, which needs {format_bytes(needed)}, and its disk has "
                    f"{format_bytes(free)} free. Free some space, or write another file."
                )
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        properties.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
        shape, dtype = self.info.file_shape, self.info.dtype.newbyteorder("<")
        with writing(self.staged, "w") as (file, _):
            dataset = file.create_dataset(self.dataset, shape, dtype, dcpl=properties, fill_time="never")
            self._describe(dataset)

    def data_offset(self) -> int:
        with open_file(self.staged) as file:
            return file[self.dataset].id.get_offset()

    def _holds_other_data(self) -> bool:
        if not self.path.exists() or not h5py.is_hdf5(self.path):
            return False
        with open_file(self.path) as file:
            group = file
            for part in self.dataset.split("/")[1:]:
                if list(group) != [part] or set(group.attrs) - {STAMP_ATTR} or file.userblock_size:
                    return True
                group = group.get(part)
        return False

    def _is_worth_compressing(self) -> bool:
        if self.options.compression != "auto":
            return self.options.compression == "gzip"
        blocks = read_samples(self, voxels=1 << 16)
        return 2 * sum(len(_deflate(block)) for block in blocks) < sum(block.nbytes for block in blocks)

    def publish(self, progress: Progress) -> None:
        if not self.staged.exists():
            return
        self.open(fresh=False)
        compress = self._is_worth_compressing()
        shared = self._holds_other_data()
        close_readers(self.path)
        if not (shared or compress or self.options.chunks):
            self.close()
            return move_file(self.staged, self.path, self.folder)
        draft = self.path if shared and self.options.in_place else self.packed
        try:
            if not shared:
                self._pack(draft, None, compress, progress)
            elif draft == self.path:
                self._add_in_place(compress, progress)
            else:
                self._add_to_copy(draft, compress, progress)
            self.close()
            move_file(draft, self.path, self.folder)
        finally:
            self.packed.unlink(missing_ok=True)  # gives the space back when the disk was full

    def _add_in_place(self, compress: bool, progress: Progress) -> None:
        with open_file(self.path) as old:
            stamp = file_stamp(old)
        open_file(self.path, "r+").close()  # which is refused while another program has it open
        with open_file(self.path):  # held open, so that no other program writes meanwhile
            self._pack(self.path, stamp, compress, progress)

    def _add_to_copy(self, copy: Path, compress: bool, progress: Progress) -> None:
        with open_file(self.path) as old:
            stamp, copied = file_stamp(old), file_stamps([self.path])
            shutil.copy(self.path, copy)
        self._pack(copy, stamp, compress, progress)
        if file_stamps([self.path]) != copied:
            raise VolnetError(
                f"Another program changed {self.path} while {self.dataset} was added to a copy of it. "
                "Repeat the command, without --overwrite to keep the finished blocks."
            )

    def _pack(self, path: Path, stamp: list[int] | None, compress: bool, progress: Progress) -> None:
        info, frame = self.info, self.info.frame
        chunks = triple(map(min, self.options.chunks or default_chunks(frame), frame.shape))
        with writing(path, "r+" if stamp else "w") as (file, check):
            # Under another name until it is whole, since the file may be the user's own.
            draft = f"{self.dataset}.{self.recipe.fingerprint[:8]}.partial"
            file.pop(draft, None)
            dataset = file.create_dataset(
                draft,
                info.file_shape,
                info.dtype.newbyteorder("<"),
                chunks=(1, *chunks)[-len(info.file_shape) :],
                **({"compression": "gzip", "compression_opts": 1} if compress else {}),
            )
            try:
                for update in self._copy_chunks(dataset, chunks, compress):
                    check()
                    progress(update)
                self._describe(dataset)
            except BaseException:
                del file[draft]
                raise
            file.pop(self.dataset, None)
            file.move(draft, self.dataset)
            # An even second in the past, which every file system can hold and no later write can produce.
            moment = (int(time.time()) - 1) // 2 * 2 * 10**9
            if stamp:
                file.attrs[STAMP_ATTR] = [*stamp, moment]
        if stamp:
            os.utime(path, ns=(moment, moment))
        sync(path)

    def _copy_chunks(self, dataset: h5py.Dataset, chunks: Triple, compress: bool) -> Iterator[Update]:
        def encode(part: np.ndarray) -> bytes | memoryview:
            if part.shape != chunks:  # a chunk at the edge is stored whole
                part = np.pad(part, [(0, full - size) for full, size in zip(chunks, part.shape, strict=True)])
            return _deflate(part) if compress else np.ascontiguousarray(part).view(np.uint8).reshape(-1).data

        frame, count = self.info.frame, self.info.time_points
        boxes = list(itertools.product(np.ndindex((count,) if count else ()), pieces(frame, chunks)))
        with ThreadPoolExecutor(usable_cores()) as pool:
            for done, (time_point, box) in enumerate(boxes, 1):
                array = self.read(box.shift((sum(time_point) * frame.shape[0], 0, 0)))
                parts = {
                    (*time_point, *channel, *chunk.start): array[*channel, *chunk.relative_to(box).slices]
                    for channel in np.ndindex(array.shape[:-3])
                    for chunk in cut(box, chunks)
                }
                for start, data in zip(parts, pool.map(encode, parts.values()), strict=True):
                    dataset.id.write_direct_chunk(start, data)
                yield Update("Packing", done, len(boxes), "blocks")
