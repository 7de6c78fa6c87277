"""From a name to a volume: find the format, and refuse what is missing or unfinished."""

import dataclasses
import logging
import os
from typing import Any

import numpy as np

from volnet.errors import InputError, did_you_mean
from volnet.geometry import parse_region
from volnet.machine import format_bytes, usable_memory
from volnet.volumes import formats
from volnet.volumes.formats import NO_FORMAT, Format, blamed_on
from volnet.volumes.formats.slice_names import pictures_of
from volnet.volumes.formats.store import format_at
from volnet.volumes.names import (
    Name,
    VolumeName,
    enclosing_store,
    format_of_folder,
    format_of_suffix,
    parse_name,
)
from volnet.volumes.options import AS_STATED, ReadOptions
from volnet.volumes.partial import DEFAULT_DATASET, UnfinishedError, find_job, place_of
from volnet.volumes.source import StoredVolume
from volnet.volumes.volume import Volume

log = logging.getLogger(__name__)


def open_volume(name: Name, options: ReadOptions = AS_STATED, *, output: Name | None = None) -> Volume:
    """Open a volume to read by region.

    `output` is what the command will write. Where that goes into this very file or store, it does not count
    when its only array is meant, so the command can be repeated.
    """
    parsed = parse_name(name)
    job = find_job(parsed)
    # An output that is being put in place may be a mix of old and new files. One HDF5 file cannot be.
    if job and job.whole and not (format_of_suffix(parsed.location) or NO_FORMAT).has_datasets:
        raise UnfinishedError(parsed, job)
    try:
        volume = _open(parsed, options, None if output is None else parse_name(output))
    except InputError:
        if job:
            raise UnfinishedError(parsed, job) from None
        raise
    if job and (not volume.format.has_datasets or volume.source.dataset == (job.dataset or DEFAULT_DATASET)):
        log.warning(f"{parsed} has an unfinished replacement. Reading the old volume.")
    if volume.info.voxel_size is None and options.overrule:
        log.info(f"{parsed} states no voxel size. Give --voxel-size z,y,x in nm if it is known.")
    return volume


def read_volume(
    name: Name, *, region: str | None = None, axes: str | None = None, input_dtype: Any = None
) -> np.ndarray:
    """Read a volume, or its `region` "z0:z1,y0:y1,x0:x1", as `(z, y, x)` or `(channel, z, y, x)`.

    `axes` is the stored order where the file does not say, such as "zyxc", and `input_dtype` is the type of a
    raw tensor. The values and the order of the channels are the stored ones.
    """
    with open_volume(name, ReadOptions(axes, input_dtype=input_dtype)) as volume:
        box = volume.info.box if region is None else parse_region(str(region), volume.info.shape)
        if (needed := box.size * volume.info.voxel_bytes) > usable_memory():
            raise InputError(
                f"{name} takes {format_bytes(needed)}, which is more than the memory. Read a region."
            )
        return volume.read(box)


def _open(name: VolumeName, options: ReadOptions, output: VolumeName | None) -> StoredVolume:
    with blamed_on(name, "it cannot be read"):
        format = _input_format(name)
    if output and (format.is_store or place_of(output) == place_of(name)):
        inside = place_of(output).removeprefix(place_of(name)).replace(os.sep, "/")
        name = dataclasses.replace(name, besides=inside or output.dataset or DEFAULT_DATASET)
    source = format.open(name, options)
    try:
        return StoredVolume(name, format, source, options)
    except InputError:
        source.close()
        raise


def _input_format(name: VolumeName) -> Format:
    path, store, slices = name.path, enclosing_store(name.location), formats.known()["slices"]
    if name.remote:
        return name.format or (store[0] if store else format_at(name))
    if name.is_glob or (not path.exists() and pictures_of(name)):
        return slices
    if path.is_dir():
        format = name.format or format_of_folder(path) or (store[0] if store else None)
        return format or formats.first(lambda each: each.is_store and each.detect(name)) or slices
    if not path.exists():
        near = did_you_mean(path.name, sorted(os.listdir(path.parent))) if path.parent.is_dir() else ""  # noqa: PTH208
        hint = near if near.startswith("Did") else "Check the path."
        raise InputError(f"{name}: there is no file or folder {path}. {hint}")
    if not path.is_file():
        raise InputError(f"{name} is a pipe or a device, which cannot be read by region. Save it as a file.")
    with path.open("rb") as file:
        head = file.read(1024)
    if not head:
        raise InputError(f"{name} is an empty file. Copy or write it again.")
    named = format_of_suffix(path.name) or (formats.known()["hdf5"] if name.dataset else None)
    marked = formats.first(lambda each: any(head.startswith(mark, at) for at, mark in each.marks))
    if not marked or marked != named:  # where the two agree, no other sign counts
        marked = formats.first(lambda each: not each.is_store and each.detect(name)) or marked
    if not (format := marked or named) or format.is_store:
        raise InputError(
            f"{name} is in no format that volnet reads: {formats.usual_suffixes()}. "
            f"If it is a raw tensor, it needs {path.name}.size beside it."
        )
    if name.dataset and not format.has_datasets:
        raise InputError(f'{name}: only an HDF5 file holds datasets. Leave out ":{name.dataset}".')
    return format
