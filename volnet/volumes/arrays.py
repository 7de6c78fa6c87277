"""A whole volume as an array, for scripts."""

from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.machine import format_bytes, usable_memory
from volnet.volumes.alignment import resolve_region
from volnet.volumes.names import Name
from volnet.volumes.opening import open_volume
from volnet.volumes.options import ReadOptions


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
