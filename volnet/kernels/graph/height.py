"""The landscape that the watershed climbs, in integers, so that any block with its context gives the same.

A voxel's height is its mean affinity plus its distance from the nearest boundary voxel, up to a cap, lightly
smoothed. The distance gives each neurite a ridge where its affinities are flat, and a saddle where a hole in
a membrane joins it to another.
"""

import math

import numpy as np

from volnet.geometry import Spacing, Triple, triple
from volnet.kernels.graph.lines import all_neighbours, lines_of, neighbours
from volnet.kernels.graph.running import at, loop, parts, run

# Lengths are in units of the finest voxel size.
BOUNDARY = 178  # of 255: a voxel whose mean affinity is no higher lies on a boundary
FARTHEST = 255  # the cap on squared distances
AFFINITY_HEIGHT = 8  # the distance that counts as much as an affinity of 1
SMOOTHING = 0.7  # the deviation of a Gaussian over a voxel and its two neighbours
_PIECE = 4096  # voxels that stay in the nearest cache while all taps pass over them
_CACHED = 2**18  # and those that stay in the next


@loop
def _sum_axes(nearest: np.ndarray, lines: np.ndarray, total: np.ndarray, start: int, stop: int) -> None:
    """Sum each voxel's weaker edge on each axis, so that both sides of a boundary sink alike."""
    while start < stop:
        back, ahead, end = all_neighbours(lines, start, stop)
        for voxel in range(start, end):
            summed = 0
            for axis in range(3):
                before = nearest[axis, at(voxel + (0 if back[axis] else ahead[axis]))]
                after = nearest[axis, at(voxel + ahead[axis])]
                summed += min(before, after) & (255 if back[axis] | ahead[axis] else 0)
            total[at(voxel)] = summed
        start = end


@loop
def _least_sum(
    source: np.ndarray, target: np.ndarray, stride: int, taps: np.ndarray, start: int, stop: int
) -> None:
    """The least of `source[i + k * stride] + taps[abs(k)]`, up to FARTHEST, with `i` after the margin."""
    for first in range(start, stop, _PIECE):
        out, middle = target[first : min(first + _PIECE, stop)], first + (len(taps) - 1) * stride
        for i in range(len(out)):
            out[i] = FARTHEST
        for k in range(len(taps)):
            back, ahead = source[middle - k * stride :], source[middle + k * stride :]
            tap, headroom = taps[k], np.uint8(FARTHEST - taps[k])
            for i in range(len(out)):
                out[i] = min(out[i], np.uint8(min(min(back[i], ahead[i]), headroom) + tap))


@loop
def _smooth(
    source: np.ndarray, target: np.ndarray, lines: np.ndarray, axis: int, side: int, start: int, stop: int
) -> None:
    """Give each neighbour along an axis the weight `side / 256`. At a face, the voxel stands in for it."""
    while start < stop:
        back, ahead, end = neighbours(lines, axis, start, stop)
        for i in range(start, end):
            sides = source[at(i - back)] + source[at(i + ahead)]
            target[at(i)] = np.uint32(sides * at(side) + source[at(i)] * at(256 - 2 * side)) >> 8
        start = end


def squared_distances(values: np.ndarray, steps: dict[int, float], level: int = 0) -> np.ndarray:
    """Up to FARTHEST, the squared distance to a voxel not above `level`, along axes with these steps.

    Sections are filtered as one long row, in which a step along an axis is a fixed stride. Margins of
    FARTHEST keep each line from reaching into the next.
    """
    depth, height, width = values.shape
    reach = [min(int(math.sqrt(FARTHEST) / steps.get(a, math.inf)), values.shape[a] - 1) for a in range(3)]
    taps = [
        np.rint(np.square(np.arange(far + 1) * steps.get(axis, 0))).astype(np.uint8)
        for axis, far in enumerate(reach)
    ]

    def along(axis: int, source: np.ndarray, target: np.ndarray, stride: int) -> None:
        """`target` lacks the margins at both ends of `source`."""
        run(_least_sum, parts(target.size), source.reshape(-1), target.reshape(-1), stride, taps[axis])

    def within_sections(start: int, stop: int) -> None:
        shape = stop - start, height + reach[1], width + reach[2]
        size, margin = math.prod(shape), reach[1] * shape[2]
        source = np.full(size + 2 * (margin + reach[2]), FARTHEST, np.uint8)
        own = source[margin + reach[2] :][:size].reshape(shape)
        np.multiply((values[start:stop] > level).view(np.uint8), FARTHEST, out=own[:, :height, :width])
        along(2, source, in_rows := np.empty(size + 2 * margin, np.uint8), 1)
        along(1, in_rows, own, shape[2])
        stack[reach[0] :][start:stop] = own[:, :height, :width]

    stack = np.empty((depth + 2 * reach[0], height, width), np.uint8)
    stack[: reach[0]] = stack[depth + reach[0] :] = FARTHEST
    group = max(_CACHED // (height * width), 1)
    run(within_sections, [(z, min(z + group, depth)) for z in range(0, depth, group)])
    along(0, stack, squared := np.empty(values.shape, np.uint8), height * width)
    return squared


@loop
def _add_distance(
    total: np.ndarray, squared: np.ndarray, lengths: np.ndarray, scale: int, start: int, stop: int
) -> None:
    for i in range(start, stop):
        total[at(i)] = total[at(i)] * scale + lengths[squared[at(i)]]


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
    shape = nearest.shape[1:]
    if not used:
        return np.zeros(shape, np.uint16)
    steps, lines, total = _steps(axes, spacing), lines_of(shape, axes), np.empty(math.prod(shape), np.uint16)
    spans = parts(total.size)
    run(_sum_axes, spans, nearest.reshape(3, -1), lines, total)
    squared = squared_distances(total.reshape(shape), steps, BOUNDARY * len(used)).reshape(-1)
    scale = 9 // len(used)  # so that the greatest height, 16 + AFFINITY_HEIGHT, just fits 16 bits
    lengths = np.rint(np.sqrt(np.arange(FARTHEST + 1)) * 255 * len(used) * scale).astype(np.uint16)
    run(_add_distance, spans, total, squared, lengths, AFFINITY_HEIGHT * scale)
    del squared
    spare = np.empty_like(total)
    for axis in reversed(used):
        bell = math.exp(-0.5 * (steps[axis] / SMOOTHING) ** 2)
        if side := round(256 * bell / (1 + 2 * bell)):
            run(_smooth, spans, total, spare, lines, axis, side)
            total, spare = spare, total
    return total.reshape(shape)
