"""Read affinities from a volume, in any layout."""

import dataclasses
import itertools
import logging
from typing import Any

from volnet.affinities.edges import Affinities, interpret, is_binary, middle_of
from volnet.affinities.layouts import EDGE_LAYOUTS, Layout, resolve_layout
from volnet.geometry import Box
from volnet.volumes import Volume, as_image, pieces, samples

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


def read_affinities(volume: Volume, layout: Layout, box: Box) -> Affinities:
    """The affinities in a box. Boxes are read alike only once the layout is `settled`."""
    return interpret(volume.read(box), layout, volume.name, box.start)


def survey(volume: Volume, layout: Layout, *, thorough: bool = True) -> bool:
    """Give once the warnings that no block can, and return whether the volume is `Layout.binary`.

    Where samples hold no byte above 1, a `thorough` survey reads on until it finds one.
    """
    cuttings = (samples, pieces) if thorough else (samples,)
    boxes = itertools.chain.from_iterable(cutting(volume.info) for cutting in cuttings)
    binary = is_binary(map(volume.read, boxes), volume.name)
    if layout.assumed:
        read_affinities(volume, dataclasses.replace(layout, binary=binary), middle_of(volume.info.shape))
    return binary


def settled(layout: Layout, binary: bool) -> Layout:
    """The layout after the `survey`, in which every block is read alike and without a word."""
    return dataclasses.replace(layout, assumed=None, binary=binary)
