"""Raw tensors, as ZNN keeps them: little-endian, C-ordered and without a header.

`<file>.size` holds x, y, z and, if there are several, the number of channels, as little-endian `uint32`.
"""

import contextlib
import logging
import math
import os
import struct
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import saving
from volnet.geometry import format_shape
from volnet.progress import Progress
from volnet.volumes import FlatArray, Format, ReadOptions, Source, VolumeName
from volnet.volumes.formats.sidecar import SidecarWriter, beside, noted_shape, read_sidecar

log = logging.getLogger(__name__)

_USUAL_TYPES = {1: "uint8", 2: "uint16", 4: "float32", 8: "float64"}


def read_size(path: Path) -> tuple[int, ...]:
    """The shape in a `.size` file, slowest axis first."""
    layout = "little-endian uint32 x, y, z and, if there are several, the number of channels"
    if not path.is_file():
        raise InputError(f"{path} is missing. A raw tensor needs it, holding {layout}.")
    with path.open("rb") as file:
        data = file.read(64)
    if data and not data.strip(b"0123456789 ,x\t\r\n\xef\xbb\xbf"):
        raise InputError(f"{path} is text. It must be binary: {layout}.")
    if len(data) not in (12, 16):
        raise InputError(f"{path} has {path.stat().st_size} bytes. It must have 12 or 16: {layout}.")
    shape = struct.unpack(f"<{len(data) // 4}I", data)[::-1]
    if 0 in shape:
        raise InputError(f"{path} gives the empty shape {format_shape(shape)}. It must hold {layout}.")
    return shape


def detect(name: VolumeName) -> bool:
    path = name.path
    if not name.dataset and beside(path, ".size").is_file():
        return True
    if path.suffix == ".size" and path.with_suffix("").is_file():
        raise InputError(f"{name} holds only a raw tensor's shape. Name the tensor, {path.with_suffix('')}.")
    return False


def read(name: VolumeName, options: ReadOptions) -> Source:
    path, size_file = name.path, beside(name.path, ".size")
    if not size_file.exists() and path.is_symlink():
        size_file = beside(path.resolve(), ".size")
    shape, length = read_size(size_file), path.stat().st_size
    record, count = read_sidecar(path), math.prod(shape)
    if record and tuple(record["shape"]) not in (shape, shape[1:] if shape[0] == 1 else None):
        log.warning(f"{path}.json is stale, and is ignored: {size_file.name} has changed since. Delete it.")
        record = {}
    itemsize, given = length // count, options.input_dtype
    if length % count or itemsize not in _USUAL_TYPES:
        raise InputError(
            f"{name} has {length} bytes, but {size_file.name} says {format_shape(shape)}, "
            f"which needs 1, 2, 4 or 8 times {count}. "
            "The file is truncated, or the .size is another file's: copy both again."
        )
    dtype = np.dtype(record["dtype"]) if record else None
    if given is not None and given.itemsize == itemsize and (options.overrule or not record):
        dtype = given
    elif given is not None and options.overrule:
        raise InputError(
            f"{name} has {itemsize} bytes a voxel, but {given.name} takes {given.itemsize}. "
            f"Give another --input-dtype, such as {_USUAL_TYPES[itemsize]}."
        )
    if dtype is None:
        dtype = _likely_type(path, count, itemsize)
        log.info(f"{name} does not state its type. Reading it as {dtype}; give --input-dtype if it is not.")
    return FlatArray(path, shape, dtype.newbyteorder("<")).source("czyx"[-len(shape) :], record=record)


def _likely_type(path: Path, count: int, itemsize: int) -> np.dtype:
    """ZNN's floats, unless every value looked at is so small as a float that it must be an integer."""
    dtype = np.dtype(_USUAL_TYPES[itemsize])
    if dtype.kind == "f":
        starts = range(0, count, max(count // 64, 4096))
        bits = np.hstack([np.fromfile(path, f"<u{itemsize}", 4096, offset=at * itemsize) for at in starts])
        if 0 < bits.max() < np.array(1e-30 if itemsize == 4 else 1e-200, dtype).view(f"u{itemsize}"):
            return np.dtype(f"u{itemsize}")
    return dtype


class Writer(SidecarWriter):
    title = "a raw tensor"

    def replaced(self) -> list[Path]:
        return [self.path, beside(self.path, ".size")]

    def refuse_losses(self) -> None:
        """A `.size` goes with the tensor that it describes, or that volnet wrote."""
        super().refuse_losses()
        if not os.path.lexists(size_file := beside(self.path, ".size")):
            return
        with contextlib.suppress(InputError):
            shape = read_size(size_file)
            if self.path.exists() or shape == noted_shape(self.path):
                return
        raise InputError(f"{size_file} would be lost to the tensor's shape. Move it, or choose another name.")

    def publish(self, progress: Progress) -> None:
        super().publish(progress)
        with saving(beside(self.path, ".size")) as file:
            file.write(struct.pack(f"<{len(self.info.array_shape)}I", *reversed(self.info.array_shape)))


FORMAT = Format("raw", read, Writer, suffixes=(".raw", ".bin"), detect=detect, znn_layout=True)
