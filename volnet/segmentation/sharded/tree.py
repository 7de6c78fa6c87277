"""Blocks grouped into cells, and cells into ever larger parts of the volume.

level 2   |               0               |
level 1   |       0       |       1       |
cells     |   0   |   1   |   2   |   3   |
blocks    |0 1 2  |3 4 5  |6 7    |8 9    |
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volnet.geometry import Box, Triple
from volnet.jobs.tiling import Tiling


@dataclass(frozen=True)
class Tree:
    """Each of the `levels` has so many parts along each axis: a power of two, or one for each block."""

    tiling: Tiling
    levels: Sequence[Triple]

    def parts(self, level: int) -> int:
        return math.prod(self.levels[level])

    @property
    def cells(self) -> int:
        return self.parts(0)

    def _holding(self, level: int, blocks: np.ndarray) -> np.ndarray:
        """The part that holds each block, given as a row of its z, y and x among the blocks."""
        parts = self.levels[level]
        return np.ravel_multi_index(tuple((blocks * parts // self.tiling.counts).T), parts)

    def _first_blocks(self, cells: np.ndarray) -> np.ndarray:
        return -(-cells * self.tiling.counts // self.levels[0])

    @functools.cached_property
    def ancestors(self) -> np.ndarray:
        """For each level, the part that holds each cell."""
        blocks = self._first_blocks(np.indices(self.levels[0]).reshape(3, -1).T)
        return np.array([self._holding(level, blocks) for level in range(len(self.levels))])

    def children(self, level: int, part: int) -> list[int]:
        return np.unique(self.ancestors[level - 1, self.ancestors[level] == part]).tolist()

    def height(self, cells: np.ndarray | int, others: np.ndarray | int) -> np.ndarray:
        """The lowest level at which two cells are in one part."""
        return np.sum([parts[cells] != parts[others] for parts in self.ancestors], axis=0)

    def cell_of(self, block: int) -> int:
        return int(self._holding(0, np.array(np.unravel_index(block, self.tiling.counts))))

    def box(self, cell: int) -> Box:
        place = np.array(np.unravel_index(cell, self.levels[0]))
        start, stop = self._first_blocks(np.array([place, place + 1])) * self.tiling.block
        return Box.of(stop - start, start).intersect(self.tiling.box)

    def blocks(self, cell: int) -> list[int]:
        return self.tiling.touching(self.box(cell))
