"""From a name to a volume: find the format, and refuse what is missing or unfinished."""

import dataclasses
import logging
import os
from pathlib import Path

from volnet.errors import InputError, did_you_mean
from volnet.volumes import formats
from volnet.volumes.formats.slice_names import pictures_of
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
from volnet.volumes.source import StoredVolume, blamed_on
from volnet.volumes.volume import Volume

log = logging.getLogger(__name__)

# Where each format's mark stands in a file. HDF5's follows MATLAB's header of 512 bytes.
_MARKS = [
    (0, b"\x89HDF\r\n", "hdf5"),
    (512, b"\x89HDF\r\n", "hdf5"),
    (0, b"\x93NUMPY", "npy"),
    (0, (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "tiff"),
    (0, (b"\x89PNG", b"\xff\xd8\xff"), "picture"),
    (208, b"MAP ", "mrc"),
]


def open_volume(name: Name, options: ReadOptions = AS_STATED, *, output: Name | None = None) -> Volume:
    """Open a volume to read by region.

    `output` is what the command will write. Where that goes into this very file or store, it does not count
    when its only array is meant, so the command can be repeated.
    """
    parsed = parse_name(name)
    job = find_job(parsed)
    # An output that is being put in place may be a mix of old and new files. One HDF5 file cannot be.
    if job and job.whole and format_of_suffix(parsed.location) != "hdf5":
        raise UnfinishedError(parsed, job)
    try:
        volume = _open(parsed, options, None if output is None else parse_name(output))
    except InputError:
        if job:
            raise UnfinishedError(parsed, job) from None
        raise
    if job and (volume.format != "hdf5" or volume.source.dataset == (job.dataset or DEFAULT_DATASET)):
        log.warning(f"{parsed} has an unfinished replacement. Reading the old volume.")
    if volume.info.voxel_size is None and options.overrule:
        log.info(f"{parsed} states no voxel size. Give --voxel-size z,y,x in nm if it is known.")
    return volume


def _open(name: VolumeName, options: ReadOptions, output: VolumeName | None) -> StoredVolume:
    with blamed_on(name, "it cannot be read"):
        format = _input_format(name)
    if output and place_of(output) == place_of(name):
        name = dataclasses.replace(name, besides=output.dataset or DEFAULT_DATASET)
    elif output and format in formats.STORES:
        name = dataclasses.replace(
            name, besides=place_of(output).removeprefix(place_of(name)).replace(os.sep, "/")
        )
    source = formats.reader(format)(name, options)
    try:
        return StoredVolume(name, format, source, options)
    except InputError:
        source.close()
        raise


def _is_scale(folder: Path) -> bool:
    info = folder.resolve().with_name("info") if folder.resolve().name else folder
    return info.is_file() and f'"{folder.resolve().name}"'.encode() in info.read_bytes()


def _input_format(name: VolumeName) -> str:
    path, store = name.path, enclosing_store(name.location)
    if name.remote:
        from volnet.volumes.formats.store import format_at

        return name.format or (store[0] if store else format_at(name))
    if name.is_glob or (not path.exists() and pictures_of(name)):
        return "slices"
    if path.is_dir():
        format = name.format or format_of_folder(path) or (store and store[0])
        return format or ("precomputed" if _is_scale(path) else "slices")
    if not path.exists():
        near = did_you_mean(path.name, sorted(os.listdir(path.parent))) if path.parent.is_dir() else ""  # noqa: PTH208
        hint = near if near.startswith("Did") else "Check the path."
        raise InputError(f"{name}: there is no file or folder {path}. {hint}")
    if not path.is_file():
        raise InputError(f"{name} is a pipe or a device, which cannot be read by region. Save it as a file.")
    with path.open("rb") as file:
        head = file.read(520)
    if not head:
        raise InputError(f"{name} is an empty file. Copy or write it again.")
    marked = next((format for at, mark, format in _MARKS if head.startswith(mark, at)), None)  # type: ignore[arg-type]
    sized = not name.dataset and path.with_name(f"{path.name}.size").is_file()
    if sized and not (marked and marked == format_of_suffix(path.name)):
        return "raw"
    if head.startswith(b"MATLAB") and not marked:
        raise InputError(f"{name} is in MATLAB's older format. Save it again with save(..., '-v7.3').")
    format = marked or format_of_suffix(path.name) or ("hdf5" if name.dataset else None)
    if path.suffix == ".size" and path.with_suffix("").is_file():
        raise InputError(f"{name} holds only a raw tensor's shape. Name the tensor, {path.with_suffix('')}.")
    if format is None or format in formats.STORES:
        raise InputError(
            f"{name} is in no format that volnet reads: HDF5, Zarr, N5, precomputed, TIFF, PNG, MRC or .npy. "
            f"If it is a raw tensor, it needs {path.name}.size beside it."
        )
    if name.dataset and format != "hdf5":
        raise InputError(f'{name}: only an HDF5 file holds datasets. Leave out ":{name.dataset}".')
    return format
