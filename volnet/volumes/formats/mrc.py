"""MRC maps and stacks. mrcfile handles the header, whose lengths are in ångströms."""

import warnings
from types import ModuleType
from typing import Any

import numpy as np

from volnet.errors import import_extra
from volnet.files.atomic import sync
from volnet.progress import Progress
from volnet.volumes import FlatArray, Format, ReadOptions, VolumeName, pieces
from volnet.volumes.formats.sidecar import SidecarWriter, read_sidecar
from volnet.volumes.source import Source, truncated

HEADER_BYTES = 1024
IMOD_STAMP = 1146047817


def _mrcfile() -> ModuleType:
    return import_extra("mrcfile", "formats", "An MRC file")


def _in_nm(angstroms: Any) -> float:
    return float(f"{float(angstroms) / 10:.6g}")  # no more digits than the header's float32 had


def read(name: VolumeName, options: ReadOptions) -> Source:
    mrcfile = _mrcfile()
    if name.path.stat().st_size < HEADER_BYTES:
        raise truncated(name, "it is shorter than an MRC header")
    # mrcfile allocates the extended header before it reads it, in whichever byte order the file has.
    extended = np.fromfile(name.path, "<u4", 1, offset=92)
    if min(extended[0], extended.byteswap()[0]) > name.path.stat().st_size:
        raise truncated(name, "its header claims more than the file holds, or it is no MRC file")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # microscopes leave out marks that the standard asks for
        with mrcfile.open(name.path, header_only=True, permissive=True) as file:
            header = file.header
    shape = tuple(map(int, mrcfile.utils.data_shape_from_header(header)))
    dtype = mrcfile.utils.data_dtype_from_header(header)
    stamp, flags = np.frombuffer(header.tobytes(), header.nx.dtype, 2, offset=152)
    shifted = False
    if header.mode == 0:
        # IMOD's bytes run from 0 to 255, and its first flag says that it stored them less 128. MRC2014's are
        # signed, and older files' are not, unless the range in the header says otherwise.
        low, high = header.dmin, header.dmax
        unsigned = high - 128 >= -min(low, 0) or (not 20140 <= header.nversion < 30000 and low >= 0)
        meant = np.dtype(np.uint8) if unsigned or stamp == IMOD_STAMP else dtype
        dtype = options.stated_dtype(dtype, options.stated_dtype(np.dtype(np.uint8), meant))
        shifted = dtype == np.uint8 and stamp == IMOD_STAMP and flags & 1
    if min(shape) < 1 or header.nsymbt < 0:
        raise ValueError("its header gives a size below 1")
    array = FlatArray(name.path, shape, dtype, HEADER_BYTES + int(header.nsymbt))
    order = [int(header.maps), int(header.mapr), int(header.mapc)]
    spatial = "".join(" xyz"[axis] for axis in order) if sorted(order) == [1, 2, 3] else "zyx"
    scale = [_in_nm(header.cella[axis] / max(header[f"m{axis}"], 1)) for axis in spatial]
    has_scale = set(scale) != {0.1} and all(scale[1:])  # 1 Å is what programs write when they do not know
    origin = [_in_nm(header.origin[axis]) if has_scale else float(header.origin[axis]) for axis in spatial]
    if not any(origin):
        starts = [int(header[f"n{axis}start"]) for axis in "zyx"]  # of sections, rows and columns
        origin = np.multiply(starts, scale if has_scale else 1).tolist()
    has_origin = any(origin) and stamp != IMOD_STAMP  # IMOD's origin means another thing
    source = array.source(("c" + spatial)[-len(shape) :], record=read_sidecar(name.path))
    source.scale = scale[-len(shape) :] if has_scale else None
    source.origin = origin[-len(shape) :] if has_origin else None
    if shifted:
        source.read = lambda index: array.read(index) ^ 128
    return source


class Writer(SidecarWriter):
    title = "MRC"
    dtypes = ("int8", "uint16", "int16", "float16", "float32")

    def create(self) -> None:
        mrcfile, info = _mrcfile(), self.info
        mode = mrcfile.utils.mode_from_dtype(info.dtype)
        with mrcfile.new_mmap(self.staged, info.array_shape, mode, overwrite=True) as file:
            if info.voxel_size:
                file.voxel_size = tuple(10 * length for length in info.voxel_size[::-1])
                file.header.origin = tuple(10 * length for length in (info.offset or (0, 0, 0))[::-1])

    def data_offset(self) -> int:
        return HEADER_BYTES

    def finish(self, progress: Progress) -> None:
        """Viewers set their contrast by the range in the header."""
        ranges = np.array([(block.min(), block.max()) for block in map(self.read, pieces(self.info))])
        if np.isfinite(ranges).all():
            with _mrcfile().mmap(self.staged, "r+") as file:
                file.header.dmin, file.header.dmax = ranges.min(), ranges.max()
                file.header.dmean = np.finfo(np.float32).min  # below the range, which marks it as unknown
            sync(self.staged)


FORMAT = Format("mrc", read, Writer, suffixes=(".mrc", ".map", ".rec", ".mrcs"), marks=[(208, b"MAP ")])
