"""The landscape that the watershed climbs, in integers, so that any block with its context gives the same.

A voxel's height is its mean affinity plus its distance from the nearest boundary voxel, up to a cap, lightly
smoothed. The distance gives each neurite a ridge where its affinities are flat, and a saddle where a hole in
a membrane joins it to another.
"""

import math
from collections.abc import Callable

import numpy as np

from volnet.geometry import Spacing, Triple, triple
from volnet.kernels.graph.running import loop, parts, row_parts, run, step

# Lengths are in units of the finest voxel size.
BOUNDARY = 178  # of 255: a voxel whose mean affinity is no higher lies on a boundary
FARTHEST = 255  # the cap on squared distances
AFFINITY_HEIGHT = 8  # the distance that counts as much as an affinity of 1
SMOOTHING = 0.7  # the deviation of a Gaussian over a voxel and its two neighbours
_PIECE = 4096  # voxels that stay in the nearest cache while all taps pass over them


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


@loop
def _least_sum(
    source: np.ndarray, target: np.ndarray, stride: int, taps: np.ndarray, start: int, stop: int
) -> None:
    """The least of `source[i + k * stride] + taps[k]`, up to FARTHEST."""
    for first in range(start, stop, _PIECE):
        out = target[first : min(first + _PIECE, stop)]
        for i in range(len(out)):
            out[i] = FARTHEST
        for k in range(len(taps)):
            shifted, tap, headroom = source[first + k * stride :], taps[k], np.uint8(FARTHEST - taps[k])
            for i in range(len(out)):
                out[i] = min(out[i], np.uint8(min(shifted[i], headroom) + tap))


@loop
def _weighted_sum(
    source: np.ndarray, target: np.ndarray, stride: int, taps: np.ndarray, start: int, stop: int
) -> None:
    """The sum of `source[i + k * stride] * taps[k] / 256`, for three taps."""
    out, a, b, c = target[start:stop], source[start:], source[start + stride :], source[start + 2 * stride :]
    side, middle = taps[0], taps[1]
    for i in range(len(out)):
        out[i] = np.uint32((a[i] + c[i]) * side + b[i] * middle) >> 8


def _filtered(volume: np.ndarray, kernel: Callable[..., None], axis: int, taps: np.ndarray) -> np.ndarray:
    """Filter along an axis, with the volume's last voxels repeated beyond it.

    The padded volume is filtered as one long row, in which a step along the axis is a fixed stride. Output
    `i` is centred on the middle tap, so the results lie at the start of the axis, and the rest is cut off.
    """
    reach = len(taps) // 2
    padded = np.pad(volume, [(reach * (axis == other),) * 2 for other in range(3)], "edge")
    target, stride = np.empty_like(padded), math.prod(padded.shape[axis + 1 :])
    run(kernel, parts(padded.size - 2 * reach * stride), padded.reshape(-1), target.reshape(-1), stride, taps)
    return target[tuple(map(slice, volume.shape))]


def squared_distances(inside: np.ndarray, steps: dict[int, float]) -> np.ndarray:
    """Up to FARTHEST, the squared distance to a voxel that is not `inside`, along axes with these steps."""
    squared = inside * np.uint8(FARTHEST)
    for axis in sorted(steps, reverse=True):  # z comes last, since its result needs no copy to be whole
        reach = min(int(math.sqrt(FARTHEST) / steps[axis]), inside.shape[axis] - 1)
        taps = np.rint(np.square(np.arange(-reach, reach + 1) * steps[axis])).astype(np.uint8)
        squared = _filtered(squared, _least_sum, axis, taps)
    return np.ascontiguousarray(squared)


@loop
def _add_distance(
    total: np.ndarray, squared: np.ndarray, lengths: np.ndarray, scale: int, start: int, stop: int
) -> None:
    out, distances = total[start:stop], squared[start:stop]
    for i in range(len(out)):
        out[i] = out[i] * scale + lengths[distances[i]]


def _steps(axes: np.ndarray, spacing: Spacing) -> dict[int, float]:
    used = np.flatnonzero(axes).tolist()
    return {axis: spacing[axis] / min(spacing[other] for other in used) for axis in used}


def height_context(axes: np.ndarray, spacing: Spacing) -> Triple:
    """How far away the voxels that decide a height can be: by an edge, then a distance, then smoothing."""
    steps = _steps(axes, spacing)
    return triple(2 + int(math.sqrt(FARTHEST) / steps[axis]) if axis in steps else 0 for axis in range(3))


def heights(nearest: np.ndarray, axes: np.ndarray, spacing: Spacing) -> np.ndarray:
    """The height of each voxel, from `(3, z, y, x)` bytes. `axes` flags those to use, each longer than 1."""
    used = np.flatnonzero(axes).tolist()
    total = np.zeros(nearest.shape[1:], np.uint16)
    if not used:
        return total
    steps = _steps(axes, spacing)
    run(_sum_axes, row_parts(total.shape), nearest, axes, total)
    squared = squared_distances(total > BOUNDARY * len(used), steps)
    scale = 9 // len(used)  # so that the greatest height, 16 + AFFINITY_HEIGHT, just fits 16 bits
    lengths = np.rint(np.sqrt(np.arange(FARTHEST + 1)) * 255 * len(used) * scale).astype(np.uint16)
    run(
        _add_distance,
        parts(total.size),
        total.reshape(-1),
        squared.reshape(-1),
        lengths,
        AFFINITY_HEIGHT * scale,
    )
    del squared  # smoothing needs the most memory
    for axis in reversed(used):
        bell = math.exp(-0.5 * (steps[axis] / SMOOTHING) ** 2)
        if side := round(256 * bell / (1 + 2 * bell)):
            total = _filtered(total, _weighted_sum, axis, np.array([side, 256 - 2 * side, side], np.uint16))
    return np.ascontiguousarray(total)
