"""The fixed grid on which meshes and skeletons are made, so that no result depends on the blocks.

A block is whole cells. Each cell is worked on alone, with the voxels around it that it needs.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from volnet.geometry import Box, Triple, triple
from volnet.jobs.tiling import Tiling


@dataclass(frozen=True)
class Cells:
    """Cells of `shape` in the volume `box`. Each needs `context` voxels on either side."""

    box: Box
    shape: Triple
    context: Triple

    def whole(self, block: Triple) -> Triple:
        """The least block of whole cells that holds this one."""
        return triple(-(-size // side) * side for size, side in zip(block, self.shape, strict=True))

    def around(self, box: Box) -> Box:
        return box.grow(self.context).intersect(self.box)

    def read_voxels(self, block: Triple) -> int:
        """The most that such a block has, with its context."""
        return Box.of(block).grow(0, np.multiply(self.context, 2)).intersect(self.box).size

    def cut(self, block: Box, labels: np.ndarray) -> Iterator[tuple[int, Box, np.ndarray]]:
        """From the labels `around` a block, each cell's number, its box, and the labels around it."""
        tiling = Tiling(self.box, self.shape)
        for number in tiling.touching(block):
            cell = tiling[number]
            yield number, cell, labels[self.around(cell).relative_to(self.around(block)).slices]


def number_ids(labels: np.ndarray, wanted: Sequence[int] = ()) -> tuple[np.ndarray, np.ndarray]:
    """Small codes in place of ids, and each code's id. With any `wanted`, all others get 0."""
    flat = labels.ravel()
    starts = np.flatnonzero(np.concatenate([[True], flat[1:] != flat[:-1]]))  # runs are far fewer to sort
    values = flat[starts].astype(np.uint64)
    if wanted:
        values[~np.isin(values, np.array(wanted, np.uint64))] = 0
    ids = np.union1d(values, np.zeros(1, np.uint64))
    codes = np.searchsorted(ids, values).astype(np.uint32)
    return np.repeat(codes, np.diff(starts, append=flat.size)).reshape(labels.shape), ids
