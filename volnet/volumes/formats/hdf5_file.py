"""Opening HDF5 files that may be locked, damaged, about to be replaced, or on a disk that may fill."""

import contextlib
import errno
import io
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from volnet.errors import InputError
from volnet.files.locks import NO_LOCKS
from volnet.volumes.source import Index, truncated

STAMP_ATTR = "volnet_stamp"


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


class Handle:
    """A dataset that is opened again on demand, so that a writer can have the file closed."""

    def __init__(self, path: Path, dataset: str) -> None:
        self.path, self.dataset_name = path.resolve(), dataset
        self._dataset: h5py.Dataset | None = None
        self._lock = threading.RLock()
        _handles.add(self)

    def read(self, index: Index) -> np.ndarray:
        with self._lock:
            if self._dataset is None:
                self._file = open_file(self.path)
                self._dataset = _open_dataset(self._file, self.dataset_name)
            return self._dataset[index]

    def close(self) -> None:
        with self._lock:
            if self._dataset is not None:
                self._dataset = None
                self._file.close()


_handles: weakref.WeakSet[Handle] = weakref.WeakSet()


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
        with self._deferring():
            while rest and not self.failure:
                rest = rest[super().write(rest) :]
        return size

    def truncate(self, size: int | None = None) -> int:
        with self._deferring():
            super().truncate(size)
        return size or 0

    @contextlib.contextmanager
    def _deferring(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.failure = self.failure or error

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
