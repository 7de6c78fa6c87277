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

    def touching(self, box: Box) -> list[int]:
        """The blocks that share a voxel with `box`, in order."""
        if not (inside := box.intersect(self.box).relative_to(self.box)).size:
            return []
        zs, ys, xs = (
            range(start // step, -(-stop // step))
            for start, stop, step in zip(inside.start, inside.stop, self.block, strict=True)
        )
        _, rows, columns = self.counts
        return [(z * rows + y) * columns + x for z in zs for y in ys for x in xs]

    def __iter__(self) -> Iterator[Box]:
        return map(self.__getitem__, range(len(self)))
