"""Channels-last tensors for the kernels, in memory that is used again.

A fresh allocation costs a page fault for every page, which can take longer than the layer that fills it.
"""

import bisect
import functools
import threading
import weakref
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from volnet.geometry import Triple, triple
from volnet.kernels.net.copying import copy
from volnet.kernels.net.jobs import View, address_of, aligned_floats
from volnet.kernels.net.vectors import LINE, padded

_SLAB_FLOATS = 2**27  # pages that are never touched cost nothing


class Arena:
    """Hands out the lowest free range of a few large slabs, and takes it back when its tensors are gone."""

    def __init__(self) -> None:
        self._slabs: list[np.ndarray] = []
        self._free: list[tuple[int, int, int]] = []  # slab, start, stop; sorted
        self._leased: dict[int, tuple[object, tuple[int, int, int]]] = {}  # by the id of a weak reference
        self._returned: list[object] = []  # the collector may add to it at any moment
        self._turn = threading.Lock()

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Arena, ()  # a copy of a net starts with memory of its own

    def floats(self, count: int) -> Tensor:
        """Uninitialised floats, with a cache line to spare for a last whole vector."""
        size = (count // LINE + 2) * LINE
        with self._turn:
            slab, start = self._reserve(size)
            lease = self._slabs[slab][start : start + size]
            watch = weakref.ref(lease, self._returned.append)
            self._leased[id(watch)] = watch, (slab, start, start + size)
        return torch.from_numpy(lease).resize_(count)

    def release(self) -> None:
        """Give the slabs that are not in use back to the system."""
        with self._turn:
            self._collect()
            for index, (slab, start, stop) in enumerate(self._free):
                if stop - start == self._slabs[slab].size:
                    self._slabs[slab], self._free[index] = aligned_floats(0), (slab, 0, 0)

    def _reserve(self, size: int) -> tuple[int, int]:
        self._collect()
        index = next((i for i, (_, start, stop) in enumerate(self._free) if stop - start >= size), None)
        if index is None:
            index = len(self._free)
            self._slabs.append(aligned_floats(max(size, _SLAB_FLOATS)))
            self._free.append((len(self._slabs) - 1, 0, self._slabs[-1].size))
        slab, start, stop = self._free[index]
        self._free[index] = slab, start + size, stop
        return slab, start

    def volume(self, shape: Sequence[int]) -> Tensor:
        """An uninitialised (n, c, z, y, x) tensor, stored channels-last in whole vectors."""
        batch, channels, depth, height, width = shape
        x_step = padded(channels)
        z_step = height * (y_step := width * x_step)
        flat = self.floats(batch * depth * z_step)
        return flat.set_(flat.untyped_storage(), 0, shape, (depth * z_step, 1, z_step, y_step, x_step))

    def zeros(self, shape: Sequence[int]) -> Tensor:
        volume = self.volume(shape)
        batch_step, _, z_step, y_step, _ = volume.stride()
        rows, steps = (shape[0], *shape[2:4], y_step), (batch_step, z_step, y_step, 1)
        copy(rows, address(volume), steps, zeros_at(y_step), (0, 0, 0, 1))
        return volume

    def readable(self, x: Tensor, *, vectors: bool = True) -> Tensor:
        """`x`, or a copy, with its channels side by side and, for `vectors`, room to read them whole."""
        channels = x.shape[1]
        spill = padded(channels) - channels if vectors else 0
        if (x.stride(1) == 1 or channels == 1) and (not spill or _may_spill(x, spill)):
            return x
        return assign(self.volume(x.shape), x)

    def _collect(self) -> None:
        while self._returned:
            slab, start, stop = freed = self._leased.pop(id(self._returned.pop()))[1]
            first = last = bisect.bisect(self._free, freed)
            while last < len(self._free) and self._free[last][:2] == (slab, stop):
                stop, last = self._free[last][2], last + 1
            while first and self._free[first - 1][::2] == (slab, start):
                start, first = self._free[first - 1][1], first - 1
            self._free[first:last] = [(slab, start, stop)]


def _may_spill(x: Tensor, floats: int) -> bool:
    """Whether this many floats past the tensor's last one still belong to its memory."""
    spans = ((n - 1) * step for n, step in zip(x.shape, x.stride(), strict=True))
    return 4 * (x.storage_offset() + sum(spans) + floats) < x.untyped_storage().nbytes()


def values(x: Tensor) -> np.ndarray:
    """The same memory. NumPy's small operations cost less than PyTorch's."""
    return x.numpy(force=True)


def assign(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)` for float32 tensors of one shape, on the kernels' threads."""
    copy(target.shape, address(target), target.stride(), address(source), source.stride())
    return target


@functools.cache
def _zeros(power: int) -> tuple[int, np.ndarray]:
    zeros = np.zeros(2**power, np.float32)
    return address_of(zeros), zeros


def zeros_at(count: int) -> int:
    """The address of at least so many zeros."""
    return _zeros(count.bit_length())[0]


def address(x: Tensor) -> int:
    return x.data_ptr() // 4


def view(x: Tensor) -> View:
    """How a kernel sees a readable tensor. The caller keeps the tensor alive."""
    batch, _, depth, height, width = x.shape
    batch_step, _, z_step, y_step, x_step = x.stride()
    return View(address(x), batch, depth, height, width, batch_step, z_step, y_step, x_step)


def windows(x: Tensor, count: Sequence[int], stride: Sequence[int]) -> View:
    """The first voxel of each of `count` windows, `stride` apart."""
    steps = triple(step * by for step, by in zip(x.stride()[2:], stride, strict=True))
    return View(address(x), x.shape[0], *triple(count), x.stride(0), *steps)


@functools.lru_cache(maxsize=1024)
def window_offsets(strides: tuple[int, ...], size: Triple, dilation: Triple, channels: int = 1) -> np.ndarray:
    """From a window's first value to each of its voxels, in z, y, x order, and to their channels."""
    voxels = np.tensordot(np.multiply(strides[2:], dilation), np.indices(size, dtype=np.int64), 1)
    return np.add.outer(voxels, np.arange(channels)).ravel()
