"""Opening HDF5 files that may be locked, damaged, short of a part, or on a disk that may fill."""

import contextlib
import errno
import io
import math
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from volnet.errors import InputError, import_extra
from volnet.files.locks import NO_LOCKS
from volnet.volumes import VolumeName
from volnet.volumes.source import Index, Source, truncated

STAMP_ATTR = "volnet_stamp"
CHECKED_AT_ONCE = 50  # sources of a virtual dataset. The others are checked when they are first read.


def open_file(path: Path, mode: str = "r") -> h5py.File:
    try:
        return h5py.File(path, mode, rdcc_nbytes=16 << 20)
    except OSError as error:
        if error.errno in NO_LOCKS:
            return h5py.File(path, mode, locking=False)  # a cluster's file system that has no locks
        if error.errno == errno.EAGAIN or "already open" in str(error):
            raise InputError(
                f"{path} is locked: another program has it open. Close it there. If that program crashed, "
                "run h5clear -s on the file."
            ) from error
        if "truncated" in str(error):
            raise truncated(path, "it is shorter than its header says") from error
        if "signature not found" in str(error):
            if np.fromfile(path, "S6", 1).tolist() == [b"MATLAB"]:
                remedy = "Save it again with save(..., '-v7.3')."
                raise InputError(f"{path} is in MATLAB's older format. {remedy}") from error
            raise InputError(f"{path} is not an HDF5 file. Check that it is the file you meant.") from error
        raise


def _missing(name: VolumeName, part: object, fault: str = "is missing") -> InputError:
    return InputError(
        f"{name} takes its voxels from {part}, which {fault}. Put it back, or add @sparse to the name to "
        "take what is absent as empty."
    )


def _check_parts(dataset: h5py.Dataset, name: VolumeName, depth: int = 0) -> Callable[[Index], None]:
    """Refuse a dataset whose voxels lie in a file that is missing, for which HDF5 would give the fill value.

    What is returned does so for a region, before it is read.
    """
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
            check_region_of_source = _check_parts(source, name, depth + 1)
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


def _open_dataset(file: h5py.File, path: str) -> h5py.Dataset:
    """HDF5 looks for external raw files in the working folder. Those beside the dataset's file go first."""
    dataset = file[path]
    folder = Path(dataset.file.filename).absolute().parent
    if not (dataset.external and all((folder / part[0]).is_file() for part in dataset.external)):
        return dataset
    del dataset  # an open dataset keeps its prefix
    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    access.set_efile_prefix(os.fsencode(folder))
    return h5py.Dataset(h5py.h5d.open(file.id, path.encode(), access), readonly=True)


class _Handle:
    """A dataset that is opened again on demand, so that a writer can have the file closed."""

    def __init__(self, path: Path, inside: str, check: Callable[[Index], None]) -> None:
        self.path, self._inside, self._check = path.resolve(), inside, check
        self._dataset: h5py.Dataset | None = None
        self._lock = threading.RLock()
        _handles.add(self)

    def read(self, index: Index) -> np.ndarray:
        self._check(index)
        with self._lock:
            if self._dataset is None:
                self._file = open_file(self.path)
                self._dataset = _open_dataset(self._file, self._inside)
            return self._dataset[index]

    def close(self) -> None:
        with self._lock:
            if self._dataset is not None:
                self._dataset = None
                self._file.close()


_handles: weakref.WeakSet[_Handle] = weakref.WeakSet()


def source_of(dataset: h5py.Dataset, inside: str, name: VolumeName) -> Source:
    """The voxels of a dataset that the named file has under the path `inside`."""
    handle = _Handle(name.path, inside, _check_parts(dataset, name))
    source = Source(dataset.shape or (), dataset.dtype, handle.read, dataset=inside, close=handle.close)
    # A dataset that only points at other files changes when they do.
    plist = dataset.id.get_create_plist()
    parts = map(plist.get_virtual_filename, range(plist.get_virtual_count() if dataset.is_virtual else 0))
    others = [name.path.parent / each for each in (*parts, *(part[0] for part in dataset.external or ()))]
    stamp = [dataset.name, file_stamp(dataset.file), [at.stat().st_mtime_ns for at in others if at.is_file()]]
    source.chunks, source.stamp = dataset.chunks, lambda: stamp
    source.empty = not others and dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_NOT_ALLOCATED
    return source


def close_readers(path: Path) -> None:
    """HDF5 cannot write to a file that this process is reading, and Windows cannot replace one."""
    for handle in list(_handles):
        if handle.path == path:
            handle.close()


def file_stamp(file: h5py.File) -> list[int]:
    """The file's size and time, as of the last change by another program than volnet.

    When volnet adds a dataset, it notes the stamp and sets the file's time to one that it notes too. So an
    output written beside its input leaves the input's identity alone, and any other change does not.
    """
    stat = os.stat(file.filename)  # noqa: PTH116
    noted = np.ravel(file.attrs.get(STAMP_ATTR, [])).tolist()
    return noted[:2] if noted[2:] == [stat.st_mtime_ns] else [stat.st_size, stat.st_mtime_ns]


class _DeferringFile(io.FileIO):
    """The library does not recover from a failed write: it prints its own stack, cannot close the file, and
    may crash at exit. So it is told that every write succeeded, and the failure is raised once it has let go.
    Nothing is written after the failure, so the index of an existing file is not pointed at what is missing.
    """

    failure: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        try:
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self.failure = error
        return size

    def truncate(self, size: int | None = None) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self.failure = self.failure or error
        return size or 0

    def check(self) -> None:
        if self.failure:
            raise self.failure from None


@contextlib.contextmanager
def writing(path: Path, mode: str) -> Iterator[tuple[h5py.File, Callable[[], None]]]:
    """The file, and a function that raises if a write has failed by now. It takes no lock."""
    with _DeferringFile(path, "w+" if mode == "w" else mode) as raw:
        try:
            with h5py.File(raw, mode) as file:
                yield file, raw.check
        finally:
            raw.check()
