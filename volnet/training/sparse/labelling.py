"""Label a part of each sparsely painted stack with the 2D net."""

import math
from collections.abc import Callable

import numpy as np
import torch

from volnet.affinities.edges import as_levels
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.affinities.symmetry import Symmetry, symmetries
from volnet.geometry import Box, Spacing
from volnet.inference.images.scaling import Scaling
from volnet.inference.predict import predict
from volnet.kernels.graph.running import using_threads
from volnet.machine import usable_memory
from volnet.network.model import Model
from volnet.network.module import Network
from volnet.network.runtime import Runtime
from volnet.progress import Progress, Update
from volnet.segmentation.methods.agglomerate import Agglomerate
from volnet.spec.training import Train
from volnet.targets.affinities import AffinityTarget
from volnet.targets.base import Target
from volnet.targets.codes import UNKNOWN
from volnet.targets.objects import ObjectTarget
from volnet.training.data.model_labels import pack_labels
from volnet.training.data.stacks import Stack
from volnet.training.data.voxel_index import VoxelIndex
from volnet.training.dataset import LoadedData
from volnet.training.schedule import step_limit
from volnet.training.sparse.detection import section_step
from volnet.training.sparse.linking import affinities_along_z, segment_objects, segment_tissue
from volnet.training.thresholds import chosen_method
from volnet.volumes import ArrayVolume
from volnet.volumes.cutting import cut

# What is labelled grows with the run's budget, of which it takes a few percent.
_VOXELS_PER_MINUTE, _VOXELS_PER_STEP = 2_400_000, 8_000
_FEWEST_VOXELS, _MOST_VOXELS = 1 << 21, 1 << 26
_BYTES_PER_VOXEL = 128  # of the machine's memory
_SLAB_VOXELS = 1 << 22
_AS_IT_IS = Scaling(np.zeros((1, 1)), np.ones((1, 1)))


def label_stacks(
    model: Model, data: LoadedData, budget: Train, runtime: Runtime, progress: Progress
) -> bytes:
    """The model labels of the sparse ones among the stacks that the 2D `model` was trained with."""
    sparse = {index: stack for index, stack in enumerate(data.stacks) if stack.source.sparse}
    network, node = model.network(runtime), model.spec.graph.outputs[0]
    target, stamp, found = model.spec.target.of(node), model.outputs[node], {}
    indexes = [*data.sampler.data, *data.validation]  # one for each stack, since nothing was held out
    for done, (index, stack) in enumerate(sparse.items()):

        def passed(share: float, done: int = done) -> None:
            progress(Update("Labelling", done + share, len(sparse), "stacks"))

        box, size = _choose_part(
            stack, indexes[index], max(_affordable(budget) // len(sparse), _FEWEST_VOXELS)
        )
        image, codes = stack.read_image(network.graph.inputs[0], box), stack.read_codes(node, box)
        method = chosen_method(size, stamp)
        with using_threads(torch.get_num_threads()):
            if isinstance(target, ObjectTarget):
                _with_painted(maps := _predict(network, image, Symmetry(), passed), codes, target)
                ids = segment_objects(maps, target.rim[1] * size[1] / size[0], method, stamp["threshold"])
            else:
                ids = _tissue(network, image, codes, method, passed)
        found[index] = box, ids, next(iter(stack.images.values())).info.cropped(box)
        passed(1)
    return pack_labels(found)


def _affordable(budget: Train) -> int:
    limits = (step_limit(budget), _VOXELS_PER_STEP), (budget.minutes, _VOXELS_PER_MINUTE)
    wanted = (int(limit * rate) for limit, rate in limits if limit is not None)
    return min(*wanted, _MOST_VOXELS, usable_memory() // _BYTES_PER_VOXEL)


def _choose_part(stack: Stack, index: VoxelIndex, voxels: int) -> tuple[Box, Spacing]:
    """About a cube in nm around a painted object, and the voxel size as stated or as the image shows it."""
    box, rng = stack.box, np.random.default_rng(0)
    drawn = np.array([index.draw(rng, on_object=True) for _ in range(25)])
    middle = drawn[np.abs(drawn - np.median(drawn, axis=0)).sum(axis=1).argmin()]
    image = next(iter(stack.images.values()))
    size = stack.voxel_size or (
        float(section_step(image, Box.of((1, 1, 1), middle), box) or math.inf),
        1.0,
        1.0,
    )
    size = min(size[0], 16 * size[1]), *size[1:]
    shape = np.array(box.shape)
    while shape.prod() > voxels:
        longest = np.argmax((shape > 1) * shape * size)
        shape[longest] = shape[longest] * 15 // 16
    return box.part_around(Box.of((1, 1, 1), middle), shape), size


def _predict(
    network: Network, image: np.ndarray, turn: Symmetry, passed: Callable[[float], None]
) -> np.ndarray:
    """As bytes, the first two channels that are predicted for a `(c, z, y, x)` image moved by `turn`."""
    graph, moved = network.graph, turn.apply(image)
    whole = Box.of(moved.shape[1:])
    values, depth = np.empty((2, *whole.shape), np.uint8), max(_SLAB_VOXELS // moved[0, 0].size, 1)
    for slab in cut(whole, (depth, *whole.shape[1:])):
        volume = ArrayVolume(np.ascontiguousarray(moved[:, *slab.slices]))
        output = predict(network, {graph.inputs[0]: volume}, {graph.inputs[0]: _AS_IT_IS})[graph.outputs[0]]
        values[:, *slab.slices] = as_levels(output[:2])
        passed(slab.stop[0] / whole.stop[0])
    return values


def _turns(size: Spacing) -> list[Symmetry]:
    """Two views of each axis that the net can see. Cubic voxels are cut across each of the three."""
    orders = {each.order for each in symmetries(size)}
    if (1, 2, 0) in orders:
        return [Symmetry(), Symmetry((1, 2, 0)), Symmetry((2, 0, 1))]
    return [Symmetry(), Symmetry((0, 2, 1) if (0, 2, 1) in orders else (0, 1, 2), (False, True, True))]


def _tissue(
    network: Network,
    image: np.ndarray,
    codes: np.ndarray,
    method: Agglomerate,
    passed: Callable[[float], None],
) -> np.ndarray:
    """The net's first two channels are the affinities along y and x, as in every plan."""
    assert method.voxel_size
    values, turns = np.zeros((3, *codes.shape), np.uint8), _turns(method.voxel_size)
    for done, turn in enumerate(turns):
        output = _predict(network, image, turn, lambda share: passed((done + share) / (len(turns) + 1)))  # noqa: B023
        for axis, moved in zip((1, 2), output, strict=True):
            # A flipped edge is stored at its other end.
            values[turn.order[axis]] += turn.inverse.apply(np.roll(moved, -turn.flips[axis], axis)) // 2
    _with_painted(values[1:], codes, AffinityTarget(offsets=DEFAULT_OFFSETS[1:]))
    if all(turn.order[0] == 0 for turn in turns):
        values[0] = affinities_along_z(values[1:], method)
    zeros = int(np.count_nonzero(codes == 0)) / max(int(np.count_nonzero(codes >= 0)), 1)
    return segment_tissue(values, method, zeros)


def _with_painted(values: np.ndarray, codes: np.ndarray, target: Target) -> None:
    """Put the target's own values, as bytes, in the place of the predicted ones wherever they are known."""
    painted = np.flatnonzero((codes != UNKNOWN).any(axis=(1, 2)))
    true, known = target.derive(codes[painted], len(values))
    values[:, painted] = np.where(known, 255 * true.astype(np.float32), values[:, painted])
