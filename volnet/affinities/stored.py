"""Volumes of affinities: the layout that one is in, and views of it in another."""

import logging
from typing import Any

import numpy as np

from volnet.affinities.checks import check_layout
from volnet.affinities.edges import check_values, full_scale
from volnet.affinities.layouts import (
    DEFAULT_OFFSETS,
    EDGE_LAYOUTS,
    MAP_LAYOUTS,
    ZNN_OFFSETS,
    Layout,
    format_offsets,
    resolve_layout,
    stored_order,
)
from volnet.errors import InputError
from volnet.geometry import Box, triple
from volnet.volumes import View, Volume, as_image, read_padded
from volnet.volumes.source import StoredVolume

log = logging.getLogger(__name__)


def layout_of(volume: Volume, layout: str | None, offsets: Any) -> Layout:
    """How to read a volume as affinities. What has to be assumed is checked against its values."""
    info, raw = volume.info, volume.format.znn_layout
    own = isinstance(volume, StoredVolume) and bool(volume.source.record)
    found = resolve_layout(
        volume.name, info.array_shape, layout=layout, offsets=offsets, attrs=info.attrs, raw=raw, own=own
    )
    check_layout(found, volume.read, info.shape, volume.name)
    if found.assumed:
        log.info("%s states no offsets, so it is read in the %s layout.", volume.name, found.assumed)
    return found


def without_colour(volume: Volume, layout: str | None) -> Volume:
    """A volume with the channels that its layout says: one for a map that was saved as grey in RGB.

    A last axis of size 1 is usually spare, but in four axes of affinities it is x.
    """
    info = volume.info
    if (layout in EDGE_LAYOUTS or "offsets" in info.attrs) and getattr(volume, "axes", None) == "zyxt":
        count, *shape = info.shape

        def read(box: Box) -> np.ndarray:
            return volume.read(Box((0, *box.start[:2]), (count, *box.stop[:2])))[..., None]

        return View(volume, info.replace(shape=(*shape, 1), channels=count, chunks=None), read, "thin")
    return as_image(volume) if info.colour and layout in MAP_LAYOUTS else volume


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
    described = info.replace(channels=len(target), attrs=attrs, colour=False)
    return View(volume, described, read, "layout", source, invert)
