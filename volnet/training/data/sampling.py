"""The batch of each step. It follows from the seed and the step alone, so a resumed run draws the same.

A patch's parts, in voxels of the first input:

    frame    |------------------------------|     holds all the others, and is what augmentation moves
    input    |------------------------------|
    labels          |--+----------+--|            the output, and the margin that its target needs
"""

import collections
import contextlib
import functools
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from volnet.affinities.symmetry import Symmetry
from volnet.geometry import Box, Triple
from volnet.spec.load import Spec
from volnet.training.data.augment import Placement, degrade, draw_symmetry, draw_warp
from volnet.training.data.stacks import Grid, Stack
from volnet.training.data.voxel_index import VoxelIndex
from volnet.training.objectives.objective import Objective, Truth, count_classes

_DEFAULT_SIDE, _DEFAULT_SIDE_2D = 40, 200
# How much is drawn to estimate the classes' shares, for `balance: overall`.
_COUNTED_VOXELS = 4_000_000
_COUNTED_PATCHES = range(32, 2001)
_PATCHES, _COUNTS = 0, 1


@dataclass(frozen=True)
class Batch:
    inputs: dict[str, np.ndarray]
    truths: dict[str, Truth]


def patch_size(spec: Spec) -> Triple:
    """The spec's patch, or else a valid one that covers about as much of the input as is usual."""
    patches = spec.graph.patches
    if spec.train.patch:
        return spec.train.patch
    flat = (patches.field_of_view() or (0,))[0] == 1
    sides = (1, _DEFAULT_SIDE_2D, _DEFAULT_SIDE_2D) if flat else (_DEFAULT_SIDE,) * 3
    scale = patches.scale(spec.graph.outputs[0])
    return patches.round_up([math.ceil(side / by) for side, by in zip(sides, scale, strict=True)])


class Sampler:
    def __init__(self, spec: Spec, objectives: Mapping[str, Objective], data: Sequence[VoxelIndex]) -> None:
        self.settings, self.objectives, self.data = spec.train, objectives, data
        boxes = spec.graph.patches.place(Box.of(patch_size(spec)))
        self.inputs = {node: boxes[node] for node in spec.graph.inputs}
        self.outputs = {node: Grid(boxes[node], spec.graph.patches.scale(node)) for node in objectives}
        labels = [grid.grow(objectives[node].margin).extent for node, grid in self.outputs.items()]
        self.frame = functools.reduce(Box.union, [*self.inputs.values(), *labels])
        stated = [voxels.stack.source.weight for voxels in data]
        weights = np.array([each or 1 for each in stated] if any(stated) else [each.total for each in data])
        self._chances = weights / weights.sum()
        self._patch = next(iter(self.outputs.values())).extent
        self._flat = self._patch.shape[0] == 1 or any(each.target.per_section for each in objectives.values())
        self.counts = {
            node: self._count_classes(node) for node, each in objectives.items() if each.balance == "overall"
        }

    def draw(self, step: int) -> Batch:
        images: dict[str, list[np.ndarray]] = {node: [] for node in self.inputs}
        labels: dict[str, list[list[np.ndarray]]] = {node: [] for node in self.objectives}
        for index in range(self.settings.batch):
            # By the patch's place in the whole run, so that workers can split a batch.
            rng = np.random.default_rng([_PATCHES, self.settings.seed, step * self.settings.batch + index])
            stack, placement = self._place(rng)
            for node, box in self.inputs.items():
                image = placement.cut(functools.partial(stack.read_image, node), box)
                images[node].append(degrade(self.settings.augment, image, rng))
            for node in self.objectives:
                labels[node].append(self._labels(stack, placement, node))
        truths = {node: self.objectives[node].truth(labels[node], self.counts.get(node)) for node in labels}
        return Batch({node: np.stack(patches) for node, patches in images.items()}, truths)

    @contextlib.contextmanager
    def batches(self, first_step: int, threads: int = 1, stride: int = 1) -> Iterator[Iterator[Batch]]:
        """Every `stride`th batch from a step on, each prepared while the net works on earlier ones."""
        pool = ThreadPoolExecutor(threads, "volnet-patches")

        def ahead() -> Iterator[Batch]:
            steps = itertools.count(first_step, stride)
            queue = collections.deque(pool.submit(self.draw, next(steps)) for _ in range(threads))
            for step in steps:
                queue.append(pool.submit(self.draw, step))
                yield queue.popleft().result()

        try:
            yield ahead()
        finally:
            pool.shutdown(cancel_futures=True)

    def _place(self, rng: np.random.Generator) -> tuple[Stack, Placement]:
        voxels = self.data[rng.choice(len(self.data), p=self._chances)]
        stack, frame, augment = voxels.stack, self.frame, self.settings.augment
        size = stack.voxel_size
        if size and (self._flat or stack.box.shape[0] == 1):
            size = (math.inf, *size[1:])  # keeps the sections apart, as if they were very thick
        symmetry = draw_symmetry(augment, size, rng)
        source = self._frame_around(voxels, symmetry, rng)
        return stack, Placement(frame, source, symmetry, draw_warp(augment, frame, symmetry, size, rng))

    def _frame_around(self, voxels: VoxelIndex, symmetry: Symmetry, rng: np.random.Generator) -> Box:
        """A frame whose output holds a random labelled voxel, and as much of the stack as it can."""
        frame, box = self.frame, voxels.stack.box
        patch = symmetry.inverse.move_box(self._patch.relative_to(frame), frame.shape)
        size = np.array(patch.shape)
        # Off the middle by chance, or a small labelled island would always lie at one place in the patch.
        on_object = bool(self.settings.on_objects and rng.random() < self.settings.on_objects)
        start = voxels.draw(rng, on_object) - rng.integers(size // 4, size - size // 4)
        flush = np.array([box.start, box.stop - size])  # a patch larger than the stack holds all of it
        start = np.clip(start, flush.min(axis=0), flush.max(axis=0))
        return Box.of(symmetry.inverse.move_shape(frame.shape), start - patch.start)

    def _labels(self, stack: Stack, placement: Placement, node: str) -> list[np.ndarray]:
        objective, output = self.objectives[node], self.outputs[node]
        wide = output.grow(objective.margin)
        codes = wide.pick(placement.cut(functools.partial(stack.read_codes, node), wide.extent))
        inner = output.box.relative_to(wide.box)
        return [part[..., *inner.slices] for part in objective.derive(np.ascontiguousarray(codes))]

    def _count_classes(self, node: str) -> np.ndarray:
        """The class counts of the patches that training draws, with their augmentation and weights."""
        rng = np.random.default_rng([_COUNTS, self.settings.seed])
        wanted = _COUNTED_VOXELS // self.outputs[node].box.size
        patches = range(np.clip(wanted, _COUNTED_PATCHES[0], _COUNTED_PATCHES[-1]))
        return np.sum([count_classes(*self._labels(*self._place(rng), node)[:2]) for _ in patches], axis=0)
