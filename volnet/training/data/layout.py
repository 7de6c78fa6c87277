"""Where a patch's inputs and labels lie, in voxels of the first input.

frame    |------------------------------|     holds all the others, and is what augmentation moves
input    |------------------------------|
labels          |--+----------+--|            the output, and the margin that its target needs
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple, format_shape
from volnet.machine import format_bytes, usable_memory
from volnet.spec.costs import training_memory
from volnet.spec.load import Spec
from volnet.training.objectives.objective import Objective

_DEFAULT_SIDE = 40
_DEFAULT_SIDE_2D = 200


@dataclass(frozen=True)
class Grid:
    """A box of an output's own voxels, each of which is `scale` voxels of the input."""

    box: Box
    scale: Sequence[Fraction]

    @property
    def extent(self) -> Box:
        """The input's voxels that it touches."""
        return self.box.scaled(self.scale)

    def grow(self, margin: Triple) -> "Grid":
        return Grid(self.box.grow(margin), self.scale)

    def pick(self, labels: np.ndarray) -> np.ndarray:
        """The label in the middle of each voxel, from the labels of `extent`."""
        for axis, scale in enumerate(self.scale):
            if scale != 1:
                middles = (np.arange(self.box.start[axis], self.box.stop[axis]) + 0.5) * float(scale)
                labels = labels.take(np.floor(middles).astype(int) - self.extent.start[axis], axis)
        return labels


@dataclass(frozen=True)
class Layout:
    frame: Box
    inputs: Mapping[str, Box]
    outputs: Mapping[str, Grid]


def patch_size(spec: Spec) -> Triple:
    """The spec's patch, or else a valid one that covers about as much of the input as is usual."""
    patches = spec.graph.patches
    if spec.train.patch:
        return spec.train.patch
    flat = (patches.field_of_view() or (0,))[0] == 1
    sides = (1, _DEFAULT_SIDE_2D, _DEFAULT_SIDE_2D) if flat else (_DEFAULT_SIDE,) * 3
    scale = patches.scale(spec.graph.outputs[0])
    return patches.round_up([math.ceil(side / by) for side, by in zip(sides, scale, strict=True)])


def check_memory(spec: Spec, workers: int = 1) -> None:
    graph, batch, size = spec.graph, spec.train.batch * workers, patch_size(spec)
    needed = training_memory(graph, graph.shapes(graph.patches.input_sizes(size)), batch)
    if needed > usable_memory():
        raise InputError(
            f"{spec.where('train', 'patch')}: A step on {batch} patches of {format_shape(size)} needs about "
            f"{format_bytes(needed)}, and this machine has {format_bytes(usable_memory())}. Use a smaller "
            f"patch or batch{', or fewer workers' * (workers > 1)}."
        )


def lay_out(spec: Spec, objectives: Mapping[str, Objective]) -> Layout:
    graph = spec.graph
    for node in graph.inputs:
        if set(graph.patches.scale(node)) != {1}:
            raise InputError(
                f'{spec.where("network")}: Input "{node}" has another voxel size than "{graph.inputs[0]}", '
                "and training takes inputs of one size. Give it the same grid, and pool it in the net."
            )
    boxes = graph.patches.place(Box.of(patch_size(spec)))
    inputs = {node: boxes[node] for node in graph.inputs}
    outputs = {node: Grid(boxes[node], graph.patches.scale(node)) for node in objectives}
    labels = [grid.grow(objectives[node].margin).extent for node, grid in outputs.items()]
    return Layout(functools.reduce(Box.union, [*inputs.values(), *labels]), inputs, outputs)
