"""Translate a volume of affinities from one layout into another, region by region."""

import logging
from typing import Any

import numpy as np

from volnet.affinities.edges import check_values, full_scale
from volnet.affinities.layouts import (
    DEFAULT_OFFSETS,
    ZNN_OFFSETS,
    format_offsets,
    stored_order,
)
from volnet.affinities.stored import layout_of
from volnet.errors import InputError
from volnet.geometry import Box, triple
from volnet.volumes import View, Volume, read_padded

log = logging.getLogger(__name__)


def translated(
    volume: Volume,
    *,
    layout: str | None = None,
    offsets: Any = None,
    to_layout: str | None = None,
    raw: bool = False,
) -> Volume:
    """A volume of affinities in `to_layout`, with attributes that say so. `raw`: it goes into a raw tensor.

    With no `to_layout` the layout is volnet's own: 1 means one object, and three channels are in z, y, x
    order, or in ZNN's for a raw tensor. A volume that nothing marks as affinities is returned as it is.
    """
    info = volume.info
    if layout is None and offsets is None and to_layout is None:
        order, attrs = stored_order(info.attrs, raw=raw)
        if order is None:
            return volume
        return View(volume, info.replace(attrs=attrs), lambda box: volume.read(box)[order], "layout", order)
    source = layout_of(volume, layout, offsets)
    if source.is_map:
        raise InputError(
            f"{volume.name} is a probability map, which has no layout to translate. Leave out --to-layout."
        )
    backward = [min(offset, triple(-step for step in offset)) for offset in source.offsets]
    target = source.offsets
    if to_layout in ("znn", "waterz"):
        target = ZNN_OFFSETS if to_layout == "znn" else DEFAULT_OFFSETS
        if not set(target) <= set(backward):
            raise InputError(
                f"The {to_layout} layout has the offsets {format_offsets(target)}, and {volume.name} has "
                f"{format_offsets(source.offsets)}. Use --to-layout volnet, which keeps any."
            )
        if len(backward) > 3:
            log.info("The %s layout has three channels, so the long-range ones are left out.", to_layout)
    elif sorted(backward) == sorted(DEFAULT_OFFSETS):
        target = ZNN_OFFSETS if raw and to_layout is None else DEFAULT_OFFSETS
    invert = source.inverted != (to_layout == "elf")
    if invert and info.dtype.kind != "f" and info.dtype != np.uint8:
        raise InputError(f"{volume.name} holds {info.dtype}. Convert it to floats from 0 to 1 first.")

    def read(box: Box) -> np.ndarray:
        values = volume.read(box).reshape(-1, *box.shape)
        channels = []
        for offset in target:
            if offset in source.offsets:
                channels.append(values[source.offsets.index(offset)])
            else:  # the same edges, kept at their other voxel
                other_ends = read_padded(volume, box.shift(offset), "constant").reshape(values.shape)
                channels.append(other_ends[backward.index(offset)])
        values = np.stack(channels)
        if invert:
            values = full_scale(values) - check_values(values, volume.name)
        # Edges that leave the volume join nothing.
        for channel, offset in zip(values, target, strict=True):
            outside = np.ones(box.shape, bool)
            outside[info.box.shift(-step for step in offset).intersect(box).relative_to(box).slices] = False
            channel[outside] = full_scale(values) if to_layout == "elf" else 0
        return values

    attrs = {key: value for key, value in info.attrs.items() if key != "layout"}
    attrs |= {"offsets": target} | ({"layout": "elf"} if to_layout == "elf" else {})
    return View(
        volume, info.replace(channels=len(target), attrs=attrs, colour=False), read, "layout", source, invert
    )
