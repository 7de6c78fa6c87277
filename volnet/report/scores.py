"""The page of `volnet evaluate --report`. It draws an error as its whole, beside its parts."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb

from volnet.geometry import Box
from volnet.metrics.truth import Reader, Truth
from volnet.report.colours import tint
from volnet.report.files import check_target
from volnet.report.layers import make_layer, paint
from volnet.report.page import write_page
from volnet.report.sections import Panel, sections_through
from volnet.volumes import Name, Volume, align

_SIDE, _ZOOM = 96, 2
_PLANES = ("xy", "xz", "yz")
_WHOLE = "#f0e442"
_PARTS = ("#56b4e9", "#d55e00", "#009e73", "#cc79a7", "#7a52e0")


class ScorePage:
    """Make it before any work: it refuses a name that cannot be written, and an image that lies elsewhere."""

    def __init__(
        self, name: Name, prediction: Volume, image: Volume | None, overwrite: bool, inputs: Sequence[Name]
    ) -> None:
        self.target = check_target(name, (".html", ".htm"), overwrite=overwrite, inputs=inputs)
        if image:
            align(prediction, image, resample=True)
        self.prediction = prediction.name
        self.image = make_layer(prediction, image, "image") if image else None

    def write(self, scores: Mapping[str, Any], segments: Reader | None, truth: Truth, box: Box) -> None:
        """`segments` and `truth` cover `box` of the prediction, in whose voxels all positions count."""

        def panels(error: Mapping[str, Any], whole: str, part: str) -> Iterator[Panel]:
            assert segments  # without them there are no errors
            sides = {"object": ("Truth", truth.labels.read), "segment": ("Prediction", segments)}
            parts = dict(zip(error[f"{part}s"], _PARTS, strict=False))
            voxel, size = error["position"], truth.voxel_size or (1, 1, 1)
            sections = sections_through(voxel, _SIDE, size, box, flat=truth.per_section)
            for across, section in enumerate(sections):
                under = paint([self.image], section, across) if self.image else 0.8
                zoom = np.delete(size, across) * _ZOOM / min(size)
                ring = np.delete(np.subtract(voxel, section.start), across)
                for side, filled in ((whole, {error[whole]: _WHOLE}), (part, parts)):
                    name, read = sides[side]
                    labels = read(section.relative_to(box)).squeeze(across)
                    yield Panel(f"{name}, {_PLANES[across]}", _marked(under, labels, filled, zoom, ring))

        named = {"prediction": self.prediction, "truth": truth.labels.name, "box": box, "image": self.image}
        write_page(
            self.target, "scores.html", scores=scores, panels=panels, WHOLE=_WHOLE, PARTS=_PARTS, **named
        )


def _marked(
    under: np.ndarray | float,
    labels: np.ndarray,
    colours: Mapping[int, str],
    zoom: np.ndarray,
    ring: np.ndarray,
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
    picture[borders] *= 0.45
    y, x = (ring + 0.5) * zoom
    distance = np.hypot(np.arange(len(rows))[:, None] - y, np.arange(len(columns)) - x)
    picture[abs(distance - 9) < 1.8] = 0
    picture[abs(distance - 9) < 0.8] = 1
    return picture
