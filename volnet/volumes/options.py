"""What the user says about a volume that its file does not, and how an output is to be stored."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.errors import InputError, did_you_mean
from volnet.geometry import Spacing, Triple, format_shape, parse_triple, parse_voxel_size
from volnet.options import OVERWRITE, Options, number, option, text

DTYPES = [f"{kind}{bits}" for kind in ("uint", "int") for bits in (8, 16, 32, 64)]
DTYPES += ["float16", "float32", "float64"]
COMPRESSIONS = ("auto", "none", "gzip")


def parse_axes(given: str) -> str:
    """Read the order of a file's axes, slowest first, such as `zyxc`."""
    axes = re.sub(r"[\s,]", "", given.lower())
    if not {"y", "x"} <= set(axes) <= set("tczyx") or len(set(axes)) != len(axes):
        raise InputError(f'"{given}" is not an order of axes. Name each stored axis once, like zyx or zyxc.')
    return axes


def parse_dtype(given: Any) -> np.dtype:
    """Read a type of number, or its name, such as `uint8`."""
    name = given.lower() if isinstance(given, str) else np.dtype(given).name
    name = {"float": "float32", "single": "float32", "double": "float64"}.get(name, name)
    if name not in DTYPES:
        raise InputError(f'"{given}" is not a type of voxel. {did_you_mean(name, DTYPES)}')
    return np.dtype(name)


@dataclass(frozen=True)
class ReadOptions(Options):
    axes: str | None = option(
        None, "The order of the input's stored axes, slowest first, such as zyxc.", parse_axes, "ORDER"
    )
    voxel_size: Spacing | None = option(
        None,
        "The input's voxel size in nm, where its file does not say or is wrong.",
        parse_voxel_size,
        "Z,Y,X",
    )
    input_dtype: np.dtype | None = option(
        None, "The type of a raw tensor that does not state it, or of MRC's bytes.", parse_dtype, "TYPE"
    )
    overrule: bool = True

    def stated_dtype(self, stored: np.dtype, meant: np.dtype) -> np.dtype:
        """The type that a file's writer `meant`, unless the user asks for the `stored` one."""
        is_asked_for = self.overrule and self.input_dtype is not None and self.input_dtype == stored
        return stored if is_asked_for else meant

    def secondary(self) -> "ReadOptions":
        """The options for a mask or other companion of the input: they only fill in what it leaves unsaid."""
        return dataclasses.replace(self, overrule=False)


@dataclass(frozen=True)
class WriteOptions(Options):
    overwrite: bool = OVERWRITE.field()
    scratch: str | None = option(
        None, "Where blocks wait until the output is whole.  [default: beside the output]", text, "FOLDER"
    )
    chunks: Triple | None = option(
        None, "The output's chunks, in HDF5, Zarr, N5 or precomputed.", parse_triple, "Z,Y,X", shapes=True
    )
    compression: str = option(
        "auto",
        "How to compress the output. auto is each format's usual way.",
        choices=COMPRESSIONS,
        shapes=True,
    )
    pyramid: bool = option(False, "Add coarser levels to a Zarr output, for viewers.", shapes=True)
    zarr_format: int | None = option(
        None,
        "2 writes OME-Zarr 0.4, and 3 writes 0.5.  [default: an existing store's, or else 3]",
        number(int, 2, 3),
        "2|3",
        shapes=True,
    )
    zarr_shards: Triple | None = option(
        None,
        "Pack the chunks of a Zarr 3 output into files of this many voxels, to make far fewer files.",
        parse_triple,
        "Z,Y,X",
        shapes=True,
    )
    in_place: bool = option(
        False, "Add to an existing HDF5 file without copying it. A kill can then destroy the file."
    )

    def check(self) -> None:
        if self.chunks and self.zarr_shards and np.mod(self.zarr_shards, self.chunks).any():
            raise InputError(
                f"Zarr shards of {format_shape(self.zarr_shards)} do not hold whole chunks of "
                f"{format_shape(self.chunks)}. Make --zarr-shards a multiple of --chunks."
            )


AS_STATED = ReadOptions()
AS_USUAL = WriteOptions()
