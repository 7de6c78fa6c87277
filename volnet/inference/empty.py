"""Tell an image that shows nothing, which scaling would blow up until a net saw objects in its noise.

A detector's noise is independent from voxel to voxel, so the mean of n voxels varies less by the root of n.
An image is noise if no cube of any size stands out further than that allows from the section's smooth light.
"""

import itertools
from collections.abc import Callable

import numpy as np
import scipy  # which loads its parts when they are first used

from volnet.geometry import Box
from volnet.jobs.sharing import Arrays, parts_of, shared
from volnet.jobs.tiling import Tiling
from volnet.volumes import Volume

_FIRST_TILE, _TILE = (4, 64, 64), (32, 256, 256)
# By a cube's side in bins, the deviations that noise does not reach. Few photons make for long tails.
_PEAKS = {1: 11, 2: 8, 4: 6.5, 8: 6}
_LEAST_SIDE = 24  # voxels. A smaller image may be the inside of one object


def is_blank(volume: Volume) -> bool:
    """Whether every voxel is alike."""
    corner = volume.read(Box.of((1, 1, 1)))
    return _everywhere(volume, lambda values: bool((values == corner).all()))


def is_noise(volume: Volume) -> bool:
    """Whether every channel shows only a detector's noise, and perhaps hot pixels."""
    return _everywhere(volume, lambda values: all(map(_is_noise, values.reshape(-1, *values.shape[-3:]))))


def _everywhere(volume: Volume, holds: Callable[[np.ndarray], bool]) -> bool:
    """A small tile in the middle nearly always settles it. Shuffled, the others soon show any specimen."""
    first, shape = (np.minimum(each, volume.info.shape) for each in (_FIRST_TILE, _TILE))
    if not holds(volume.read(Box.of(first, (volume.info.shape - first) // 2))):
        return False
    tiling, last = Tiling(volume.info.box, _TILE), volume.info.shape - shape
    order = np.random.default_rng(0).permutation(len(tiling))

    def look(part: range) -> Arrays:
        boxes = (Box.of(shape, np.minimum(tiling[int(order[index])].start, last)) for index in part)
        return {"holds": np.array(all(holds(volume.read(box)) for box in boxes))}

    return all(found["holds"] for found in shared(parts_of(len(tiling), tiling.box.size), look))


def _binned(values: np.ndarray) -> np.ndarray:
    """Bins of 2 x 2 x 2, each without its extreme quarters, since a hot pixel is in every section."""
    steps = np.minimum(values.shape, 2)
    z, y, x = values.shape // steps * steps
    corners = itertools.product(*map(range, steps))
    ranked = np.sort([values[a:z:2, b:y:2, c:x:2] for a, b, c in corners], 0)
    return ranked[len(ranked) // 4 : -len(ranked) // 4].mean(0, dtype=float)


def _levelled(values: np.ndarray) -> np.ndarray:
    """Each section less the quadratic surface that fits it best."""
    y, x = (each.ravel() for each in np.indices(values.shape[1:], float))
    surfaces, _ = np.linalg.qr(np.stack([np.ones_like(y), y, x, y * y, y * x, x * x], 1))
    rows = values.reshape(len(values), -1)
    rows = rows - rows[:, :1]  # which leaves a flat section exactly 0
    return (rows - rows @ surfaces @ surfaces.T).reshape(values.shape)


def _is_noise(values: np.ndarray) -> bool:
    if min(values.shape[1:]) < _LEAST_SIDE or not np.isfinite(values).all():
        return False
    bins = _levelled(_binned(values))
    for side, peak in _PEAKS.items():
        # Each pixel may have an offset of its own, so the noise is measured after averaging along z.
        slab = scipy.ndimage.uniform_filter1d(bins, min(side, len(bins)), 0, mode="constant")
        crossed = np.diff(np.diff(slab, axis=1), axis=2)
        deviation = np.sqrt(np.mean(crossed**2, axis=(1, 2)).max()) / 2 / side
        if (
            np.abs(scipy.ndimage.uniform_filter(slab, side, axes=(1, 2), mode="constant")).max()
            > peak * deviation
        ):
            return False
    return True
