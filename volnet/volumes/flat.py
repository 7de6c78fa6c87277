"""A C-ordered array at some offset in a file, read and written by region.

Plain reads and writes, not a memory map: mapped pages count as the process's memory, and a full disk kills
a process that writes to them.
"""

import io
import math
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from volnet.geometry import format_shape
from volnet.volumes.source import Index, Source, truncated

CALL_BYTES = 16 << 10  # reading this much more costs about as much as one more system call
SPAN_BYTES = 16 << 20
EAGER_BYTES = 128 << 10


class FlatArray:
    """`file` stands for the content of `path`, if that is compressed, and a seek in it costs `call_bytes`."""

    def __init__(
        self,
        path: Path,
        shape: Sequence[int],
        dtype: np.dtype,
        offset: int = 0,
        mode: str = "r",
        *,
        file: io.RawIOBase | None = None,
        call_bytes: int = CALL_BYTES,
    ) -> None:
        self.shape, self.dtype, self.offset, self._call_bytes = tuple(shape), dtype, offset, call_bytes
        self.strides = [math.prod(self.shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
        claimed, held = offset + math.prod(shape) * dtype.itemsize, path.stat().st_size
        if held < claimed and not file:
            need = f"{format_shape(shape)} {dtype.name} voxels need {claimed} bytes"
            raise truncated(path, f"{need}, and it has {held}")
        self._file = file or io.FileIO(path, mode)
        self.lock = threading.RLock()

    def source(self, axes: str | None = None, **details: Any) -> Source:
        return Source(self.shape, self.dtype, self.read, axes, close=self.close, **details)

    def _span(self, sizes: Sequence[int], inner: int) -> int:
        """The bytes from a region's first voxel to its last, along the axes from `inner` on."""
        steps = zip(sizes[inner:], self.strides[inner:], strict=True)
        return sum((size - 1) * stride for size, stride in steps) + self.dtype.itemsize

    def _is_solid(self, sizes: Sequence[int], inner: int) -> bool:
        return self._span(sizes, inner) == math.prod(sizes[inner:]) * self.dtype.itemsize

    def _pieces(self, index: Index, array: np.ndarray, inner: int) -> Iterator[tuple[int, np.ndarray]]:
        """Each part of `array` that the axes before `inner` pick out, with where it starts in the file."""
        starts = np.int64(self.offset + np.dot([r.start for r in index], self.strides))
        for size, stride in zip(array.shape[:inner], self.strides, strict=False):
            starts = np.add.outer(starts, np.arange(size, dtype=np.int64) * stride)
        return zip(np.ravel(starts).tolist(), array.reshape(-1, *array.shape[inner:]), strict=True)

    def _cheapest(self, sizes: Sequence[int], passes: int) -> int:
        """The first axis of each call. Short rows are cheaper to take together with the gaps between them."""

        def cost(inner: int) -> int:
            call = self._span(sizes, inner) + self._call_bytes
            return math.prod(sizes[:inner]) * call * (1 if self._is_solid(sizes, inner) else passes)

        usable = (
            k for k in range(len(sizes)) if self._is_solid(sizes, k) or self._span(sizes, k) <= SPAN_BYTES
        )
        return min(usable, key=cost)

    def read(self, index: Index) -> np.ndarray:
        array = np.empty([r.stop - r.start for r in index], self.dtype)
        sizes, inner = array.shape, self._cheapest(array.shape, 1)
        span = None if self._is_solid(sizes, inner) else np.empty(self._span(sizes, inner), np.uint8)
        for start, piece in self._pieces(index, array, inner):
            self._transfer(start, piece if span is None else span, write=False)
            if span is not None:
                piece[...] = np.ndarray(piece.shape, self.dtype, span, strides=self.strides[inner:])
        return array

    def write(self, index: Index, array: np.ndarray, *, alone: bool = False) -> None:
        """A process that writes the file `alone` may read the gaps between rows and write them back."""
        array = np.ascontiguousarray(array, self.dtype)
        sizes, solid = array.shape, next(k for k in range(array.ndim) if self._is_solid(array.shape, k))
        inner = min(self._cheapest(sizes, 2), solid) if alone else solid
        span = None if inner == solid else np.empty(self._span(sizes, inner), np.uint8)
        for start, piece in self._pieces(index, array, inner):
            with self.lock:
                if span is not None:
                    self._transfer(start, span, write=False)
                    np.ndarray(piece.shape, self.dtype, span, strides=self.strides[inner:])[...] = piece
                self._transfer(start, piece if span is None else span, write=True)
        # This has Linux start on the disk now, so that a flush finds little left to wait for. A page that
        # holds rows of the next block too would be written twice, so only for long runs.
        if hasattr(os, "posix_fadvise") and span is None and piece.nbytes >= EAGER_BYTES:
            length = self._span(array.shape, 0)
            first = start + piece.nbytes - length
            os.posix_fadvise(self._file.fileno(), first, length, os.POSIX_FADV_DONTNEED)

    def _transfer(self, start: int, piece: np.ndarray, *, write: bool) -> None:
        rest = piece.reshape(-1).view(np.uint8).data
        with self.lock:
            self._file.seek(start)
            while rest:
                if not (count := self._file.write(rest) if write else self._file.readinto(rest)):
                    raise EOFError("the file ends early")
                rest = rest[count:]

    def flush(self) -> None:
        os.fsync(self._file.fileno())

    def close(self) -> None:
        self._file.close()
