"""The page of `volnet evaluate --report`. It draws an error as its whole, beside its parts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.geometry import Box
from volnet.metrics.options import USUAL_WORST
from volnet.metrics.titles import ERROR_SIDES
from volnet.metrics.tracings import Tracings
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

    def traced(
        self, tracings: Tracings | None, segments: Reader | None, most: int | None
    ) -> "SkeletonPictures | None":
        if not (tracings and segments):
            return None
        sections = MarkedSections(tracings.box, tracings.voxel_size, self.image)
        return SkeletonPictures(segments, sections, USUAL_WORST if most is None else most)

    def write_run_lengths(
        self, scores: Mapping[str, Any], box: Box, traced: "SkeletonPictures | None"
    ) -> None:
        """The page where there is no truth."""
        write_page(
            self.target, "run_lengths.html", scores=scores, prediction=self.prediction, box=box, traced=traced
        )

    def write(
        self,
        scores: Mapping[str, Any],
        segments: Reader | None,
        truth: Truth,
        box: Box,
        traced: "SkeletonPictures | None",
    ) -> None:
        named = {"prediction": self.prediction, "truth": truth.labels.name, "box": box, "image": self.image}
        pictures = segments and ErrorPictures(segments, truth, box, self.image)
        write_page(self.target, "scores.html", scores=scores, pictures=pictures, traced=traced, **named)


@dataclass(frozen=True)
class SkeletonPictures:
    """The `most` costly errors of each kind along skeletons are drawn."""

    segments: Reader
    sections: MarkedSections
    most: int

    def colours(self, error: Mapping[str, Any]) -> dict[int, str]:
        return (
            dict(zip(error["segments"], PARTS, strict=False))
            if "segments" in error
            else {error["segment"]: WHOLE}
        )

    def panels(self, error: Mapping[str, Any]) -> Iterator[Panel]:
        return self.sections.panels(
            error["position"], {"Prediction": (self.segments, self.colours(error))}, 2 * SIDE
        )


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
