"""NIfTI-1 and NIfTI-2 in one file, plain or in gzip. nibabel handles the header.

The file's first index runs fastest, so it is x: the stored order is volnet's, and SimpleITK's.
"""

import functools
import gzip
import logging
import math
import shutil
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

from volnet.errors import InputError, import_extra
from volnet.files.atomic import sync
from volnet.files.recipe import plain
from volnet.progress import Progress
from volnet.volumes import FlatArray, Format, ReadOptions, VolumeName
from volnet.volumes.formats.sidecar import SidecarWriter, read_sidecar
from volnet.volumes.orientation import ORIENTATION, UNITS, Orientation
from volnet.volumes.source import Index, Source, truncated

GREATEST_RATIO = 1032  # of gzip
_ZYX = [2, 1, 0, 3]  # turns the columns of an affine from NIfTI's order to ours, and back
_SILENT = logging.Logger(__name__, logging.CRITICAL + 1)  # nibabel reports each field that it mends


def _nibabel() -> ModuleType:
    return import_extra("nibabel", "formats", "A NIfTI file")


def _read_header(name: VolumeName, packed: bool) -> Any:
    nibabel = _nibabel()
    with (gzip.open if packed else open)(name.path, "rb") as file:
        head = file.read(nibabel.Nifti2Header.sizeof_hdr)
    for kind in (nibabel.Nifti2Header, nibabel.Nifti1Header):
        if kind.may_contain_header(head):
            header = kind(head[: kind.sizeof_hdr], check=False)
            header.check_fix(_SILENT)
            if header["magic"] == kind.single_magic:
                return header
    raise InputError(f"{name} does not start with the header of a NIfTI image. Save it as .nii again.")


def read(name: VolumeName, options: ReadOptions) -> Source:
    with name.path.open("rb") as file:
        packed = file.read(2) == b"\x1f\x8b"
    header = _read_header(name, packed)
    shape, dtype = header.get_data_shape()[::-1], header.get_data_dtype()
    if min(shape, default=0) < 1:
        raise ValueError("its header gives a size below 1")
    # The standard has time fourth and channels fifth, but channels are often fourth, with no unit of time.
    is_timed = int(header["xyzt_units"]) & 0x38 in (8, 16, 24)
    axes = ("tttctzyx" if len(shape) > 4 or is_timed else "czyx")[-len(shape) :]
    if colour := bool(dtype.names):
        shape, axes, dtype = (*shape, len(dtype)), axes.replace("c", "t") + "c", dtype[0]
    start = max(header.get_data_offset(), header.single_vox_offset)
    if packed:
        source = _packed(name.path, shape, dtype, start)
        source.chunks = [size if axis in "yx" else 1 for axis, size in zip(axes, shape, strict=True)]
    else:
        source = FlatArray(name.path, shape, dtype, start).source()
    source.axes, source.colour, source.record = axes, colour, read_sidecar(name.path)
    if not source.record:  # which has the orientation as volnet was given it
        orientation = _orientation(header)
        source.scale, source.attrs = orientation.voxel_size, {ORIENTATION: plain(orientation)}
    slope, intercept = header.get_slope_inter()
    if not colour and slope is not None and (slope, intercept) != (1, 0):
        stored, source.dtype = source.read, np.result_type(dtype, np.float32)
        source.read = lambda index: stored(index) * np.float64(slope) + intercept
    return source


def _packed(path: Path, shape: tuple[int, ...], dtype: np.dtype, start: int) -> Source:
    """A gzip stream can be entered only where its state was noted, so the first read goes through it all."""
    end = start + math.prod(shape) * dtype.itemsize
    if end > GREATEST_RATIO * path.stat().st_size:
        raise truncated(path)
    indexed = import_extra("indexed_gzip", "formats", "A .nii.gz file")
    spacing = min(max(1 << 18, end >> 10), 1 << 30)  # a note takes 32 KB
    file = indexed.IndexedGzipFile(str(path), spacing=spacing, buffer_size=1 << 16)
    array = FlatArray(path, shape, dtype, start, file=file, call_bytes=spacing)

    @functools.cache
    def index_once() -> None:
        with array.lock:
            file.build_full_index()  # which checks the stream's CRC too

    def read(index: Index) -> np.ndarray:
        index_once()
        return array.read(index)

    return Source(shape, dtype, read, close=array.close)


def _orientation(header: Any) -> Orientation:
    codes = int(header["qform_code"]), int(header["sform_code"])
    affine = header.get_best_affine()[:, _ZYX]
    if not (np.isfinite(affine).all() and np.linalg.det(affine)):
        codes, affine = (0, 0), np.diag([*np.nan_to_num(header["pixdim"][1:4], nan=1), 1])[:, _ZYX]
    unit = {1: "meter", 2: "mm", 3: "micron"}.get(int(header["xyzt_units"]) & 7, "unknown")
    steps = np.linalg.norm(affine[:, :3], axis=0)
    is_default = (steps == 1).all() and not (any(codes) and affine[:3, 3].any())  # as ITK saves a bare array
    if unit not in UNITS or is_default:
        return Orientation(affine, unit, codes)
    z, y, x = (float(f"{step * UNITS[unit]:.6g}") for step in steps)  # no more digits than float32 had
    return Orientation(affine, unit, codes, (z, y, x))


class Writer(SidecarWriter):
    title = "NIfTI"
    dtypes = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64")
    holds_time = True

    @functools.cached_property
    def header(self) -> Any:
        nibabel, info = _nibabel(), self.info
        kind = nibabel.Nifti1Header if max(info.file_shape) < 2**15 else nibabel.Nifti2Header
        header = kind(endianness="<")
        header.set_data_dtype(info.dtype)
        header.set_data_shape(info.file_shape[::-1])
        header.set_data_offset(kind.single_vox_offset)
        orientation = Orientation.of(info) or Orientation(np.eye(4)[:, _ZYX])
        if info.voxel_size and ORIENTATION not in info.attrs:
            affine = np.diag([*info.voxel_size[::-1], 1e3]) / 1e3
            affine[:3, 3] = affine.diagonal()[:3] / 2  # the corner of the first voxel is at 0
            orientation = Orientation(affine[:, _ZYX], "micron")
        affine = orientation.affine_of(info)[:, _ZYX]
        header.set_qform(affine, orientation.codes[0])
        header.set_sform(affine, orientation.codes[1])
        header.set_xyzt_units(orientation.unit, "sec" if info.time_points else None)
        return header

    def create(self) -> None:
        self.staged.write_bytes(self.header.binaryblock)

    def data_offset(self) -> int:
        return self.header.get_data_offset()

    @property
    def whole(self) -> Path:
        return self.packed if self.name.path.suffix.lower() == ".gz" else self.staged

    def finish(self, progress: Progress) -> None:
        if self.whole == self.packed:
            with self.staged.open("rb") as source, gzip.GzipFile(self.packed, "wb", 1, mtime=0) as file:
                shutil.copyfileobj(source, file, 1 << 20)
            sync(self.packed)


FORMAT = Format("nifti", read, Writer, suffixes=(".nii", ".nii.gz"), marks=[(344, b"n+1\0"), (4, b"n+2\0")])
