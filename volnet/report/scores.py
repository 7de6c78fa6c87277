"""The page of `volnet evaluate --report`. It draws an error as its whole, beside its parts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.geometry import Box
from volnet.metrics.titles import ERROR_SIDES
from volnet.metrics.truth import Reader, Truth
from volnet.report.files import check_target
from volnet.report.layers import Layer, make_layer
from volnet.report.marked import OBJECT_SIDES, PARTS, SIDE, WHOLE, MarkedSections
from volnet.report.page import write_page
from volnet.report.sections import Panel
from volnet.volumes import Name, Volume, align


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
        return {whole: {error[whole]: WHOLE}, part: dict(zip(ids, PARTS, strict=False))}

    def panels(self, error: Mapping[str, Any], kind: str) -> Iterator[Panel]:
        truth = self.truth
        sides = {"object": ("Truth", truth.labels.read), "segment": ("Prediction", self.segments)}
        size, side = truth.voxel_size or (1, 1, 1), SIDE
        if "size" in error:
            steps = np.divide(size, min(size))[int(truth.per_section or self.box.shape[0] == 1) :]
            side = int(np.clip(3 * (error["size"] * steps.prod()) ** (1 / len(steps)), *OBJECT_SIDES))
        shown = {
            sides[each][0]: (sides[each][1], filled) for each, filled in self.colours(error, kind).items()
        }
        sections = MarkedSections(
            self.box, truth.voxel_size, self.image, truth.per_section, truth.on_background
        )
        return sections.panels(error["position"], shown, side)
