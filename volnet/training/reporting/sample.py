"""A small piece of a prediction with its image and labels, from which the report draws one section."""

from dataclasses import dataclass

import numpy as np
import torch

from volnet.geometry import Box, Spacing
from volnet.kernels.graph.running import using_threads
from volnet.report.colours import matched, overlay, paint_codes, paint_output, shade
from volnet.report.sections import Panel, box_around, fullest_section
from volnet.segmentation.cuts import cuts_in_memory
from volnet.segmentation.methods.agglomerate import Agglomerate
from volnet.spec.graph import Graph
from volnet.training.data.stacks import Grid, Stack
from volnet.training.objectives.objective import Objective

_SIDE, _DEPTH = 256, 24
_MOST_ASPECT = 1.5


@dataclass(frozen=True)
class Sample:
    """Arrays on the output's grid. The section drawn is `index` along the axis `across`."""

    objective: Objective
    image: np.ndarray
    codes: np.ndarray
    output: np.ndarray
    voxel_size: Spacing | None
    across: int
    index: int
    place: str

    @property
    def legend(self) -> str:
        return self.objective.target.legend(self.objective.channels)

    def panels(self, threshold: float | None) -> list[Panel]:
        objective, image, codes = self.objective, shade(self._cut(self.image)), self._cut(self.codes)
        target, known, _ = objective.derive(self.codes)
        pictures = {
            "Image": image,
            "Target": paint_output(objective.target, self._cut(target), self._cut(known)),
            "Prediction": paint_output(objective.target, self._cut(self.output)),
        }
        objects = np.searchsorted(np.unique(codes[codes > 0]), codes, side="right")  # from 1, without gaps
        if objective.reading:
            edges, method = objective.affinities(self.output), Agglomerate(self.voxel_size)
            level = method.threshold if threshold is None else threshold
            with using_threads(torch.get_num_threads()):
                segments = next(cuts_in_memory(edges, method, [level])).labels()
            pictures["Segments"] = overlay(image, matched(self._cut(segments), objects))
            codes = np.where(codes > 0, objects, codes)
        pictures["True labels"] = paint_codes(image, codes)
        down, along = np.delete(self.voxel_size or (1, 1, 1), self.across)
        return [Panel(title, pixels, down / along) for title, pixels in pictures.items()]

    def _cut(self, array: np.ndarray) -> np.ndarray:
        return array.take(self.index, self.across - 3)


def cut_sample(
    graph: Graph, node: str, objective: Objective, stack: Stack, region: Box, output: np.ndarray
) -> Sample:
    """From an output's prediction over `region` of the stack, a slab that is rich in labels."""
    grid, codes, size = stack.codes_on_grid(graph, node, region)

    # Held-out data is often a thin slab. Where voxels are about cubes, show its broad side.
    turnable = size is not None and max(size) <= _MOST_ASPECT * min(size) and not objective.target.per_section
    across = int(np.argmin(np.minimum(codes.shape, _SIDE // 2))) if turnable else 0
    labelled = np.moveaxis(codes > 0 if (codes > 0).any() else codes <= 0, across, 0)
    index = fullest_section(labelled)
    middle = np.insert(np.median(np.argwhere(labelled[index]), axis=0).astype(int), across, index)
    slab = box_around(middle, np.insert([_SIDE, _SIDE], across, _DEPTH), Box.of(codes.shape))

    part = Grid(slab.shift(grid.box.start), grid.scale)
    at = int((grid.box.start[across] + index + 0.5) * grid.scale[across])
    return Sample(
        objective,
        part.pick(stack.read_image(graph.inputs[0], part.extent)[0]),
        codes[slab.slices].copy(),
        output[:, *slab.slices].copy(),
        size,
        across,
        index - slab.start[across],
        f"{'zyx'[across]} = {at}",
    )
