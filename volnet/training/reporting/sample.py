"""What a run's report shows of one prediction: a section, and any errors among objects on a background."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from volnet.geometry import Box
from volnet.kernels.graph.running import using_threads
from volnet.metrics.options import ScoringOptions
from volnet.metrics.segments import place_errors, score_segments
from volnet.metrics.titles import Report
from volnet.metrics.truth import Truth, reader
from volnet.report.colours import matched, overlay, paint_codes, paint_output, shade, value_range
from volnet.report.layers import Layer
from volnet.report.scores import ErrorPictures
from volnet.report.sections import Panel, box_around, fullest_section
from volnet.segmentation.cuts import cuts_in_memory
from volnet.spec.graph import Graph
from volnet.targets.codes import UNKNOWN
from volnet.training.data.objects import painted_objects
from volnet.training.data.stacks import Grid, Stack
from volnet.training.objectives.objective import Objective
from volnet.training.thresholds import chosen_method
from volnet.volumes import ArrayVolume

_SIDE, _DEPTH = 256, 24  # of the slab around the section
_MOST_ASPECT = 2.5
_LISTED = 5  # errors of each kind


class Sample:
    """A prediction with its labels, on the output's grid.

    The section that is drawn is `index` along the axis `across`, in a `slab` that is rich in labels.
    """

    def __init__(
        self, graph: Graph, node: str, objective: Objective, stack: Stack, region: Box, output: np.ndarray
    ) -> None:
        self.grid, codes, size = stack.codes_on_grid(graph, node, region)
        self.objective, self.stack, self.voxel_size = objective, stack, size
        self.codes, self.output, self._input = codes, output, graph.inputs[0]
        self.legend = objective.target.legend(objective.channels)

        # Held-out data is often a thin slab. Unless voxels are far from cubes, show its broad side.
        steps = np.divide(size, min(size)) if size else np.ones(3)
        turnable = steps.max() <= _MOST_ASPECT and not objective.target.per_section
        self.across = across = int(np.minimum(steps * codes.shape, _SIDE // 2).argmin()) if turnable else 0
        labelled = np.moveaxis(codes > 0 if (codes > 0).any() else codes <= 0, across, 0)
        index = fullest_section(labelled)
        middle = np.insert(np.median(np.argwhere(labelled[index]), axis=0).astype(int), across, index)
        self.slab = box_around(middle, np.insert([_SIDE, _SIDE], across, _DEPTH), Box.of(codes.shape))
        self.index = index - self.slab.start[across]
        self.striped = bool((codes[self.slab.slices] == UNKNOWN).any())
        at = (self.grid.box.start[across] + index + 0.5) * self.grid.scale[across]
        self.place = f"{'zyx'[across]} = {int(at)}"

    def draw(self, chosen: Mapping[str, Any]) -> dict[str, Any]:
        """The "panels" of the section, segmented as was `chosen`, and on a background the "errors"."""
        counted = "panoptic_quality" in chosen and (self.codes > 0).any()
        part = Box.of(self.codes.shape) if counted else self.slab
        grid = Grid(part.shift(self.grid.box.start), self.grid.scale)
        image = grid.pick(self.stack.read_image(self._input, grid.extent)[0])
        segments = None
        if self.objective.reading:
            edges = self.objective.affinities(np.ascontiguousarray(self.output[:, *part.slices]))
            method = chosen_method(self.voxel_size, chosen)
            with using_threads(torch.get_num_threads()):
                segments = next(
                    cuts_in_memory(edges, method, [chosen.get("threshold", method.threshold)])
                ).labels()
        slab = self.slab.relative_to(part).slices
        panels = self._panels(image[slab], None if segments is None else segments[slab])
        return {
            "panels": panels,
            "errors": counted and segments is not None and self._errors(image, segments),
        }

    def _panels(self, image: np.ndarray, segments: np.ndarray | None) -> list[Panel]:
        objective, image, slab = self.objective, shade(self._cut(image)), self.slab.slices
        target, known, _ = objective.derive(np.ascontiguousarray(self.codes[slab]))
        codes = self._cut(self.codes[slab])
        pictures = {
            "Image": image,
            "Target": paint_output(objective.target, self._cut(target), self._cut(known)),
            "Prediction": paint_output(objective.target, self._cut(self.output[:, *slab])),
        }
        if segments is not None:
            objects = np.searchsorted(
                np.unique(codes[codes > 0]), codes, side="right"
            )  # from 1, without gaps
            pictures["Segments"] = overlay(image, matched(self._cut(segments), objects))
            codes = np.where(codes > 0, objects, codes)
        pictures["True labels"] = paint_codes(image, codes)
        down, along = np.delete(self.voxel_size or (1, 1, 1), self.across)
        return [Panel(title, pixels, down / along) for title, pixels in pictures.items()]

    def _errors(self, image: np.ndarray, segments: np.ndarray) -> tuple[Report, ErrorPictures]:
        per_section, box = self.objective.target.per_section, self.grid.box
        objects = ArrayVolume(painted_objects(self.codes, per_section), voxel_size=self.voxel_size)
        known, found = ArrayVolume(self.codes >= 0), reader(ArrayVolume(segments))
        truth = Truth(objects.info, objects, known, per_section, ScoringOptions(zero="background"))
        with using_threads(torch.get_num_threads()):
            place_errors(scores := score_segments(found, truth, _LISTED), box, objects.info)
        under = Layer(ArrayVolume(image), "image", value_range(image), np.ones(3), np.array(box.start))
        return scores, ErrorPictures(found, truth, box, under)

    def _cut(self, array: np.ndarray) -> np.ndarray:
        return array.take(self.index, self.across - 3)
