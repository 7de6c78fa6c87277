"""What each format does to write an output: stage its blocks, make it whole, and put it in place."""

import logging
import os
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import move_file
from volnet.files.paths import real_path
from volnet.files.recipe import Stamp
from volnet.geometry import Box, Triple
from volnet.machine import format_bytes
from volnet.progress import Progress
from volnet.volumes.flat import FlatArray
from volnet.volumes.metadata import make_record, stored_axes
from volnet.volumes.names import VolumeName
from volnet.volumes.options import WriteOptions
from volnet.volumes.source import Index
from volnet.volumes.volume import VolumeInfo

log = logging.getLogger(__name__)


class Writer(ABC):
    """One output. Nothing under its name changes before `publish`. Each step can be repeated after a kill.

    `folder` is the job's own, beside the output, and `scratch` is where bulky files may go. `info`,
    `chunks` and `recipe` are set before anything is staged.
    """

    title: str
    dtypes: tuple[str, ...] | None = None  # narrowest first, or None for any
    accepts: tuple[str, ...] = ()  # the storage options that mean something in this format
    holds_time: bool = False
    is_alone: bool = False  # no other process writes what is staged
    info: VolumeInfo
    chunks: Triple = (1, 1, 1)
    recipe: Stamp
    folder: Path
    scratch: Path

    def __init__(self, name: VolumeName, options: WriteOptions) -> None:
        self.name, self.options = name, options
        self.path = real_path(name.path)  # through any link, so that the link stays

    def record(self, *geometry: str) -> dict[str, Any]:
        """What volnet notes with the array. `geometry` names the fields that the format cannot hold."""
        return make_record(self.info, self.recipe.fingerprint, *geometry) | {"recipe": self.recipe.parts}

    def exists(self) -> bool:
        """Whether publishing would replace something. It raises where no option could allow that."""
        if self.path.is_dir():
            raise InputError(f"{self.name} is a folder. Give the output another name.")
        return self.path.exists()

    def replaced(self) -> list[Path]:
        """The files that publishing would write or delete."""
        return [self.path]

    def refuse_losses(self) -> None:  # noqa: B027 (one file holds nothing else)
        """Refuse, even with --overwrite, where more than the named volume would go."""

    @abstractmethod
    def is_half_published(self) -> bool:
        """Whether a kill came after `publish` had begun to change what is under the name."""

    def check(self, info: VolumeInfo) -> None:  # noqa: B027 (most formats hold any shape)
        """Refuse what the format cannot hold."""

    def storable(self, info: VolumeInfo) -> VolumeInfo:
        """`info` as it is stored: one channel has no axis, and a type that the format lacks is widened."""
        if info.time_points and (not self.holds_time or (info.channels or 1) > 1):
            raise InputError(
                f"{self.name}: volnet writes a time axis only for one channel, as .tif, .h5, .zarr or .nii. "
                "For an output for each time point, put {t} in the name."
            )
        dtype = info.dtype
        if self.dtypes and dtype.name not in self.dtypes:
            alike = [each for each in map(np.dtype, self.dtypes) if (each.kind == "f") == (dtype.kind == "f")]
            if not (wider := [each for each in alike if np.can_cast(dtype, each)]):
                raise InputError(
                    f"{self.name}: {self.title} cannot hold {dtype.name}. Choose one of "
                    f"{', '.join(self.dtypes)} with --dtype, or write .h5 or .zarr."
                )
            # Affinities and probabilities run to 255 only in uint8, and as floats to 1.
            is_scaled = dtype == np.uint8 and {"offsets", "layout"} & set(info.attrs)
            dtype = np.dtype(np.float32) if is_scaled else wider[0]
            log.info(f"{self.name}: {self.title} has no {info.dtype}, so the values are stored as {dtype}.")
        stored = info.replace(
            dtype=dtype, channels=None if info.channels == 1 else info.channels, chunks=None
        )
        self.check(stored)
        return stored

    def has_lost_files(self, record: Mapping[str, Any]) -> bool:
        """Whether the finished output that bears `record` has lost a part, and would open all the same."""
        return False

    def file_shapes(self, info: VolumeInfo, block: Triple | None) -> list[Triple]:
        """The choices for `chunks`, the least that can be staged without rewriting more. The best is last.

        They should divide `block`, if one is given.
        """
        return [(1, 1, 1)]

    @property
    def is_sharded(self) -> bool:
        """Whether a file holds several chunks."""
        return False

    @abstractmethod
    def open(self, *, fresh: bool) -> None:
        """Make the staged array, filled with 0, or open the one that an earlier run left."""

    @abstractmethod
    def write(self, box: Box, array: np.ndarray) -> None: ...

    @abstractmethod
    def read(self, box: Box) -> np.ndarray: ...

    def flush(self) -> None:  # noqa: B027 (a store's writes are durable as they are)
        """Return once everything written so far would survive a kill or a power cut."""

    @abstractmethod
    def close(self) -> None: ...

    def finish(self, progress: Progress) -> None:  # noqa: B027 (most staged arrays are whole as they are)
        """Do what needs every block, such as compressing, and leave the result on the disk."""

    @abstractmethod
    def publish(self, progress: Progress) -> None: ...


class FlatWriter(Writer):
    """Stages blocks in a flat file, which survives a kill at any moment. Often that file is the output."""

    array: FlatArray | None = None

    @property
    def staged(self) -> Path:
        return self.scratch / "blocks"

    @property
    def packed(self) -> Path:
        return self.folder / "packed"

    @property
    def whole(self) -> Path:
        """The file that becomes the output."""
        return self.staged

    @property
    def axes(self) -> str:
        return stored_axes(self.info)

    def create(self) -> None:
        """Write the staged file's header."""
        self.staged.write_bytes(b"")

    def data_offset(self) -> int:
        return 0

    def open(self, *, fresh: bool) -> None:
        if fresh:
            if (free := shutil.disk_usage(self.scratch).free) < self.info.nbytes:
                raise InputError(
                    f"{self.name} needs {format_bytes(self.info.nbytes)} in {self.scratch.parent}, which has "
                    f"{format_bytes(free)} free. Free some, give another --scratch, or write .zarr."
                )
            self.create()
            if self.staged.stat().st_size < (end := self.data_offset() + self.info.nbytes):
                os.truncate(self.staged, end)
        shape = [r.stop for r in self._index(self.info.box)]
        self.array = FlatArray(
            self.staged, shape, self.info.dtype.newbyteorder("<"), self.data_offset(), "r+"
        )

    def _index(self, box: Box) -> Index:
        ranges = dict(zip("czyx", (slice(0, self.info.channels), *box.slices), strict=True))
        return tuple(ranges[axis] for axis in self.axes)

    def write(self, box: Box, array: np.ndarray) -> None:
        assert self.array
        stored = np.einsum(f"{stored_axes(self.info)}->{self.axes}", array)
        self.array.write(self._index(box), stored, alone=self.is_alone)

    def read(self, box: Box) -> np.ndarray:
        assert self.array
        return np.einsum(f"{self.axes}->{stored_axes(self.info)}", self.array.read(self._index(box)))

    def flush(self) -> None:
        if self.array:
            self.array.flush()

    def close(self) -> None:
        if self.array:
            self.array.close()

    def is_half_published(self) -> bool:
        return not self.staged.exists()

    def publish(self, progress: Progress) -> None:
        if self.whole.exists():
            move_file(self.whole, self.path, self.folder)
