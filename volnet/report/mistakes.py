"""Pictures of the worst splits and merges: the whole in one colour, beside its parts in several."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb

from volnet.geometry import Box
from volnet.metrics.truth import Reader, Truth
from volnet.report.colours import borders, tint
from volnet.report.layers import Layer, paint
from volnet.report.sections import Panel, cube_around, section_of

_SIDE, _ZOOM = 96, 2
_PLANES = ("xy", "xz", "yz")


@dataclass(frozen=True)
class Compared:
    """`segments` and `truth` cover `box` of the prediction, in whose voxels all positions count."""

    WHOLE = "#f0e442"
    PARTS = ("#56b4e9", "#d55e00", "#009e73", "#cc79a7", "#7a52e0")

    segments: Reader
    truth: Truth
    image: Layer | None
    box: Box

    def panels(self, error: Mapping[str, Any], whole: str, part: str) -> Iterator[Panel]:
        """The `whole`, an "object" or a "segment", and then its parts, in each plane."""
        sides = {"object": ("Truth", self.truth.labels.read), "segment": ("Prediction", self.segments)}
        colours = {whole: {error[whole]: self.WHOLE}, part: dict(zip(error[f"{part}s"], self.PARTS, strict=False))}
        for across in range(1 if self.truth.per_section or self.box.shape[0] == 1 else 3):
            for side, filled in colours.items():
                name, read = sides[side]
                yield Panel(f"{name}, {_PLANES[across]}", self._paint(read, filled, error["position"], across))

    def _paint(self, read: Reader, colours: Mapping[int, str], voxel: Sequence[int], across: int) -> np.ndarray:
        """A square about the voxel, with the borders of all labels, and those in `colours` filled."""
        size = self.truth.voxel_size or (1, 1, 1)
        box = section_of(cube_around(voxel, _SIDE, size, self.box), across, voxel[across])
        labels = read(box.relative_to(self.box)).squeeze(across)
        picture = paint([self.image], box, across) if self.image else np.full((*labels.shape, 3), 0.8)

        # Enlarged to square pixels, so that borders are thin lines and the ring is round.
        zoom = np.delete(size, across) * _ZOOM / min(size)
        rows, columns = (
            (np.arange(round(n * by)) / by).astype(int) for n, by in zip(labels.shape, zoom, strict=True)
        )
        labels, picture = labels[np.ix_(rows, columns)], picture[np.ix_(rows, columns)]
        for label, colour in colours.items():
            picture = tint(picture, np.array(to_rgb(colour)), labels == label)
        picture[borders(labels)] *= 0.45
        y, x = (np.delete(np.subtract(voxel, box.start), across) + 0.5) * zoom
        distance = np.hypot(np.arange(len(rows))[:, None] - y, np.arange(len(columns)) - x)
        picture[abs(distance - 9) < 1.8] = 0
        picture[abs(distance - 9) < 0.8] = 1
        return picture
