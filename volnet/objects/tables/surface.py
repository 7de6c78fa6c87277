"""Surface area by Crofton's formula: four times the mean, over all directions, of an object's shadow.

Along an offset, the lines through the voxels enter an object once for each of its voxels whose partner at
that offset is not in it. There are 13 offsets, each weighed by the share of all directions that is nearest
to it (Legland et al. 2007). Between thick sections, a diagonal goes as far sideways as it goes down:

    . . . . o . . . .      With the next voxel's diagonals alone, nearly all lines would be upright, and a
                           fibre along z would lose a fifth of its surface.
    x . . . x . . . x
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

from volnet.geometry import Spacing, Triple, triple

_LONGEST_STEP, _GRID = 16, 200
_DIRECTIONS = np.array(list(itertools.product((-1, 0, 1), repeat=3))[14:])


@dataclass(frozen=True)
class Crofton:
    """`weights` are integers whose sum fits 16 bits, and `unit` is the area that a weight of 1 stands for."""

    offsets: np.ndarray
    weights: np.ndarray
    unit: float

    @property
    def reach(self) -> Triple:
        return triple(np.abs(self.offsets).max(axis=0))

    def area(self, voxels: np.ndarray, paired: np.ndarray) -> np.ndarray:
        """`paired` sums the weights of the offsets that lead from a voxel of an object to another."""
        return (voxels * int(self.weights.sum()) - paired) * self.unit


@functools.cache
def crofton(voxel_size: Spacing) -> Crofton:
    size = np.array(voxel_size)
    longest = (np.abs(_DIRECTIONS) * size).max(axis=1, keepdims=True)
    offsets = _DIRECTIONS * np.rint(longest / size).clip(1, _LONGEST_STEP).astype(np.int64)
    lengths = np.linalg.norm(offsets * size, axis=1)
    areas = 4 * _shares(offsets * size / lengths[:, None]) * size.prod() / lengths
    unit = areas.sum() / (2**16 - len(offsets))
    return Crofton(offsets, np.rint(areas / unit).astype(np.uint16), float(unit))


def _shares(directions: np.ndarray) -> np.ndarray:
    """Of all directions, those nearest to each, summed over a grid on one face of an octahedron.

    Mirror images tie there, and share alike. SciPy has the exact areas, but is slower to import than most
    volumes are to measure.
    """
    a, b = np.triu_indices(_GRID)
    points = np.column_stack([a, b - a, _GRID - 1 - b]) + 1 / 3
    cosines = points @ np.abs(directions).T
    nearest = cosines > cosines.max(axis=1, keepdims=True) - 1e-9
    angles = np.linalg.norm(points, axis=1) ** -3
    return angles / angles.sum() @ (nearest / nearest.sum(axis=1, keepdims=True))
