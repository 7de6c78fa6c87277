"""Where a stack's labelled voxels lie: to draw them evenly, and to hold some out for validation."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple, triple
from volnet.jobs.tiling import Tiling
from volnet.spec.load import Spec
from volnet.training.data.stacks import Stack
from volnet.training.data.unpainted import without_unpainted

_MOST_CELLS = 1 << 20
_TILE = (64, 256, 256)
ASK_FOR_ZERO = (
    '{}: {:.0%} of the labels are 0. Say what that means, with --zero or "zero:" beside "labels:". It is '
    '"background" (no object is there), "other" (objects that were not painted) or "unlabelled" (nothing '
    "is known)."
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class VoxelIndex:
    """The labelled voxels of a stack, counted in cubic cells and along each axis."""

    stack: Stack
    cells: Tiling
    running_total: np.ndarray
    profiles: Sequence[np.ndarray]
    objects: Sequence[np.ndarray]
    """Like `profiles`, for the voxels of objects."""
    zeros: dict[str, float]
    """For each output, the share of its labelled voxels that are background."""

    @property
    def total(self) -> int:
        return int(self.running_total[-1])

    def draw(self, rng: np.random.Generator) -> Triple:
        """A labelled voxel, each with the same chance. It takes one small read, however few they are."""
        rank = rng.integers(self.total)
        index = int(np.searchsorted(self.running_total, rank, side="right"))
        cell = self.cells[index]
        labelled = np.any([self.stack.read_codes(node, cell) >= 0 for node in self.stack.codes], axis=0)
        return triple(np.argwhere(labelled)[rank - self.running_total[index]] + cell.start)

    def quantile(self, axis: int, share: float) -> int:
        """The plane before which about `share` of the labelled voxels lie."""
        return self.stack.box.start[axis] + _quantile(self.profiles[axis], share)


def _quantile(counts: np.ndarray, share: float) -> int:
    before = np.concatenate([[0], np.cumsum(counts)])
    return int(np.abs(before - share * before[-1]).argmin())


def index_voxels(stack: Stack) -> VoxelIndex:
    box, side = stack.box, 8
    while np.prod(grid := [-(-size // side) for size in box.shape]) > _MOST_CELLS:
        side *= 2
    counts = np.zeros(grid, np.int64)
    profiles, objects = ([np.zeros(size, np.int64) for size in box.shape] for _ in range(2))
    zero_counts = {node: np.zeros(2, np.int64) for node in stack.codes}
    for tile in Tiling(box, triple(max(size, side) for size in _TILE)):
        labelled, painted = np.zeros((2, *tile.shape), bool)
        for node, count in zero_counts.items():
            codes = stack.read_codes(node, tile)
            known = codes >= 0
            count += np.count_nonzero(codes == 0), np.count_nonzero(known)
            labelled |= known
            painted |= (codes > 0) & (codes != stack.zeros[node])
        own = tile.relative_to(box)
        for totals, which in ((profiles, labelled), (objects, painted)):
            rows = which.sum(axis=2, dtype=np.int32)
            sums = rows.sum(axis=1), rows.sum(axis=0), which.sum(axis=(0, 1), dtype=np.int32)
            for total, span, part in zip(totals, own.slices, sums, strict=True):
                total[span] += part
        for axis in (2, 1, 0):
            labelled = np.add.reduceat(labelled, range(0, tile.shape[axis], side), axis, np.int64)
        counts[Box.of(labelled.shape, (start // side for start in own.start)).slices] = labelled
    zeros = {node: int(zero) / max(int(known), 1) for node, (zero, known) in zero_counts.items()}
    return VoxelIndex(stack, Tiling(box, triple(side)), np.cumsum(counts), profiles, objects, zeros)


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
    chosen = stack.source.trust_labels or stack.source.mask
    if across and len(sections) > 1 and np.diff(sections).min() > 1 and not chosen:
        raise InputError(
            f"{stack.name}: No two sections in a row are labelled, so affinities along z cannot be learnt. "
            "Add --per-section, which leaves them out, or --trust-labels."
        )
    for node, share in voxels.zeros.items():
        if share > 0.5 and stack.source.zero is None and not spec.target.of(node).classes:
            raise InputError(ASK_FOR_ZERO.format(stack.codes[node].name, share))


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


def _index_painted(spec: Spec, stack: Stack) -> VoxelIndex:
    voxels = index_voxels(stack)
    if not stack.source.trust_labels and (
        painted := without_unpainted(stack, voxels.objects, voxels.profiles)
    ):
        voxels = index_voxels(painted)
    check_labels(spec, voxels)
    return voxels


def split_data(spec: Spec, stacks: Sequence[Stack]) -> tuple[list[VoxelIndex], list[VoxelIndex]]:
    """What to train on and what to validate on, from the stacks of `data.train` and `data.validation`."""
    indexes = [_index_painted(spec, stack) for stack in stacks]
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
