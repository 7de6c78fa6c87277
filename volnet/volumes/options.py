"""What the user says about a volume that its file does not, and how an output is to be stored."""

import dataclasses
import math
import re
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from volnet.errors import InputError, did_you_mean
from volnet.geometry import Spacing, Triple, format_shape, triple
from volnet.volumes.volume import spacing

DTYPES = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
DTYPES += ["float16", "float32", "float64"]
COMPRESSIONS = ("auto", "none", "gzip")


def parse_axes(text: str) -> str:
    """Read the order of a file's axes, slowest first, such as `zyxc`."""
    axes = re.sub(r"[\s,]", "", text.lower())
    if not {"y", "x"} <= set(axes) <= set("tczyx") or len(set(axes)) != len(axes):
        raise InputError(f'"{text}" is not an order of axes. Name each stored axis once, like zyx or zyxc.')
    return axes


def parse_voxel_size(text: str) -> Spacing:
    """Read `z,y,x` in nm, or one number for all three."""
    try:
        sizes = [
            float(part)
            for part in re.split(r"\s*[,x]\s*|\s+", text.strip(" []()").removesuffix("nm").strip())
        ]
    except ValueError:
        sizes = []
    if len(sizes) not in (1, 3) or not all(0 < size < math.inf for size in sizes):
        raise InputError(f'"{text}" is not a voxel size. Give positive numbers in nm as z,y,x, like 40,4,4.')
    return spacing(sizes * (3 // len(sizes)))


def parse_dtype(text: str) -> np.dtype:
    """Read the name of a type of number, such as `uint8`."""
    name = {"float": "float32", "single": "float32", "double": "float64"}.get(text.lower(), text.lower())
    if name not in DTYPES:
        raise InputError(f'"{text}" is not a type of voxel. {did_you_mean(name, DTYPES)}')
    return np.dtype(name)


@dataclass(frozen=True)
class ReadOptions:
    """`axes` and `voxel_size` (nm) overrule the file. `input_dtype` settles a type that is in doubt."""

    axes: str | None = None
    voxel_size: Spacing | None = None
    input_dtype: np.dtype | str | None = None
    overrule: bool = True

    def __post_init__(self) -> None:
        if self.axes is not None:
            object.__setattr__(self, "axes", parse_axes(self.axes))
        if self.voxel_size is not None:
            sizes = ",".join(map(str, np.ravel(self.voxel_size)))
            object.__setattr__(self, "voxel_size", parse_voxel_size(sizes))
        if isinstance(self.input_dtype, str):
            object.__setattr__(self, "input_dtype", parse_dtype(self.input_dtype))

    def stated_dtype(self, stored: np.dtype, meant: np.dtype) -> np.dtype:
        """The type that a file's writer `meant`, unless the user asks for the `stored` one."""
        return (
            stored if self.overrule and self.input_dtype is not None and self.input_dtype == stored else meant
        )

    def secondary(self) -> "ReadOptions":
        """The options for a mask or other companion of the input: they only fill in what it leaves unsaid."""
        return dataclasses.replace(self, overrule=False)


@dataclass(frozen=True)
class WriteOptions:
    """How an output is stored. `in_place` changes an HDF5 file that holds other data without a copy."""

    overwrite: bool = False
    scratch: Path | str | None = None
    chunks: Triple | None = None
    compression: str = "auto"
    pyramid: bool = False
    zarr_format: int | None = None
    zarr_shards: Triple | None = None
    in_place: bool = False

    def __post_init__(self) -> None:
        for field, noun in (("chunks", "chunks"), ("zarr_shards", "Zarr shards")):
            if (given := getattr(self, field)) is not None:
                object.__setattr__(self, field, shape := triple(given))
                if min(shape) < 1:
                    raise InputError(f"The {noun} {shape} are too small. Each of z,y,x must be at least 1.")
        if self.chunks and self.zarr_shards and np.mod(self.zarr_shards, self.chunks).any():
            raise InputError(
                f"Zarr shards of {format_shape(self.zarr_shards)} do not hold whole chunks of "
                f"{format_shape(self.chunks)}. Make --zarr-shards a multiple of --chunks."
            )
        if self.compression not in COMPRESSIONS:
            raise InputError(
                f'"{self.compression}" is not a compression. {did_you_mean(self.compression, COMPRESSIONS)}'
            )
        if self.zarr_format not in (None, 2, 3):
            raise InputError(f"There is no Zarr format {self.zarr_format}. Choose 2 or 3.")


AS_STATED = ReadOptions()
AS_USUAL = WriteOptions()
