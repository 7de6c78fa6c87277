"""Where a stack's labelled voxels lie: to draw them evenly, and to hold some out for validation."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volnet.blocks.tiling import Tiling
from volnet.errors import InputError
from volnet.geometry import Box, Triple, triple
from volnet.spec.load import Spec
from volnet.training.stacks import Stack

_MOST_CELLS = 1 << 20
_TILE = (64, 256, 256)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Census:
    """The labelled voxels of a stack, counted in cubic cells and along each axis."""

    stack: Stack
    cells: Tiling
    running_total: np.ndarray
    profiles: Sequence[np.ndarray]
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
        before = np.concatenate([[0], np.cumsum(self.profiles[axis])])
        return self.stack.box.start[axis] + int(np.abs(before - share * self.total).argmin())


def take_census(stack: Stack) -> Census:
    box, side = stack.box, 8
    while np.prod(grid := [-(-size // side) for size in box.shape]) > _MOST_CELLS:
        side *= 2
    counts = np.zeros(grid, np.int64)
    profiles = [np.zeros(size, np.int64) for size in box.shape]
    tallies = {node: np.zeros(2, np.int64) for node in stack.codes}
    for tile in Tiling(box, triple(max(size, side) for size in _TILE)):
        labelled = np.zeros(tile.shape, bool)
        for node, tally in tallies.items():
            codes = stack.read_codes(node, tile)
            known = codes >= 0
            tally += np.count_nonzero(codes == 0), np.count_nonzero(known)
            labelled |= known
        own = tile.relative_to(box)
        for axis, span in enumerate(own.slices):
            profiles[axis][span] += labelled.sum(axis=tuple({0, 1, 2} - {axis}))
        for axis in (2, 1, 0):
            labelled = np.add.reduceat(labelled, range(0, tile.shape[axis], side), axis, np.int64)
        counts[Box.of(labelled.shape, (start // side for start in own.start)).slices] = labelled
    zeros = {node: int(zero) / max(int(known), 1) for node, (zero, known) in tallies.items()}
    return Census(stack, Tiling(box, triple(side)), np.cumsum(counts), profiles, zeros)


def check_labels(spec: Spec, census: Census) -> None:
    """Refuse a source that has nothing to learn from, or whose zeros might be unpainted tissue."""
    stack = census.stack
    if not census.total:
        raise InputError(
            f"{stack.name}: No labelled voxel is left to train on. Check that the mask is not empty, and "
            'that "region", "zero" and "ignore_ids" leave some.'
        )
    for node, share in census.zeros.items():
        if share > 0.5 and stack.source.zero is None and spec.target.of(node).type != "classes":
            raise InputError(
                f"{stack.codes[node].name}: {share:.0%} of the labels are 0. Say what that means, with "
                '--zero or "zero:" beside "labels:". It is "background" (no object is there), "other" '
                '(objects that were not painted) or "unlabelled" (nothing is known).'
            )


def hold_out(census: Census, share: float) -> tuple[Census, Census] | None:
    """Cut off about `share` of the labelled voxels, across their longest axis. None if they are too few.

    That gives the thickest slab, in which objects are cut the least.
    """
    box = census.stack.box
    axis = int(np.argmax([np.count_nonzero(profile) for profile in census.profiles]))
    plane = census.quantile(axis, 1 - share)
    start, stop = list(box.start), list(box.stop)
    start[axis] = stop[axis] = plane
    parts = Box(box.start, triple(stop)), Box(triple(start), box.stop)
    if not all(part.size for part in parts):
        return None
    kept, held = (take_census(dataclasses.replace(census.stack, box=part)) for part in parts)
    return (kept, held) if kept.total and held.total else None


def split_data(spec: Spec, stacks: Sequence[Stack]) -> tuple[list[Census], list[Census]]:
    """What to train on and what to validate on, from the stacks of `data.train` and `data.validation`."""
    censuses = [take_census(stack) for stack in stacks]
    for census in censuses:
        check_labels(spec, census)
    training, validation = censuses[: len(spec.data.train)], censuses[len(spec.data.train) :]
    if validation or not spec.data.holdout:
        return training, validation
    for index, census in enumerate(training):
        if parts := hold_out(census, spec.data.holdout):
            training[index] = parts[0]
            validation.append(parts[1])
            log.info("Holding out %s of %s for validation.", parts[1].stack.box, census.stack.name)
        else:
            log.info("%s is too small to hold a part out for validation.", census.stack.name)
    return training, validation
