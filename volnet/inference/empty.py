"""Tell an image that shows nothing, which scaling would blow up until a net saw objects in its noise.

A detector's noise is independent from voxel to voxel, so in bins of n voxels it falls by the root of n, and
no bin stands out. Any specimen breaks one of the two rules: a crowded one the first, and a sparse one the
second. Each bin is compared with its neighbours in the section, so uneven light does not count.
"""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from volnet.geometry import Box
from volnet.volumes import Volume

_TILE = (32, 256, 256)
_PEAKS = (10, 6.5, 5.5, 5)  # deviations that noise does not reach, in bins of 2, 4, 8 and 16 voxels a side
_LEAST_BINS = 16


def is_blank(volume: Volume) -> bool:
    """Whether every voxel is alike."""
    corner = volume.read(Box.of((1, 1, 1)))
    return all((volume.read(box) == corner).all() for box in _tiles(volume))


def is_noise(volume: Volume) -> bool:
    """Whether every channel shows only a detector's noise, and perhaps hot pixels."""
    parts = (volume.read(box).reshape(-1, *box.shape) for box in _tiles(volume))
    return all(_is_noise(channel) for part in parts for channel in part)


def _tiles(volume: Volume) -> Iterator[Box]:
    """Boxes of one size that cover a volume. The middle comes first, and nearly always settles it."""
    shape = np.minimum(_TILE, volume.info.shape)
    spare = volume.info.shape - shape
    if spare.any():
        yield Box.of(shape, spare // 2)
    starts = ([*range(0, last, step), last] for last, step in zip(spare, shape, strict=True))
    yield from (Box.of(shape, start) for start in itertools.product(*starts))


def _bins(values: np.ndarray) -> np.ndarray:
    """The voxels of each bin of 2 x 2 x 2, or of 2 x 2 in a lone section, along a new first axis."""
    steps = np.minimum(values.shape, 2)
    z, y, x = values.shape // steps * steps
    corners = itertools.product(*map(range, steps))
    return np.stack([values[a : z : steps[0], b : y : steps[1], c : x : steps[2]] for a, b, c in corners])


def _is_noise(values: np.ndarray) -> bool:
    bins = _bins(values)
    # A hot pixel is in every section, and so is a quarter of its bin.
    bins = np.sort(bins, 0)[len(bins) // 4 : len(bins) - len(bins) // 4].astype(float)
    expected = 0.0
    for level, peak in enumerate(_PEAKS):
        means = bins.mean(0)
        around = means[:, 2:, 1:-1] + means[:, :-2, 1:-1] + means[:, 1:-1, 2:] + means[:, 1:-1, :-2]
        if around.size < _LEAST_BINS:
            return level > 1
        excess = np.abs(means[:, 1:-1, 1:-1] - around / 4)
        deviation = math.sqrt(np.mean(excess**2))
        expected = expected / math.sqrt(len(bins)) if level else deviation
        by_chance = 1.05 + 4 / math.sqrt(excess.size)
        if not (deviation <= by_chance * expected and excess.max() <= peak * expected):
            return False
        bins = _bins(means)
    return True
