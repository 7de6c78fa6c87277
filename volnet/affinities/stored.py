"""Read affinities from a volume, in any layout."""

import dataclasses
import itertools
import logging
from typing import Any

from volnet.affinities.checks import check_layout
from volnet.affinities.edges import is_binary
from volnet.affinities.layouts import EDGE_LAYOUTS, Layout, resolve_layout
from volnet.geometry import Box
from volnet.volumes import View, Volume, as_image, pieces, samples

log = logging.getLogger(__name__)


def layout_of(volume: Volume, layout: str | None, offsets: Any) -> Layout:
    """How to read a volume as affinities. What has to be assumed is checked against its values."""
    info = volume.info
    found = resolve_layout(
        volume.name,
        info.array_shape,
        layout=layout,
        offsets=offsets,
        attrs=info.attrs,
        raw=volume.format == "raw",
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
        thin = info.replace(shape=(*shape, 1), channels=count, chunks=None)
        return View(
            volume,
            thin,
            lambda box: volume.read(Box((0, *box.start[:2]), (count, *box.stop[:2])))[..., None],
            "thin",
        )
    return as_image(volume) if info.colour and layout not in (None, *EDGE_LAYOUTS) else volume


def surveyed(volume: Volume, layout: Layout, *, thorough: bool = True) -> Layout:
    """With `Layout.binary`, which no block can tell, so that every block is read alike.

    Where samples hold no byte above 1, a `thorough` survey reads on until it finds one.
    """
    cuttings = (samples, pieces) if thorough or volume.info.dtype.itemsize > 1 else (samples,)
    boxes = itertools.chain.from_iterable(cutting(volume.info) for cutting in cuttings)
    binary = volume.info.dtype.kind == "u" and is_binary(map(volume.read, boxes), volume.name)
    return dataclasses.replace(layout, binary=binary)
