"""What was not painted, in labels that cover a few sections: whole sections, and wide areas of the others."""

import functools
from collections.abc import Callable

import numpy as np
from scipy import ndimage

from volnet.geometry import Box
from volnet.volumes import Volume
from volnet.volumes.cutting import cut, piece_shape

_CELL = 8  # voxels along y and x. The gaps between neurites leave few cells empty
_WIDE = 0.04  # of a section. Myelin, which is often left 0, is smaller
_PACKED = 0.3  # the share of outlines away from such areas. Nuclei and mitochondria have less


def find_unpainted(stored: Volume, box: Box, *, in_part: bool) -> Callable[[Box], np.ndarray]:
    """A function that marks the unpainted voxels in a part of `box`. Its first call reads all of that.

    They are the sections of 0, and with `in_part` the wide areas of 0 beside objects that lie packed.
    """

    @functools.cache
    def cells() -> dict[int, np.ndarray]:
        found = _coarse(stored, box)
        wide = {z: _wide_areas(painted) for z, (painted, _) in found.items()}
        inner = sum(np.count_nonzero(outlined & ~wide[z]) for z, (_, outlined) in found.items())
        packed = inner > _PACKED * sum(np.count_nonzero(outlined) for _, outlined in found.values())
        return {z: areas & (in_part and packed) for z, areas in wide.items()}

    def unpainted(part: Box) -> np.ndarray:
        marks, own = np.ones(part.shape, bool), part.relative_to(box)
        rows, columns = (np.arange(span.start, span.stop) // _CELL for span in own.slices[1:])
        for index, z in enumerate(range(own.start[0], own.stop[0])):
            if z in cells():
                marks[index] = cells()[z][rows][:, columns]
                if marks[index].any():
                    section = Box.of((1, *part.shape[1:]), part.start).shift((index, 0, 0))
                    marks[index] &= stored.read(section)[0] == 0
        return marks

    return unpainted


def _coarse(stored: Volume, box: Box) -> dict[int, np.ndarray]:
    """For each section with paint, `(2, y, x)`: the cells that have some, and those with an outline."""
    found: dict[int, np.ndarray] = {}
    grid, chunks = -(-np.array(box.shape[1:]) // _CELL), stored.info.chunks or (1, 1, 1)
    grain = chunks[0], *(-(-side // _CELL) * _CELL for side in chunks[1:])
    for tile in cut(box, piece_shape(box.shape, stored.info.voxel_bytes, grain)):
        z, y, x = tile.relative_to(box).start
        for index, section in enumerate(stored.read(tile)):
            if section.any():
                low, high = (_by_cell(extreme, section) for extreme in (np.minimum, np.maximum))
                kinds = found.setdefault(z + index, np.zeros((2, *grid), bool))[:, y // _CELL :, x // _CELL :]
                kinds[:, : low.shape[0], : low.shape[1]] = (low != 0) | (high != 0), low != high
    return found


def _by_cell(extreme: np.ufunc, section: np.ndarray) -> np.ndarray:
    for axis in (0, 1):
        section = extreme.reduceat(section, range(0, section.shape[axis], _CELL), axis)
    return section


def _wide_areas(painted: np.ndarray) -> np.ndarray:
    """The cells in and beside wide areas of 0."""
    areas = ndimage.label(~painted)[0]
    wide = ~painted & (np.bincount(areas.ravel()) >= _WIDE * areas.size)[areas]
    return ndimage.binary_dilation(wide, np.ones((3, 3), bool))
