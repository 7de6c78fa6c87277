"""Writing an HDF5 file on a disk that may fill.

The library does not recover from a failed write: it prints its own stack, cannot close the file, and may
crash at exit. So it is told that every write succeeded, and the failure is raised once it has let go.
Nothing is written after the failure, so the index of an existing file is not pointed at what is missing.
"""

import contextlib
import io
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import h5py


class _DeferringFile(io.FileIO):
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
