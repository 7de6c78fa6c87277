"""Pictures of the worst splits and merges: the whole in one colour, beside its parts in several."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import ImageColor

from volnet.geometry import Box, Spacing
from volnet.report.colours import Panel, borders, tint
from volnet.report.layers import Layer, paint
from volnet.report.markup import Markup, join, tag
from volnet.report.page import key, panel_row, section
from volnet.report.windows import cube_around, section_of
from volnet.volumes import Volume

_SIDE, _ZOOM = 96, 2
_PLANES = ("xy", "xz", "yz")
_WHOLE = "#f0e442"
_PARTS = ("#56b4e9", "#d55e00", "#009e73", "#cc79a7", "#7a52e0")


@dataclass(frozen=True)
class Compared:
    """`segments` and `truth` cover `box` of the prediction, in whose voxels all positions count."""

    segments: Volume
    truth: Volume
    image: Layer | None
    box: Box
    voxel_size: Spacing | None
    per_section: bool


def mistake_sections(scores: Mapping[str, Any], compared: Compared) -> Iterator[Markup]:
    hint = "" if compared.image else " Give --raw to see the image under them."
    for kind, whole, parts, about in (
        ("split", "object", "segments", "True objects that came out in pieces"),
        ("merge", "segment", "objects", "Segments that hold several true objects"),
    ):
        if (errors := scores.get(f"worst_{kind}s")) is None:
            continue
        about += f", by their share of VOI {kind}. The ring marks the second largest part, where it meets "
        about += f"the largest if it does.{hint}"
        pictures = (_mistake(error, whole, parts, compared) for error in errors)
        yield section(f"{kind}s", f"Worst {kind}s", about if errors else "There are none.", pictures)


def _mistake(error: Mapping[str, Any], whole: str, parts: str, compared: Compared) -> Markup:
    verb = "is cut into" if whole == "object" else "joins parts of"
    title = f"{whole.capitalize()} {error[whole]} {verb} {error['parts']:,} {parts}"
    place = (
        f"{error['bits']:.3g} bits ({error['share']:.0%}), at z,y,x = {','.join(map(str, error['position']))}"
    )
    legend = [key(_WHOLE, f"{whole} {error[whole]}")]
    for colour, part, voxels in zip(_PARTS, error[parts], error["voxels"], strict=False):
        legend.append(key(colour, f"{parts[:-1]} {part} ({voxels:,} voxels)"))
    sides = [("Truth", compared.truth), ("Prediction", compared.segments)][:: 1 if whole == "object" else -1]
    flat = compared.per_section or compared.box.shape[0] == 1
    panels = [
        _panel(compared, volume, colours, error["position"], across, f"{name}, {_PLANES[across]}")
        for across in range(1 if flat else 3)
        for (name, volume), colours in zip(
            sides, ({error[whole]: _WHOLE}, dict(zip(error[parts], _PARTS, strict=False))), strict=True
        )
    ]
    return join(
        tag("h3", f"{title}: {place}"), tag("p", [join(each, " ") for each in legend]), panel_row(panels)
    )


def _panel(
    compared: Compared,
    volume: Volume,
    colours: Mapping[int, str],
    voxel: Sequence[int],
    across: int,
    title: str,
) -> Panel:
    """A square about the voxel, with the borders of all labels, and those in `colours` filled."""
    size = np.array(compared.voxel_size or (1, 1, 1))
    box = section_of(cube_around(voxel, _SIDE, compared.voxel_size, compared.box), across, voxel[across])
    labels = volume.read(box.relative_to(compared.box)).squeeze(across)
    picture = paint([compared.image], box, across) if compared.image else np.full((*labels.shape, 3), 0.8)

    # Enlarged to square pixels, so that borders are thin lines and the ring is round.
    zoom = np.delete(size, across) * _ZOOM / size.min()
    rows, columns = (
        (np.arange(round(n * by)) / by).astype(int) for n, by in zip(labels.shape, zoom, strict=True)
    )
    labels, picture = labels[np.ix_(rows, columns)], picture[np.ix_(rows, columns)]
    for label, colour in colours.items():
        picture = tint(picture, np.divide(ImageColor.getrgb(colour), 255), labels == label)
    picture[borders(labels)] *= 0.45
    y, x = (np.delete(np.subtract(voxel, box.start), across) + 0.5) * zoom
    distance = np.hypot(np.arange(len(rows))[:, None] - y, np.arange(len(columns)) - x)
    picture[abs(distance - 9) < 1.8] = 0
    picture[abs(distance - 9) < 0.8] = 1
    return Panel(title, picture)
