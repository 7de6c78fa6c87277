"""The whole of `volnet convert`. It stands here because it translates affinities on their way."""

import contextlib
import logging
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from volnet.affinities.layouts import DEFAULT_OFFSETS, ZNN_OFFSETS
from volnet.blocks.convert import copy_volume
from volnet.errors import InputError
from volnet.geometry import triple
from volnet.progress import Progress, silent
from volnet.volumes import (
    Name,
    ReadOptions,
    Volume,
    WriteOptions,
    crop,
    open_volume,
    output_format,
    resolve_region,
    samples,
)
from volnet.volumes.combine import averaged, cast, concatenated
from volnet.volumes.kinds import likely_kind
from volnet.volumes.options import parse_dtype
from volnet.volumes.volume import View, plain

log = logging.getLogger(__name__)


def convert(
    input: Name | Sequence[Name],
    output: Name,
    *,
    region: str | None = None,
    dtype: Any = None,
    chunks: int | Iterable[int] | None = None,
    concat: str | None = None,
    mean: bool = False,
    voxel_size: Any = None,
    axes: str | None = None,
    layout: str | None = None,
    to_layout: str | None = None,
    overwrite: bool = False,
    progress: Progress = silent,
) -> None:
    """Copy a volume of any size into the format that the name `output` says.

    Several inputs are joined along the axis `concat` ("c", "z", "y" or "x"), or averaged with `mean`. A value
    that `dtype` cannot hold is refused. `voxel_size` (nm), `axes` and `layout` say what the input does not,
    and `to_layout` is the layout in which to write affinities.
    """
    convert_files(
        [input] if isinstance(input, str | os.PathLike) else input,
        output,
        ReadOptions(axes, voxel_size),
        WriteOptions(overwrite=overwrite, chunks=None if chunks is None else triple(chunks)),
        region=region,
        dtype=None
        if dtype is None
        else parse_dtype(dtype if isinstance(dtype, str) else np.dtype(dtype).name),
        concat=concat,
        mean=mean,
        layout=layout,
        to_layout=to_layout,
        progress=progress,
    )


def convert_files(
    inputs: Sequence[Name],
    output: Name,
    read_options: ReadOptions,
    write_options: WriteOptions,
    *,
    region: str | None = None,
    region_of: Name | None = None,
    dtype: np.dtype | None = None,
    concat: str | None = None,
    mean: bool = False,
    layout: str | None = None,
    offsets: Any = None,
    to_layout: str | None = None,
    progress: Progress = silent,
) -> None:
    """Each input is translated and cast, then they are combined, and the region is taken from the result."""
    if not inputs or concat not in (None, "c", "z", "y", "x"):
        raise InputError("Give at least one input, and as the axis to join them along, c, z, y or x.")
    if (concat and mean) or (len(inputs) > 1 and not concat and not mean):
        raise InputError(
            f"Give either --concat AXIS to join the {len(inputs)} inputs, or --mean to average them. "
            "For a glob of slices, put it in quotes."
        )
    raw = output_format(output) == "raw"
    with contextlib.ExitStack() as stack:
        volumes = [stack.enter_context(open_volume(name, read_options, output=output)) for name in inputs]
        volumes = [_in_layout(volume, layout, offsets, to_layout, raw) for volume in volumes]
        # A mean is rounded once, after it is taken. Inputs of several types need one first.
        if dtype is not None and (
            not mean or dtype.kind == "f" or len({each.info.dtype for each in volumes}) > 1
        ):
            volumes = [cast(volume, dtype) for volume in volumes]
        volume = averaged(volumes) if mean else concatenated(volumes, concat) if concat else volumes[0]
        if concat == "c" and to_layout is None and "offsets" in volume.info.attrs:
            volume = _in_layout(volume, None, None, None, raw)
        volume = crop(volume, resolve_region(volume, region, region_of, read_options))
        copy_volume(
            volume if dtype is None else cast(volume, dtype), output, write_options, progress, [region_of]
        )


def _in_layout(volume: Volume, layout: str | None, offsets: Any, to_layout: str | None, raw: bool) -> Volume:
    info = volume.info
    if layout in ("boundary", "interior") and to_layout is None:
        return View(volume, info.replace(attrs={**info.attrs, "layout": layout}), volume.read, "map")
    if (
        layout is not None
        or offsets is not None
        or to_layout is not None
        or (raw and "offsets" in info.attrs)
    ):
        from volnet.affinities.translate import translated  # only now, since most volumes are no affinities

        return translated(volume, layout=layout, offsets=offsets, to_layout=to_layout, raw=raw)
    if volume.format == "raw" and info.attrs.get("offsets") == plain(ZNN_OFFSETS):
        # Undo the order that the raw tensor imposed, so that the way there and back changes nothing.
        ordered = info.replace(attrs={**info.attrs, "offsets": DEFAULT_OFFSETS})
        return View(volume, ordered, lambda box: volume.read(box)[::-1], "reversed")
    crosses = info.channels == 3 and "offsets" not in info.attrs and raw != (volume.format == "raw")
    if crosses and likely_kind(info, map(volume.read, samples(info))) == "affinities":
        log.warning(
            f"{volume.name} seems to hold affinities, but states no offsets, "
            "so its channels are copied as they "
            "are. A raw tensor's are taken as x, y, z and others' as z, y, x: "
            f"give --layout {'volnet' if raw else 'znn'} to translate them."
        )
    return volume
