"""The part of a volume that a picture shows."""

import numpy as np
from numpy.typing import ArrayLike

from volnet.geometry import Box, Spacing


def box_around(voxel: ArrayLike, shape: ArrayLike, within: Box) -> Box:
    """A box of `shape` with the voxel in its middle, but moved and cut to lie `within`."""
    size = np.minimum(shape, within.shape)
    return Box.of(size, np.clip(np.subtract(voxel, size // 2), within.start, within.stop - size))


def cube_around(voxel: ArrayLike, side: int, voxel_size: Spacing | None, within: Box) -> Box:
    """Likewise, with `side` voxels along the finest axis, and as many nm along the others."""
    size = np.array(voxel_size or (1, 1, 1))
    return box_around(voxel, np.ceil(side * size.min() / size).astype(int), within)


def section_of(box: Box, across: int, index: int) -> Box:
    start, shape = list(box.start), list(box.shape)
    start[across], shape[across] = index, 1
    return Box.of(shape, start)
