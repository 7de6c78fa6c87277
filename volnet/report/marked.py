"""Sections through a voxel, with the borders of all labels, a few objects filled, and a ring at the voxel."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from matplotlib.colors import to_rgb

from volnet.geometry import Box, Spacing, Triple
from volnet.metrics.truth import Reader
from volnet.report.colours import tint
from volnet.report.layers import Layer, paint
from volnet.report.sections import Panel, sections_through

WHOLE = "#f0e442"
PARTS = ("#56b4e9", "#d55e00", "#009e73", "#cc79a7", "#7a52e0")
SIDE, OBJECT_SIDES = 96, (48, 384)  # the usual, and the range for one that follows the size of its object
_PIXELS = 192
_PLANES = ("xy", "xz", "yz")
_OUTLINE = "#ff5ce1"  # of objects on a background, which is often too dark for a dark line


@dataclass(frozen=True)
class MarkedSections:
    """Readers cover `box` of a volume, in whose voxels all positions count. A `flat` one has only xy."""

    box: Box
    voxel_size: Spacing | None
    image: Layer | None
    flat: bool = False
    on_background: bool = False

    def panels(
        self, voxel: Triple, shown: Mapping[str, tuple[Reader, Mapping[int, str]]], side: int = SIDE
    ) -> Iterator[Panel]:
        """In each plane, one for each of the named labels `shown`, with the colours of some ids."""
        size = self.voxel_size or (1, 1, 1)
        for across, section in enumerate(sections_through(voxel, side, size, self.box, flat=self.flat)):
            under = paint([self.image], section, across) if self.image else 0.8
            zoom = np.delete(size, across) * max(_PIXELS / side, 1) / min(size)
            ring = np.delete(np.subtract(voxel, section.start), across)
            for name, (read, colours) in shown.items():
                labels = read(section.relative_to(self.box)).squeeze(across)
                pixels = _marked(under, labels, colours, zoom, ring, _OUTLINE if self.on_background else None)
                yield Panel(", ".join(filter(None, (name, _PLANES[across]))), pixels)


def _marked(
    under: np.ndarray | float,
    labels: np.ndarray,
    colours: Mapping[int, str],
    zoom: np.ndarray,
    ring: np.ndarray,
    outline: str | None,
) -> np.ndarray:
    """A picture with the borders of all labels, those in `colours` filled, and a ring around a voxel.

    It is enlarged to square pixels, so that borders are thin lines and the ring is round.
    """
    rows, columns = (
        (np.arange(round(n * by)) / by).astype(int) for n, by in zip(labels.shape, zoom, strict=True)
    )
    picture = np.broadcast_to(under, (*labels.shape, 3))[np.ix_(rows, columns)]
    labels = labels[np.ix_(rows, columns)]
    for label, colour in colours.items():
        picture = tint(picture, np.array(to_rgb(colour)), labels == label)
    borders = np.zeros(labels.shape, bool)
    borders[1:] = labels[1:] != labels[:-1]
    borders[:, 1:] |= labels[:, 1:] != labels[:, :-1]
    picture[borders] = to_rgb(outline) if outline else 0.45 * picture[borders]
    y, x = (ring + 0.5) * zoom
    distance = np.hypot(np.arange(len(rows))[:, None] - y, np.arange(len(columns)) - x)
    picture[abs(distance - 9) < 1.8] = 0
    picture[abs(distance - 9) < 0.8] = 1
    return picture
