"""A folder or glob of TIFF or PNG slices."""

import logging
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, format_shape
from volnet.machine import usable_cores
from volnet.volumes import formats
from volnet.volumes.formats.picture import palettes_conflict
from volnet.volumes.formats.slice_names import slices_of
from volnet.volumes.formats.slice_records import RECORD, listing, read_records
from volnet.volumes.names import VolumeName, format_of_suffix
from volnet.volumes.options import AS_STATED, ReadOptions
from volnet.volumes.source import Index, Source, StoredVolume, file_stamps
from volnet.volumes.volume import VolumeInfo

log = logging.getLogger(__name__)


def _open_slice(path: Path, form: str | None) -> StoredVolume:
    name, format = VolumeName(str(path), str(path), format=form), str(format_of_suffix(path.name))
    return StoredVolume(name, format, formats.reader(format)(name, AS_STATED), AS_STATED)


def _describe(info: VolumeInfo) -> str:
    return f"{format_shape(info.shape[1:])} {info.dtype.name}" + (
        f" with {info.channels} channels" if info.channels else ""
    )


def read(name: VolumeName, options: ReadOptions) -> Source:
    paths, infos = slices_of(name), []
    form = "colours" if palettes_conflict(paths) else None
    for path in paths:
        with _open_slice(path, form) as volume:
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
    records, listed = read_records(notes.parent), listing(paths)
    record = next((record for record in records if record.get("listing") == listed), {})
    if records and not record:
        log.warning(f"{notes} was written for other slices than these, and is ignored.")

    def read_region(index: Index) -> np.ndarray:
        channels, sections, rows, columns = index
        box = Box((0, rows.start, columns.start), (1, rows.stop, columns.stop))
        array = np.empty([r.stop - r.start for r in index], first.dtype)

        def read_slice(z: int) -> None:
            with _open_slice(paths[z], form) as volume:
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
