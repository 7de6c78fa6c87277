"""NumPy's `.npy`. Only the header goes through NumPy, so no pickle is ever loaded."""

import numpy as np
from numpy.lib import format as npy

from volnet.volumes.flat import FlatArray
from volnet.volumes.formats.sidecar import SidecarWriter, read_sidecar
from volnet.volumes.names import VolumeName
from volnet.volumes.options import ReadOptions
from volnet.volumes.source import Index, Source, file_stamps


def read(name: VolumeName, options: ReadOptions) -> Source:
    with name.path.open("rb") as file:
        read_header = (
            npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        )
        shape, fortran, dtype = read_header(file)
        offset = file.tell()
    if dtype.hasobject:
        raise ValueError("it holds Python objects and not numbers")
    record = read_sidecar(name.path)
    array = FlatArray(name.path, shape[::-1] if fortran else shape, dtype, offset)

    def read_region(index: Index) -> np.ndarray:
        return array.read(index[::-1]).T if fortran else array.read(index)

    axes = "czyx"[-len(shape) :] if record else None
    return Source(
        shape, dtype, read_region, lambda: file_stamps([name.path]), axes, record=record, close=array.close
    )


class Writer(SidecarWriter):
    title = "a .npy file"

    def create(self) -> None:
        descr = self.info.dtype.newbyteorder("<").str
        with self.staged.open("wb") as file:
            npy.write_array_header_1_0(
                file, {"descr": descr, "fortran_order": False, "shape": self.info.array_shape}
            )

    def data_offset(self) -> int:
        with self.staged.open("rb") as file:
            npy.read_magic(file)
            npy.read_array_header_1_0(file)
            return file.tell()
