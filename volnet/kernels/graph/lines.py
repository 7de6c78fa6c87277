"""Neighbours in a flat volume, for loops that need no test at its faces.

A line along an axis is its stride and its period, which is the stride times the volume's length there.
"""

import math
from collections.abc import Sequence

import numpy as np

from volnet.kernels.graph.running import step


def lines_of(shape: Sequence[int], axes: np.ndarray) -> np.ndarray:
    """Those of z, y and x. Along an axis that is not flagged, no voxel has a neighbour."""
    periods = [math.prod(shape[axis:]) for axis in range(4)]
    return np.array([(periods[a + 1], periods[a]) if axes[a] else (periods[0],) * 2 for a in range(3)])


@step
def neighbours(lines: np.ndarray, axis: int, voxel: int, stop: int) -> tuple[int, int, int]:
    """How far back and ahead a voxel's neighbours lie, or 0 for none, and up to which voxel that holds."""
    stride, period = lines[axis, 0], lines[axis, 1]
    place = np.int64(np.uint64(voxel) % np.uint64(period))
    back, ahead = stride * (place >= stride), stride * (place < period - stride)
    return back, ahead, min(stop, voxel - place + (period - ahead if back else stride))


@step
def all_neighbours(lines: np.ndarray, voxel: int, stop: int) -> tuple[tuple[int, ...], tuple[int, ...], int]:
    """The same for z, y and x."""
    z_back, z_ahead, stop = neighbours(lines, np.int64(0), voxel, stop)
    y_back, y_ahead, stop = neighbours(lines, np.int64(1), voxel, stop)
    x_back, x_ahead, stop = neighbours(lines, np.int64(2), voxel, stop)
    return (z_back, y_back, x_back), (z_ahead, y_ahead, x_ahead), stop
