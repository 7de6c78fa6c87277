"""What every volume offers, wherever it is stored: its description, and its voxels by region."""

import hashlib
import math
from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import fingerprint, plain
from volnet.geometry import Box, Spacing, Triple, format_shape, spacing, triple
from volnet.volumes.formats import NO_FORMAT, Format


@dataclass(frozen=True)
class VolumeInfo:
    """A volume without its voxels.

    `channels` is None for a `(z, y, x)` volume, and `colour` says that they are red, green, blue and perhaps
    alpha. `offset` is where the first voxel lies: in nm, or in voxels where `voxel_size` is unknown.
    `attrs` holds what follows the data from file to file, such as the `offsets` of affinities.
    `ome_origin` is where OME-Zarr's coordinate 0 lies among the offsets, if the volume or its input came from
    there. It is no part of an identity.
    """

    shape: Triple
    dtype: np.dtype
    channels: int | None = None
    voxel_size: Spacing | None = None
    offset: Spacing | None = None
    chunks: Triple | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    colour: bool = False
    ome_origin: Spacing | None = field(default=None, compare=False)

    def __post_init__(self) -> None:
        exact = {
            "shape": triple(self.shape),
            "dtype": np.dtype(self.dtype).newbyteorder("="),
            "voxel_size": None if self.voxel_size is None else spacing(self.voxel_size),
            "offset": None if self.offset is None else spacing(self.offset),
            "chunks": None if self.chunks is None else triple(self.chunks),
            "attrs": plain(dict(self.attrs)),
            "colour": self.colour and self.channels in (3, 4),
        }
        for key, value in exact.items():
            object.__setattr__(self, key, value)

    @property
    def box(self) -> Box:
        return Box.of(self.shape)

    @property
    def array_shape(self) -> tuple[int, ...]:
        return self.shape_of(self.box)

    @property
    def voxel_bytes(self) -> int:
        return (self.channels or 1) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.voxel_bytes

    @property
    def time_points(self) -> int | None:
        """How many follow each other along z, in an output that is to have a time axis."""
        return self.attrs.get("time_points")

    @property
    def frame(self) -> "VolumeInfo":
        """The description of one time point."""
        attrs = {key: value for key, value in self.attrs.items() if key != "time_points"}
        return self.replace(shape=(self.shape[0] // (self.time_points or 1), *self.shape[1:]), attrs=attrs)

    @property
    def file_axes(self) -> str:
        return "t" * bool(self.time_points) + "c" * bool(self.channels) + "zyx"

    @property
    def file_shape(self) -> tuple[int, ...]:
        return (self.time_points, *self.frame.array_shape) if self.time_points else self.array_shape

    def shape_of(self, box: Box) -> tuple[int, ...]:
        """The shape of the array that holds `box`."""
        return box.shape if self.channels is None else (self.channels, *box.shape)

    def replace(self, **changes: Any) -> "VolumeInfo":
        return replace(self, **changes)

    def cropped(self, box: Box) -> "VolumeInfo":
        """The description of a part, whose offset keeps it where it was."""
        if box == self.box:
            return self
        offset = np.add(self.offset or 0, np.multiply(box.start, self.voxel_size or 1))
        return self.replace(shape=box.shape, offset=offset)


class Volume(AbstractContextManager["Volume"]):
    """Voxels that are read by region."""

    name: str
    info: VolumeInfo
    format: Format = NO_FORMAT

    def read(self, box: Box | None = None) -> np.ndarray:
        """A fresh C-ordered, native-endian `(z, y, x)` or `(c, z, y, x)` array of `box`, or of everything."""
        box = box or self.info.box
        if box.size == 0:
            return np.empty(self.info.shape_of(box), self.info.dtype)
        if not self.info.box.contains(box):
            raise InputError(f"{self.name}: the region {box} reaches outside the volume, {self.info.box}.")
        return np.ascontiguousarray(self._read(box), self.info.dtype).reshape(self.info.shape_of(box))

    @abstractmethod
    def _read(self, box: Box) -> np.ndarray: ...

    @abstractmethod
    def identity(self) -> str:
        """A digest that changes when the voxels or their description do."""

    def map(self, function: Callable[[np.ndarray], np.ndarray], *key: Any, **changes: Any) -> "Volume":
        """A `View` of `function` of each block, with these `changes` to the description."""
        return View(self, self.info.replace(**changes), lambda box: function(self.read(box)), *key)

    def sources(self) -> list["Volume"]:
        """The volumes in files or in memory that this one's voxels come from."""
        return [self]

    def close(self) -> None:
        """Let go of any open file."""

    def __exit__(self, *error: object) -> None:
        self.close()


class ArrayVolume(Volume):
    """An array in memory: `(y, x)`, `(z, y, x)` or `(c, z, y, x)`. `stated` are fields of its `info`."""

    def __init__(self, array: np.ndarray, *, name: str = "the array", **stated: Any) -> None:
        array = np.asarray(array)
        if array.ndim not in (2, 3, 4) or array.size == 0 or array.dtype.kind not in "biuf":
            raise InputError(
                f"{name} holds {format_shape(array.shape) or 'one'} {array.dtype}. "
                "Give real numbers as (y, x), (z, y, x) or (channel, z, y, x)."
            )
        self.name, self.array = name, array[np.newaxis] if array.ndim == 2 else array
        shape, channels = triple(self.array.shape[-3:]), len(array) if array.ndim == 4 else None
        self.info = VolumeInfo(shape, array.dtype, channels, **stated)

    def _read(self, box: Box) -> np.ndarray:
        return self.array[..., *box.slices].copy()

    def identity(self) -> str:
        digest = hashlib.sha256()
        for index in np.ndindex(self.array.shape[:-2]):  # by section, so that a large array is never copied
            digest.update(np.ascontiguousarray(self.array[index], self.info.dtype).data)
        return fingerprint(self.info, digest.hexdigest())


class View(Volume):
    """A volume computed on demand from others. `key` names the computation, for its identity."""

    def __init__(
        self, base: Volume | Iterable[Volume], info: VolumeInfo, read: Callable[[Box], np.ndarray], *key: Any
    ) -> None:
        self.bases = [base] if isinstance(base, Volume) else list(base)
        self.name, self.format = self.bases[0].name, self.bases[0].format
        self.info, self._compute, self._key = info, read, key

    def _read(self, box: Box) -> np.ndarray:
        return self._compute(box)

    def identity(self) -> str:
        identities = [base.identity() for base in self.bases]
        return fingerprint(identities, self.info.replace(chunks=None), self._key)

    def sources(self) -> list[Volume]:
        return [source for base in self.bases for source in base.sources()]

    def close(self) -> None:
        for base in self.bases:
            base.close()
