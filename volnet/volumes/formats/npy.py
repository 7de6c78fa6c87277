"""NumPy's `.npy`. Only the header goes through NumPy, so no pickle is ever loaded."""

from pathlib import Path

import numpy as np
from numpy.lib import format as npy

from volnet.volumes import FlatArray, Format, ReadOptions, Source, VolumeName
from volnet.volumes.formats.sidecar import SidecarWriter, read_sidecar


def _read_header(path: Path) -> tuple[tuple[int, ...], bool, np.dtype, int]:
    """The shape, whether the order is Fortran's, the type, and where the voxels start."""
    with path.open("rb") as file:
        parse = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        return *parse(file), file.tell()


def read(name: VolumeName, options: ReadOptions) -> Source:
    shape, fortran, dtype, offset = _read_header(name.path)
    if dtype.hasobject:
        raise ValueError("it holds Python objects and not numbers")
    record = read_sidecar(name.path)
    array = FlatArray(name.path, shape[::-1] if fortran else shape, dtype, offset)
    source = array.source("czyx"[-len(shape) :] if record else None, record=record)
    if fortran:
        source.shape, source.read = shape, lambda index: array.read(index[::-1]).T
    return source


class Writer(SidecarWriter):
    title = "a .npy file"

    def create(self) -> None:
        header = {"descr": self.info.dtype.newbyteorder("<").str, "shape": self.info.array_shape}
        with self.staged.open("wb") as file:
            npy.write_array_header_1_0(file, header | {"fortran_order": False})

    def data_offset(self) -> int:
        return _read_header(self.staged)[-1]


FORMAT = Format("npy", read, Writer, suffixes=(".npy",), marks=[(0, b"\x93NUMPY")])
