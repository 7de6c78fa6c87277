"""The landscape that the watershed climbs, in integers, so that any block with its context gives the same.

A voxel's height is its distance from the nearest boundary voxel, up to a cap, plus its mean affinity,
lightly smoothed. The distance gives each neurite a ridge where its affinities are flat, and a saddle
where a hole in a membrane joins it to another.
"""

import numpy as np

from volnet.geometry import Spacing
from volnet.kernels.graph.running import loop, row_parts, run, step

BOUNDARY = 178  # of 255: a voxel whose mean affinity is no higher lies on a boundary
FARTHEST = 255  # the cap on squared distances, in units of the finest voxel size
SMOOTHING = 1.0  # the Gaussian's deviation, in the same unit
_WEIGHT_BITS = 8


@step
def _weaker_edge(total: np.ndarray, before: np.ndarray, after: np.ndarray) -> None:
    for x in range(len(total)):
        total[x] += min(before[x], after[x])


@loop
def _sum_axes(nearest: np.ndarray, axes: np.ndarray, total: np.ndarray, start: int, stop: int) -> None:
    """Sum each voxel's weaker edge on each axis, so that both sides of a boundary sink alike."""
    _, depth, height, width = nearest.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        out = total[z, y]
        if axes[0]:
            _weaker_edge(out, nearest[0, max(z, 1), y], nearest[0, min(z + 1, depth - 1), y])
        if axes[1]:
            _weaker_edge(out, nearest[1, z, max(y, 1)], nearest[1, z, min(y + 1, height - 1)])
        if axes[2]:
            edges = nearest[2, z, y]
            _weaker_edge(out[1 : width - 1], edges[1:], edges[2:])
            out[0] += edges[1]
            out[width - 1] += edges[width - 1]


@step
def _fold(out: np.ndarray, row: np.ndarray, tap: int, smooth: bool) -> None:
    value = np.uint32(tap)
    if smooth:
        for x in range(len(out)):
            out[x] += row[x] * value
    else:
        for x in range(len(out)):
            out[x] = min(out[x], np.uint32(row[x] + value))


@loop
def _filter(
    source: np.ndarray,
    target: np.ndarray,
    axis: int,
    taps: np.ndarray,
    smooth: bool,
    start: int,
    stop: int,
    sums: np.ndarray,
    padded: np.ndarray,
) -> None:
    """Along one axis, the sum of `value * tap` (to smooth) or the least `value + tap` (for distances)."""
    depth, height, width = source.shape
    reach = len(taps) // 2
    for row in range(start, stop):
        z, y = divmod(row, height)
        here, out = source[z, y], target[z, y]
        for x in range(width):
            sums[x] = 0 if smooth else FARTHEST
        if axis == 2:
            for x in range(len(padded)):
                padded[x] = here[min(max(x - reach, 0), width - 1)]
        for k in range(len(taps)):
            z1 = min(max(z + k - reach, 0), depth - 1) if axis == 0 else z
            y1 = min(max(y + k - reach, 0), height - 1) if axis == 1 else y
            _fold(sums, padded[k:] if axis == 2 else source[z1, y1], taps[k], smooth)
        shift = np.uint32(_WEIGHT_BITS if smooth else 0)
        for x in range(width):
            out[x] = sums[x] >> shift


def _filtered(volume: np.ndarray, taps: dict[int, np.ndarray], *, smooth: bool) -> np.ndarray:
    spare, width = np.empty_like(volume), volume.shape[2]
    for axis, row in taps.items():
        calls = [
            (*part, np.empty(width, np.uint32), np.empty(width + len(row), np.uint16))
            for part in row_parts(volume.shape)
        ]
        run(_filter, calls, volume, spare, axis, row, smooth)
        volume, spare = spare, volume
    return volume


def _squared_steps(spacing: float) -> np.ndarray:
    reach = int(FARTHEST**0.5 / spacing)
    return np.rint((np.arange(-reach, reach + 1) * spacing) ** 2).astype(np.int64)


def _gaussian(spacing: float) -> np.ndarray:
    reach = int(2.5 * SMOOTHING / spacing)
    bell = np.exp(-0.5 * (np.arange(-reach, reach + 1) * spacing / SMOOTHING) ** 2)
    taps = np.rint(bell / bell.sum() * 2**_WEIGHT_BITS).astype(np.int64)
    taps[reach] += 2**_WEIGHT_BITS - taps.sum()
    return taps


def heights(nearest: np.ndarray, axes: np.ndarray, spacing: Spacing) -> np.ndarray:
    """The height of each voxel, from `(3, z, y, x)` bytes. `axes` flags those to use, each longer than 1."""
    used = np.flatnonzero(axes).tolist()
    total = np.zeros(nearest.shape[1:], np.uint16)
    if not used:
        return total
    steps = {axis: spacing[axis] / min(spacing[other] for other in used) for axis in used}
    run(_sum_axes, row_parts(total.shape), nearest, axes, total)
    squared = (total > BOUNDARY * len(used)) * np.uint16(FARTHEST)
    squared = _filtered(squared, {axis: _squared_steps(size) for axis, size in steps.items()}, smooth=False)
    # An affinity of 1 counts as much as one voxel of distance.
    unit = 255 * len(used)
    scale = 2**16 // (17 * unit)
    total += np.rint(np.sqrt(np.arange(FARTHEST + 1)) * unit).astype(np.uint16)[squared]
    total *= np.uint16(scale)
    return _filtered(total, {axis: _gaussian(size) for axis, size in steps.items()}, smooth=True)
