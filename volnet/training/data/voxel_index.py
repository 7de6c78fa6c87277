"""Where a stack's labelled voxels lie: to draw them evenly, find unpainted planes, and hold some out."""

import dataclasses
import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from volnet.errors import InputError
from volnet.geometry import Box, Triple, triple
from volnet.jobs.tiling import Tiling
from volnet.spec.load import Spec
from volnet.training.data.stacks import Stack

_MOST_CELLS = 1 << 20
_TILE = (64, 256, 256)
_MOST_VOXELS = 1 << 24  # in a part that is examined whole
_THINNEST = (1, 4, 4)  # fewer empty planes along y or x are a gap between objects
_WIDEST = 1024
MOST_ZEROS = 0.5  # with a greater share of label 0, its meaning must be known

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VoxelIndex:
    """The labelled voxels of a stack, counted in cubic cells and along each axis."""

    stack: Stack
    cells: Tiling
    running_totals: np.ndarray
    """`(2, cell)`: of the labelled voxels, and of those in objects."""
    profiles: Sequence[np.ndarray]
    objects: Sequence[np.ndarray]
    """Like `profiles`, for the voxels of objects."""
    zeros: dict[str, float]
    """For each output, the share of its labelled voxels that are background."""

    @property
    def total(self) -> int:
        return int(self.running_totals[0, -1])

    def draw(self, rng: np.random.Generator, on_object: bool = False) -> Triple:
        """A labelled voxel, each with the same chance. It takes one small read, however few they are."""
        row = int(on_object and self.running_totals[1, -1] > 0)
        totals = self.running_totals[row]
        rank = rng.integers(int(totals[-1]))
        index = int(np.searchsorted(totals, rank, side="right"))
        cell = self.cells[index]
        codes = {node: self.stack.read_codes(node, cell) for node in self.stack.codes}
        return triple(np.argwhere(_marked(self.stack, codes)[row])[rank - totals[index]] + cell.start)

    def middle_part(self) -> Box:
        """The stack's box, or as much around the middle of its labels as there is time and memory for."""
        stack, middle = self.stack, [_quantile(profile, 0.5) for profile in self.profiles]
        part = part_around(np.add(stack.box.start, middle), stack.box)
        if part == stack.box or any((stack.read_codes(node, part) >= 0).any() for node in stack.codes):
            return part
        return part_around(self.draw(np.random.default_rng(0)), stack.box)  # the labels lie in islands


def part_around(voxel: ArrayLike, box: Box) -> Box:
    size = np.array(box.shape)
    while size.prod() > _MOST_VOXELS:
        size[size.argmax()] = size.max() * 7 // 8
    return box.part_around(Box.of((1, 1, 1), np.asarray(voxel)), size)


def _quantile(counts: np.ndarray, share: float) -> int:
    """The plane before which about `share` of the counted voxels lie."""
    before = np.concatenate([[0], np.cumsum(counts)])
    return int(np.abs(before - share * before[-1]).argmin())


def _marked(stack: Stack, codes: Mapping[str, np.ndarray]) -> np.ndarray:
    """`(2, z, y, x)`: the voxels that any output has a label for, and those that are in an object."""
    both = [(each >= 0, (each > 0) & (each != stack.zeros[node])) for node, each in codes.items()]
    return np.any(both, axis=0)


def index_voxels(stack: Stack) -> VoxelIndex:
    box, side = stack.box, 8
    while np.prod(grid := [-(-size // side) for size in box.shape]) > _MOST_CELLS:
        side *= 2
    counts = np.zeros((2, *grid), np.int64)
    profiles, objects = ([np.zeros(size, np.int64) for size in box.shape] for _ in range(2))
    zero_counts = {node: np.zeros(2, np.int64) for node in stack.codes}
    for tile in Tiling(box, triple(max(size, side) for size in _TILE)):
        codes = {node: stack.read_codes(node, tile) for node in stack.codes}
        for node, count in zero_counts.items():
            count += np.count_nonzero(codes[node] == 0), np.count_nonzero(codes[node] >= 0)
        own, marked = tile.relative_to(box), _marked(stack, codes)
        for totals, which in zip((profiles, objects), marked, strict=True):
            rows = which.sum(axis=2, dtype=np.int32)
            sums = rows.sum(axis=1), rows.sum(axis=0), which.sum(axis=(0, 1), dtype=np.int32)
            for total, span, part in zip(totals, own.slices, sums, strict=True):
                total[span] += part
        for axis in (2, 1, 0):
            marked = np.add.reduceat(marked, range(0, tile.shape[axis], side), axis + 1, np.int64)
        counts[:, *Box.of(marked.shape[1:], (start // side for start in own.start)).slices] = marked
    zeros = {node: int(zero) / max(int(known), 1) for node, (zero, known) in zero_counts.items()}
    return VoxelIndex(
        stack, Tiling(box, triple(side)), counts.reshape(2, -1).cumsum(1), profiles, objects, zeros
    )


def index_painted(stack: Stack) -> VoxelIndex:
    """The index without planes of 0 that nobody painted, as opposed to those in which there is no object."""
    voxels = index_voxels(stack)
    if stack.source.trust_labels:
        return voxels
    unpainted = [_unpainted_planes(voxels, axis) for axis in range(3)]
    if not any(found.any() for found in unpainted):
        return voxels

    def unknown(box: Box) -> np.ndarray:
        z, y, x = (found[at] for found, at in zip(unpainted, box.relative_to(stack.box).slices, strict=True))
        return z[:, None, None] | y[:, None] | x

    first, last = np.array([np.flatnonzero(~found)[[0, -1]] for found in unpainted]).T
    painted = Box(triple(first), triple(last + 1)).shift(stack.box.start)
    return index_voxels(dataclasses.replace(stack.without(unknown), box=painted))


def _unpainted_planes(voxels: VoxelIndex, axis: int) -> np.ndarray:
    """Real objects taper off. Empty planes are unpainted if they follow one that objects fill, or a section
    whose objects the image still shows in the next."""
    stack, counts, known = voxels.stack, voxels.objects[axis], voxels.profiles[axis]
    found = np.zeros(len(counts), bool)
    runs = np.flatnonzero(np.diff((counts == 0) & (known > 0), prepend=False, append=False)).reshape(-1, 2)
    usual = np.median(counts[counts > 0]) if counts.any() else np.inf
    runs = runs[runs[:, 1] - runs[:, 0] >= _THINNEST[axis]]
    for start, stop in runs:
        found[start:stop] = any(
            0 <= last < len(counts)
            and counts[last] >= usual / 2
            and _ends_abruptly(stack, axis, last, step, counts[last] >= known[last] / 2)
            for last, step in ((start - 1, 1), (stop, -1))
        )
    if 2 * found[runs[:, 0]].sum() > len(runs):  # whoever skipped most gaps skipped the others too
        for start, stop in runs:
            found[start:stop] = True
    if found.any():
        planes = f"{found.sum()} of the {len(found)} planes along {'zyx'[axis]}"
        log.info("In %s, %s were not painted. They are left out.", stack.name, planes)
    return found


def _ends_abruptly(stack: Stack, axis: int, last: int, step: int, filled: bool) -> bool:
    shape = np.minimum(stack.box.shape, _WIDEST)
    start = (stack.box.shape - shape) // 2
    start[axis], shape[axis] = last, 1
    plane = Box.of(shape, triple(start)).shift(stack.box.start)
    node = next(iter(stack.codes))
    codes = stack.read_codes(node, plane)
    if filled or axis:
        return filled and len(np.unique(codes[codes >= 0])) > 1
    inside, outside = (codes > 0) & (codes != stack.zeros[node]), codes == stack.zeros[node]
    if not (inside.any() and outside.any()):
        return False
    image = next(iter(stack.images.values()))
    here, beyond = (
        image.read(box).reshape(-1, *box.shape).mean(axis=0) for box in (plane, plane.shift((step, 0, 0)))
    )
    contrast = [each[inside].mean() - each[outside].mean() for each in (here, beyond)]
    return bool(abs(contrast[0]) > 0.3 * here.std() and contrast[1] / contrast[0] > 0.7)


def ask_for_zero(name: str, share: float) -> InputError:
    return InputError(
        f"{name}: {share:.0%} of the labels are 0, and only you know what lies there. If you painted every "
        "nucleus, cell or organelle of the kind that you want, add --zero background. If you painted some "
        "neurons or cells whole, in tissue that is full of others, add --zero other. If you painted only a "
        'part of the stack, give that as --region, or add --zero unlabelled. In a spec, write "zero:" beside '
        '"labels:".'
    )


def check_labels(spec: Spec, voxels: VoxelIndex) -> None:
    """Refuse a source that has nothing to learn from, or whose zeros might be unpainted tissue."""
    stack = voxels.stack
    if not voxels.total:
        raise InputError(
            f"{stack.name}: No labelled voxel is left to train on. Check that the mask is not empty, and "
            'that "region", "zero" and "ignore_ids" leave some.'
        )
    sections = np.flatnonzero(voxels.profiles[0])
    targets = [spec.target.of(node) for node in stack.codes]
    across = any(target.needs_ids and target.context[0] for target in targets)
    chosen = stack.source.trust_labels or stack.source.mask or stack.source.sparse
    if across and len(sections) > 1 and np.diff(sections).min() > 1 and not chosen:
        raise InputError(
            f"{stack.name}: No two sections in a row are labelled, so affinities along z cannot be learnt. "
            "Add --sparse to learn 3D objects all the same, or --per-section for 2D ones."
        )
    for node, share in voxels.zeros.items():
        if share > MOST_ZEROS and stack.source.zero is None and not spec.target.of(node).classes:
            raise ask_for_zero(stack.codes[node].name, share)


def hold_out(voxels: VoxelIndex, share: float) -> tuple[VoxelIndex, VoxelIndex] | None:
    """Cut off about `share` of the labelled voxels, across their longest axis. None if they are too few.

    That gives the thickest slab, in which objects are cut the least.
    """
    box = voxels.stack.box
    axis = int(np.argmax([np.count_nonzero(profile) for profile in voxels.profiles]))
    plane, objects = _quantile(voxels.profiles[axis], 1 - share), voxels.objects[axis]
    if objects[:plane].sum() > (1 - share / 5) * objects.sum():  # that end is nearly all background
        plane = _quantile(objects, 1 - share)
    start, stop = list(box.start), list(box.stop)
    start[axis] = stop[axis] = box.start[axis] + plane
    parts = Box(box.start, triple(stop)), Box(triple(start), box.stop)
    if not all(part.size for part in parts):
        return None
    kept, held = (index_voxels(dataclasses.replace(voxels.stack, box=part)) for part in parts)
    return (kept, held) if kept.total and held.total else None


def split_data(spec: Spec, stacks: Sequence[Stack]) -> tuple[list[VoxelIndex], list[VoxelIndex]]:
    """What to train on and what to validate on, from the stacks of `data.train` and `data.validation`."""
    indexes = [index_painted(stack) for stack in stacks]
    for voxels in indexes:
        check_labels(spec, voxels)
    training, validation = indexes[: len(spec.data.train)], indexes[len(spec.data.train) :]
    if validation or not spec.data.holdout:
        return training, validation
    for index, voxels in enumerate(training):
        if parts := hold_out(voxels, spec.data.holdout):
            training[index] = parts[0]
            validation.append(parts[1])
            log.info("Holding out %s of %s for validation.", parts[1].stack.box, voxels.stack.name)
        else:
            log.info("%s is too small to hold a part out for validation.", voxels.stack.name)
    return training, validation
