"""HDF5 datasets whose voxels lie in other files. HDF5 gives the fill value for those that it cannot find."""

import math
import os
from collections.abc import Callable
from pathlib import Path

import h5py
import numpy as np

from volnet.errors import InputError, import_extra
from volnet.volumes.formats.hdf5_file import open_file
from volnet.volumes.names import VolumeName
from volnet.volumes.source import Index

CHECKED_AT_ONCE = 50  # sources of a virtual dataset. The others are checked when they are first read.


def _missing(name: VolumeName, part: object, fault: str = "is missing") -> InputError:
    return InputError(
        f"{name} takes its voxels from {part}, which {fault}. Put it back, or add @sparse to the name to "
        "take what is absent as empty."
    )


def check_parts(dataset: h5py.Dataset, name: VolumeName, depth: int = 0) -> Callable[[Index], None]:
    """Refuse a dataset that lacks a part. What is returned does so for a region, before it is read."""
    _load_filters(dataset, name)
    here, needed = Path(dataset.file.filename).absolute(), (dataset.size or 0) * dataset.dtype.itemsize
    for text, start, length in () if name.sparse else dataset.external or ():
        path = next((path for path in (here.parent / text, Path(text)) if path.is_file()), None)
        if needed > 0 and (path is None or path.stat().st_size < start + min(length, needed)):
            raise _missing(name, text, "is missing or too short")
        needed -= length
    # A name with %b stands for a series of files, which ends where one is missing.
    sources = dataset.virtual_sources() if dataset.is_virtual and not name.sparse and depth < 8 else []
    parts = [
        (each.file_name, each.dset_name, *_bounds(each.vspace, dataset.ndim), _bounds(each.src_space, 0)[1])
        for each in sources
        if "%b" not in each.file_name + each.dset_name
    ]
    pending = set(range(len(parts)))

    def check(number: int) -> None:
        text, inside, _, _, reach = parts[number]
        with open_file(_locate(text, here, name)) as file:
            if not isinstance(source := file.get(inside), h5py.Dataset):
                raise _missing(name, f"{text}:{inside}")
            if len(reach) == source.ndim and np.greater(reach, source.shape).any():
                raise _missing(name, f"{text}:{inside}", "is too small")
            check_region_of_source = check_parts(source, name, depth + 1)
            check_region_of_source(tuple(slice(0, size) for size in source.shape))
        pending.discard(number)

    def check_region(index: Index) -> None:
        for number in list(pending):
            if all(a < r.stop and r.start < b for r, a, b in zip(index, *parts[number][2:4], strict=True)):
                check(number)

    for text in {part[0] for part in parts}:
        if not (here.parent / text).is_file():
            _locate(text, here, name)
    for number in range(0, len(parts), -(-len(parts) // CHECKED_AT_ONCE) or 1):
        check(number)
    return check_region


def _bounds(space: h5py.h5s.SpaceID, rank: int) -> tuple[list[float], list[float]]:
    """Where a selection starts and ends. One of everything, or without limit, has `rank` endless axes."""
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or (
        space.is_regular_hyperslab()
        and any(h5py.h5s.UNLIMITED in each for each in space.get_regular_hyperslab())
    ):
        return [0] * rank, [math.inf] * rank
    first, last = space.get_select_bounds()
    return list(first), [at + 1 for at in last]


def _locate(text: str, here: Path, name: VolumeName) -> Path:
    """The file that HDF5 takes for a source of a virtual dataset in the file `here`."""
    if text == ".":
        return here
    path = Path(text.replace("%%", "%"))
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", str(here.parent)).split(os.pathsep)
    folders = [*map(Path, filter(None, prefixes)), here.parent, Path(), here.resolve().parent]
    places = [folder / (path.name if path.is_absolute() else path) for folder in folders]
    if found := next(filter(Path.is_file, [path] * path.is_absolute() + places), None):
        return found
    raise _missing(name, here.parent / path)


def _load_filters(dataset: h5py.Dataset, name: VolumeName) -> None:
    properties = dataset.id.get_create_plist()
    for number, *_, title in map(properties.get_filter, range(properties.get_nfilters())):
        if not h5py.h5z.filter_avail(number):
            import_extra("hdf5plugin", "formats", f"{name} is compressed with a plugin filter, and")
        if not h5py.h5z.filter_avail(number):
            raise InputError(
                f"{name} needs the HDF5 filter {number} ({title.decode(errors='replace')}). "
                "Set HDF5_PLUGIN_PATH to a folder that holds it."
            )
