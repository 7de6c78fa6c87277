"""Read affinities from a volume, in any layout."""

import logging
from typing import Any

from volnet.affinities.edges import Affinities, interpret
from volnet.affinities.layouts import (
    EDGE_LAYOUTS,
    Layout,
    resolve_layout,
)
from volnet.errors import InputError
from volnet.machine import format_bytes, usable_memory
from volnet.volumes import Volume, as_image

log = logging.getLogger(__name__)


def layout_of(volume: Volume, layout: str | None, offsets: Any) -> Layout:
    """How to read a volume as affinities, with a notice if that has to be assumed."""
    info = volume.info
    found = resolve_layout(
        volume.name,
        info.array_shape,
        layout=layout,
        offsets=offsets,
        attrs=info.attrs,
        raw=volume.format == "raw",
    )
    if found.assumed:
        log.info(
            "%s states no offsets, so it is read in the %s layout: channels %s, and 1 means one object. "
            "If that is wrong, give --layout or --offsets.",
            volume.name,
            found.assumed,
            "x, y, z" if found.assumed == "znn" else "z, y, x",
        )
    return found


def without_colour(volume: Volume, layout: str | None) -> Volume:
    """A probability map that was saved as grey in RGB, with one channel. Other volumes stay as they are."""
    return as_image(volume) if volume.info.colour and layout not in (None, *EDGE_LAYOUTS) else volume


def check_fits(volume: Volume, bytes_per_voxel: int, remedy: str = "") -> None:
    """Refuse a volume that, with the least that a job adds for each voxel, cannot be held in memory."""
    needed, there = volume.info.nbytes + volume.info.box.size * bytes_per_voxel, usable_memory()
    if needed > there:
        raise InputError(
            f"{volume.name} needs at least {format_bytes(needed)} of memory for this job, and there are "
            f"{format_bytes(there)}. Take a part with --region{remedy}."
        )


def read_affinities(volume: Volume, layout: Layout) -> Affinities:
    return interpret(volume.read(), layout, volume.name)
