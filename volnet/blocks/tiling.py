"""Cut a box into blocks. A block is computed from its index, so a million of them cost nothing."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from volnet.geometry import Box, Triple, triple


@dataclass(frozen=True)
class Tiling:
    """Blocks that abut, from the first voxel of `box`, with x running fastest. The last are cut short.

    box of 10, block of 4:   |0 0 0 0|1 1 1 1|2 2|
    """

    box: Box
    block: Triple

    @property
    def counts(self) -> Triple:
        """How many blocks lie along each axis."""
        return triple(-(-size // step) for size, step in zip(self.box.shape, self.block, strict=True))

    def __len__(self) -> int:
        return math.prod(self.counts)

    def __getitem__(self, index: int) -> Box:
        if not 0 <= index < len(self):
            raise IndexError(f"block {index} of {len(self)}")
        _, rows, columns = self.counts
        position = index // (rows * columns), index // columns % rows, index % columns
        corner = (place * step for place, step in zip(position, self.block, strict=True))
        return Box.of(self.block, corner).shift(self.box.start).intersect(self.box)

    def __iter__(self) -> Iterator[Box]:
        return map(self.__getitem__, range(len(self)))


def streaming_block(shape: Triple, chunks: Triple | None, voxels: int) -> Triple:
    """A block for reading a volume through: whole chunks, at most `voxels` unless one chunk is more.

    It grows along x, then y, then z, so that a volume without chunks is read in the order it is stored.
    """
    unit = triple(map(min, chunks or (1, 1, 1), shape))
    block = list(unit)
    for axis in (2, 1, 0):
        block[axis] = min(max(voxels // math.prod(block), 1) * unit[axis], shape[axis])
    return triple(block)
