"""Options about reading and writing volumes, gathered so that a command receives one value for each."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from volnet.geometry import parse_voxel_size
from volnet.volumes.options import (
    COMPRESSIONS,
    ReadOptions,
    WriteOptions,
    parse_axes,
    parse_dtype,
)

from . import options

DTYPE = options.Parsed("type", parse_dtype)
FOLDER = click.Path(file_okay=False, path_type=Path)


def gathered(kind: type, argument: str) -> options.Decorator:
    """Hand the command one `kind`, as `argument`, in place of the options named like its fields."""

    def decorate(command: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(command)
        def gather(*args: Any, **given: Any) -> Any:
            fields = {
                field.name: given.pop(field.name) for field in dataclasses.fields(kind) if field.name in given
            }
            return command(*args, **given, **{argument: kind(**fields)})

        return gather

    return decorate


reading = options.together(
    click.option(
        "--voxel-size",
        type=options.Parsed("z,y,x", parse_voxel_size),
        help="The input's voxel size in nm, where its file does not say or is wrong.",
    ),
    click.option(
        "--axes",
        type=options.Parsed("order", parse_axes),
        help="The order of the input's stored axes, slowest first, such as zyxc.",
    ),
    click.option(
        "--input-dtype",
        type=DTYPE,
        help="The type of a raw tensor that does not state it, or of MRC's bytes.",
    ),
    gathered(ReadOptions, "read_options"),
)

writing = options.together(
    options.overwrite,
    click.option(
        "--chunks", type=options.TRIPLE, help="The output's chunks, in HDF5, Zarr, N5 or precomputed."
    ),
    click.option(
        "--compression",
        type=click.Choice(COMPRESSIONS, case_sensitive=False),
        default="auto",
        show_default=True,
        help="How to compress the output. auto takes each format's usual way.",
    ),
    click.option("--pyramid", is_flag=True, help="Add coarser levels to a Zarr output, for viewers."),
    click.option(
        "--zarr-format",
        type=click.IntRange(2, 3),
        metavar="2|3",
        help="2 writes OME-Zarr 0.4, and 3 writes 0.5.  [default: an existing store's, or else 3]",
    ),
    click.option(
        "--zarr-shards",
        type=options.TRIPLE,
        help="Pack the chunks of a Zarr 3 output into files of this many voxels, to make far fewer files.",
    ),
    click.option(
        "--scratch",
        type=FOLDER,
        help="Where blocks wait until the output is whole.  [default: beside the output]",
    ),
    click.option(
        "--in-place",
        is_flag=True,
        help="Add to an existing HDF5 file without copying it. A kill can then destroy the file.",
    ),
    gathered(WriteOptions, "write_options"),
)

region = options.together(
    click.option(
        "--region", metavar="z0:z1,y0:y1,x0:x1", help="Only this part, in voxels of the first input."
    ),
    click.option("--region-of", metavar="VOLUME", help="Only the part that another volume covers."),
)
