"""A folder or glob of TIFF or PNG slices."""

import contextlib
import dataclasses
import functools
import json
import logging
import os
import struct
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import sync, write_json
from volnet.files.recipe import fingerprint
from volnet.geometry import Box, format_shape
from volnet.machine import usable_cores
from volnet.progress import Progress, Update
from volnet.volumes import AS_STATED, ReadOptions, VolumeInfo, WriteOptions
from volnet.volumes.formats import Format, picture, tiff
from volnet.volumes.formats.slice_names import numbered_pictures, pictures_of, slices_of
from volnet.volumes.metadata import RECORD, read_record
from volnet.volumes.names import VolumeName, format_of_suffix
from volnet.volumes.partial import place_of
from volnet.volumes.source import Index, Source, StoredVolume, file_stamps
from volnet.volumes.writer import FlatWriter

log = logging.getLogger(__name__)

RECORDS = "volnet.json"  # beside the slices


def listing(paths: list[Path]) -> str:
    return fingerprint([(path.name, path.stat().st_size) for path in paths])


def read_records(folder: Path) -> list[dict[str, Any]]:
    """A record for each series of slices that volnet wrote here, the latest first."""
    if not (notes := folder / RECORDS).is_file() or b'"listing"' not in (text := notes.read_bytes()):
        return []
    record = read_record(text, notes)
    return [record, *(read_record(other, notes) for other in record.pop("others", ()))]


def _open_slice(path: Path, in_colour: bool) -> StoredVolume:
    name, format = VolumeName(str(path), str(path)), format_of_suffix(path.name)
    assert format
    if in_colour:
        format = dataclasses.replace(format, read=functools.partial(picture.read, in_colour=True))
    return StoredVolume(name, format, format.open(name, AS_STATED), AS_STATED)


def _describe(info: VolumeInfo) -> str:
    channels = f" with {info.channels} channels" if info.channels else ""
    return f"{format_shape(info.shape[1:])} {info.dtype.name}{channels}"


def read(name: VolumeName, options: ReadOptions) -> Source:
    paths, infos = slices_of(name), []
    if absent := next((path for path in paths if not path.exists()), None):
        raise InputError(f"{absent} is a broken link, or only in iCloud. Put it back, or download it.")
    in_colour = picture.palettes_conflict(paths)
    for path in paths:
        with _open_slice(path, in_colour) as volume:
            infos.append(volume.info)
        if infos[-1].shape[0] > 1:
            raise InputError(
                f"{path} has {infos[-1].shape[0]} sections, and a slice has one. Name that file itself, "
                "or join several stacks with volnet convert --concat z."
            )
        if (this := _describe(infos[-1])) != (usual := _describe(infos[0])):
            raise InputError(
                f"{name}: {paths[0].name} is {usual}, but {path.name} is {this}. "
                "Save every slice in one size and type, or move the odd one out."
            )
    first, notes = infos[0], paths[0].parent / RECORDS
    records, listed = read_records(notes.parent), listing(paths)
    record = next((record for record in records if record.get("listing") == listed), {})
    if records and not record:
        log.warning(f"{notes} was written for other slices than these, and is ignored.")

    def read_region(index: Index) -> np.ndarray:
        channels, sections, rows, columns = index
        box = Box((0, rows.start, columns.start), (1, rows.stop, columns.stop))
        array = np.empty([r.stop - r.start for r in index], first.dtype)

        def read_slice(z: int) -> None:
            with _open_slice(paths[z], in_colour) as volume:
                array[:, z - sections.start] = volume.read(box).reshape(-1, *box.shape[1:])[channels]

        with ThreadPoolExecutor(usable_cores()) as pool:
            list(pool.map(read_slice, range(sections.start, sections.stop)))
        return array

    shape = (first.channels or 1, len(paths), *first.shape[1:])
    source = Source(shape, first.dtype, read_region, "czyx", colour=first.colour, record=record)
    if chunks := first.chunks or (first.shape if volume.format.decodes_sections else None):
        source.chunks = (shape[0], *chunks)
    source.stamp = lambda: file_stamps(paths)
    return source


def _mark(path: Path) -> str:
    """By which volnet knows a slice again. A copy that the user put aside under another name is theirs."""
    return f"volnet slice {fingerprint(path.name)[:8]}"


def _is_marked(path: Path) -> bool:
    import tifffile

    with contextlib.suppress(OSError, ValueError, IndexError, struct.error):
        if format_of_suffix(path.name) == tiff.FORMAT:
            with tifffile.TiffFile(path) as file:
                return file.pages.first.software == _mark(path)
        with path.open("rb") as file:
            return _mark(path).encode() in file.read(512)
    return False


class Writer(FlatWriter):
    """Slices take the place of those that volnet wrote before, and the folder's other files stay."""

    title = "a folder of slices"

    def __init__(self, name: VolumeName, options: WriteOptions) -> None:
        super().__init__(name, options)
        self.pattern = name.path.name if name.is_glob else "*.tif"
        self.path = Path(place_of(name))
        self.png = self.pattern.lower().endswith(".png")
        if not self.png and format_of_suffix(self.pattern) != tiff.FORMAT:
            raise InputError(f"{name}: slices are written as TIFF or PNG. End the name with *.tif or *.png.")
        self.dtypes = picture.Writer.dtypes if self.png else tiff.Writer.dtypes
        self.accepts = () if self.png else ("compression",)

    def exists(self) -> bool:
        if self.path.is_file():
            raise InputError(f"{self.name} is a file, and slices go in a folder. Choose another name.")
        return bool(pictures_of(self.name))

    def replaced(self) -> list[Path]:
        return numbered_pictures(self.name)

    def refuse_losses(self) -> None:
        paths, records = self.replaced(), read_records(self.path)
        listed = listing(paths) if all(map(Path.is_file, paths)) else None
        # The first release marked no slices, and only listed them.
        unmarked = any(record.get("listing") == listed and not record.get("marked") for record in records)
        others = [] if unmarked else [path for path in paths if not _is_marked(path)]
        if not records and os.path.lexists(self.path / RECORDS):
            others.append(self.path / RECORDS)
        if others:
            raise InputError(
                f"{self.name} holds files that volnet did not write, such as {others[0].name}. They would be "
                "lost, or taken for slices. Move them, or choose another folder."
            )

    def is_half_published(self) -> bool:
        return (self.folder / "replaced").exists()

    def check(self, info: VolumeInfo) -> None:
        if self.png:
            picture.check_png(self.name, info)

    def _names(self) -> list[str]:
        digits = max(len(str(self.info.shape[0] - 1)), 4)
        return [self.pattern.replace("*", f"{z:0{digits}}") for z in range(self.info.shape[0])]

    def _save(self, z: int, path: Path) -> None:
        import tifffile

        section = self.read(Box.of((1, *self.info.shape[1:]), (z, 0, 0)))[..., 0, :, :]
        if self.png:
            record = json.dumps({"version": RECORD.version, "mark": _mark(path)})
            return picture.save_png(path, section, record)
        colour = self.info.colour
        tifffile.imwrite(
            path,
            np.moveaxis(section, 0, -1) if colour else section,
            photometric="rgb" if colour else "minisblack",
            compression="zlib" if self.options.compression == "gzip" else None,
            software=_mark(path),
            metadata={"axes": "YXS" if colour else "CYX"[-section.ndim :]},
        )
        sync(path)

    def finish(self, progress: Progress) -> None:
        (self.folder / "slices").mkdir(exist_ok=True)
        paths = [self.folder / "slices" / name for name in self._names()]
        with ThreadPoolExecutor(usable_cores()) as pool:  # leaving the loop cancels those not yet begun
            for done, _ in enumerate(pool.map(self._save, range(len(paths)), paths), 1):
                progress(Update("Writing slices", done, len(paths), "slices"))

    def publish(self, progress: Progress) -> None:
        names = self._names()
        self.path.mkdir(parents=True, exist_ok=True)
        if not (note := self.folder / "replaced").exists():  # a repeat deletes no more than was checked
            paths = self.replaced()
            write_json(note, {"names": [path.name for path in paths], "listing": listing(paths)})
        old = json.loads(note.read_bytes())
        for name in set(old["names"]) - set(names):
            (self.path / name).unlink(missing_ok=True)
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # moved before a kill
                (self.folder / "slices" / name).replace(self.path / name)
        listed = listing([self.path / name for name in names])
        gone = (old["listing"], listed)
        others = [each for each in read_records(self.path) if each.get("listing") not in gone]
        record = self.record("voxel_size", "offset")
        write_json(self.path / RECORDS, record | {"listing": listed, "marked": True, "others": others})


FORMAT = Format("slices", read, Writer, file_per_section=True, decodes_sections=True)
