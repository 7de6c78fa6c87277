"""A folder or glob of TIFF or PNG slices. volnet's record is the file `volnet.json` among them."""

import contextlib
import logging
import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import tifffile

from volnet.errors import InputError
from volnet.files.atomic import sync, write_json
from volnet.geometry import Box, format_shape
from volnet.machine import usable_cores
from volnet.progress import Progress, Update
from volnet.volumes import formats
from volnet.volumes.formats import tiff_writer
from volnet.volumes.formats.picture import PNG_DTYPES, check_png, save_png
from volnet.volumes.formats.slice_names import pictures_of, slices_of
from volnet.volumes.metadata import make_record, read_record
from volnet.volumes.names import VolumeName, format_of_suffix
from volnet.volumes.options import AS_STATED, ReadOptions, WriteOptions
from volnet.volumes.source import Index, Source, StoredVolume, file_stamps
from volnet.volumes.volume import VolumeInfo, fingerprint
from volnet.volumes.writer import FlatWriter

log = logging.getLogger(__name__)

RECORD = "volnet.json"


def _open_slice(path: Path) -> StoredVolume:
    name, format = VolumeName(str(path), str(path)), str(format_of_suffix(path.name))
    return StoredVolume(name, format, formats.reader(format)(name, AS_STATED), AS_STATED)


def _describe(info: VolumeInfo) -> str:
    return f"{format_shape(info.shape[1:])} {info.dtype.name}" + (
        f" with {info.channels} channels" if info.channels else ""
    )


def _listing(paths: list[Path]) -> str:
    return fingerprint([(path.name, path.stat().st_size) for path in paths])


def read(name: VolumeName, options: ReadOptions) -> Source:
    paths, infos = slices_of(name), []
    for path in paths:
        with _open_slice(path) as volume:
            infos.append(volume.info)
        if infos[-1].shape[0] > 1:
            raise InputError(
                f"{path} has {infos[-1].shape[0]} sections, and a slice has one. Name that file itself, "
                "or join several stacks with volnet convert --concat z."
            )
        if _describe(infos[-1]) != _describe(infos[0]):
            raise InputError(
                f"{name}: {paths[0].name} is {_describe(infos[0])}, "
                f"but {path.name} is {_describe(infos[-1])}. "
                "Save every slice in one size and type, or move the odd one out."
            )
    first, notes = infos[0], paths[0].parent / RECORD
    record = read_record(notes.read_bytes(), notes) if notes.is_file() else {}
    if record and record.get("listing") != _listing(paths):
        log.warning(f"{notes} was written for other slices than these, and is ignored.")
        record = {}

    def read_region(index: Index) -> np.ndarray:
        channels, sections, rows, columns = index
        box = Box((0, rows.start, columns.start), (1, rows.stop, columns.stop))
        array = np.empty([r.stop - r.start for r in index], first.dtype)

        def read_slice(z: int) -> None:
            with _open_slice(paths[z]) as volume:
                array[:, z - sections.start] = volume.read(box).reshape(-1, *box.shape[1:])[channels]

        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(read_slice, range(sections.start, sections.stop)))
        return array

    shape = (first.channels or 1, len(paths), *first.shape[1:])
    chunks = first.chunks or (first.shape if format_of_suffix(paths[0].name) == "picture" else None)
    return Source(
        shape,
        first.dtype,
        read_region,
        lambda: file_stamps(paths),
        "czyx",
        chunks=chunks and (shape[0], *chunks),
        colour=first.colour,
        record=record,
    )


class Writer(FlatWriter):
    """Slices take the place of the folder's old ones, and its other files stay."""

    title = "a folder of slices"

    def __init__(self, name: VolumeName, options: WriteOptions) -> None:
        super().__init__(name, options)
        self.pattern = name.path.name if name.is_glob else "*.tif"
        self.path = Path(os.path.realpath(name.path.parent if name.is_glob else name.path))
        self.png = self.pattern.lower().endswith(".png")
        if not self.png and format_of_suffix(self.pattern) != "tiff":
            raise InputError(f"{name}: slices are written as TIFF or PNG. End the name with *.tif or *.png.")
        self.dtypes = PNG_DTYPES if self.png else tiff_writer.Writer.dtypes
        self.accepts = () if self.png else ("compression",)

    def exists(self) -> bool:
        if self.path.is_file():
            raise InputError(f"{self.name} is a file, and slices go in a folder. Choose another name.")
        return bool(pictures_of(self.name))

    def replaced(self) -> list[Path]:
        return pictures_of(self.name)

    def check(self, info: VolumeInfo) -> None:
        if self.png:
            check_png(self.name, info)

    def _names(self) -> list[str]:
        digits = max(len(str(self.info.shape[0] - 1)), 4)
        return [self.pattern.replace("*", f"{z:0{digits}}") for z in range(self.info.shape[0])]

    def _save(self, z: int, path: Path) -> None:
        section = self.read(Box.of((1, *self.info.shape[1:]), (z, 0, 0)))[..., 0, :, :]
        if self.png:
            return save_png(path, section)
        colour = self.info.colour
        tifffile.imwrite(
            path,
            np.moveaxis(section, 0, -1) if colour else section,
            photometric="rgb" if colour else "minisblack",
            compression="zlib" if self.options.compression == "gzip" else None,
            metadata={"axes": "YXS" if colour else "CYX"[-section.ndim :]},
        )
        sync(path)

    def finish(self, progress: Progress) -> None:
        (self.folder / "slices").mkdir(exist_ok=True)
        paths = [self.folder / "slices" / name for name in self._names()]
        pool = ThreadPoolExecutor(usable_cores())
        try:
            for done, _ in enumerate(pool.map(self._save, range(len(paths)), paths), 1):
                progress(Update("Writing slices", done, len(paths), "slices"))
        finally:
            pool.shutdown(cancel_futures=True)

    def publish(self, progress: Progress) -> None:
        names = self._names()
        self.path.mkdir(exist_ok=True)
        for old in {path.name for path in pictures_of(self.name)} - set(names):
            (self.path / old).unlink()
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # moved before a kill
                (self.folder / "slices" / name).replace(self.path / name)
        record = make_record(self.info, self.fingerprint, "voxel_size", "offset")
        write_json(self.path / RECORD, record | {"listing": _listing([self.path / name for name in names])})
        sync(self.path)
