"""Whole volumes as arrays, for scripts."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import triple
from volnet.machine import format_bytes, usable_memory
from volnet.volumes.alignment import resolve_region
from volnet.volumes.claiming import open_output
from volnet.volumes.cutting import pieces
from volnet.volumes.names import Name
from volnet.volumes.opening import open_volume
from volnet.volumes.options import ReadOptions, WriteOptions
from volnet.volumes.volume import ArrayVolume


def read_volume(
    name: Name, *, region: str | None = None, axes: str | None = None, input_dtype: Any = None
) -> np.ndarray:
    """Read a volume, or its `region` "z0:z1,y0:y1,x0:x1", as `(z, y, x)` or `(channel, z, y, x)`.

    `axes` is the stored order where the file does not say, such as "zyxc", and `input_dtype` is the type of a
    raw tensor. The values and the order of the channels are the stored ones.
    """
    with open_volume(name, ReadOptions(axes, input_dtype=input_dtype)) as volume:
        box = resolve_region(volume, region)
        if (needed := box.size * volume.info.voxel_bytes) > usable_memory():
            raise InputError(
                f"{name} takes {format_bytes(needed)}, which is more than the memory. Read a region."
            )
        return volume.read(box)


def write_volume(
    name: Name,
    array: np.ndarray,
    *,
    voxel_size: float | Iterable[float] | None = None,
    offset: Iterable[float] | None = None,
    offsets: Iterable[Iterable[int]] | None = None,
    chunks: int | Iterable[int] | None = None,
    overwrite: bool = False,
) -> None:
    """Write `(y, x)`, `(z, y, x)` or `(channel, z, y, x)` in the format that the name's ending says.

    `voxel_size` and `offset` are z, y, x in nm. For affinities, `offsets` states each channel's z, y, x step.
    Something else under the name is replaced only with `overwrite`.
    """
    size = None if voxel_size is None else ReadOptions(voxel_size=voxel_size).voxel_size  # type: ignore[arg-type]
    attrs = {} if offsets is None else {"offsets": [triple(step) for step in offsets]}
    volume = ArrayVolume(array, voxel_size=size, offset=offset, attrs=attrs)
    if attrs and len(attrs["offsets"]) != (volume.info.channels or 1):
        raise InputError(
            f"There are {len(attrs['offsets'])} offsets for {volume.info.channels or 1} channels. "
            "Give one each."
        )
    options = WriteOptions(overwrite=overwrite, chunks=None if chunks is None else triple(chunks))
    with open_output(name, volume.info, fingerprint="array", inputs=[volume], options=options) as output:
        if not output.finished:
            for box in pieces(volume.info, output.chunks):
                output.write(box, volume.array[..., *box.slices])
            output.commit()
