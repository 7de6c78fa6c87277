"""The page of `volnet evaluate --report`. It draws an error as its whole, beside its parts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.colors import to_rgb

from volnet.geometry import Box
from volnet.metrics.titles import ERROR_SIDES
from volnet.metrics.truth import Reader, Truth
from volnet.report.colours import tint
from volnet.report.files import check_target
from volnet.report.layers import Layer, make_layer, paint
from volnet.report.page import write_page
from volnet.report.sections import Panel, sections_through
from volnet.volumes import Name, Volume, align

_SIDE, _PIXELS = 96, 192
_OBJECT_SIDES = (48, 384)  # the least and the most, for a picture that follows the size of its object
_PLANES = ("xy", "xz", "yz")
_WHOLE = "#f0e442"
_OUTLINE = "#ff5ce1"  # of objects on a background, which is often too dark for a dark line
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
        named = {"prediction": self.prediction, "truth": truth.labels.name, "box": box, "image": self.image}
        pictures = segments and ErrorPictures(segments, truth, box, self.image)
        write_page(self.target, "scores.html", scores=scores, pictures=pictures, **named)


@dataclass(frozen=True)
class ErrorPictures:
    """`segments` and `truth` cover `box` of the prediction, in whose voxels all positions count."""

    segments: Reader
    truth: Truth
    box: Box
    image: Layer | None

    def colours(self, error: Mapping[str, Any], kind: str) -> dict[str, dict[int, str]]:
        """Those of the ids on each side, with the whole first. A background gets none."""
        whole, part = ERROR_SIDES[kind]
        ids = [each for each in error[f"{part}s"] if each or not self.truth.on_background]
        return {whole: {error[whole]: _WHOLE}, part: dict(zip(ids, _PARTS, strict=False))}

    def panels(self, error: Mapping[str, Any], kind: str) -> Iterator[Panel]:
        truth, voxel = self.truth, error["position"]
        sides = {"object": ("Truth", truth.labels.read), "segment": ("Prediction", self.segments)}
        size, side = truth.voxel_size or (1, 1, 1), _SIDE
        if "size" in error:
            steps = np.divide(size, min(size))[int(truth.per_section or self.box.shape[0] == 1) :]
            side = int(np.clip(3 * (error["size"] * steps.prod()) ** (1 / len(steps)), *_OBJECT_SIDES))
        for across, section in enumerate(
            sections_through(voxel, side, size, self.box, flat=truth.per_section)
        ):
            under = paint([self.image], section, across) if self.image else 0.8
            zoom = np.delete(size, across) * max(_PIXELS / side, 1) / min(size)
            ring = np.delete(np.subtract(voxel, section.start), across)
            for each, filled in self.colours(error, kind).items():
                name, read = sides[each]
                labels = read(section.relative_to(self.box)).squeeze(across)
                pixels = _marked(under, labels, filled, zoom, ring, _OUTLINE if truth.on_background else None)
                yield Panel(f"{name}, {_PLANES[across]}", pixels)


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
