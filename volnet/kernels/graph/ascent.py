"""Steepest ascent: each voxel points to one higher neighbour, and those that reach one peak form a basin.

The rule looks only at a voxel's surroundings, and breaks ties by position, so any division of the volume
gives the same pointers. A slope counts by the strength of its edge, which keeps paths off the membranes.
"""

import numpy as np

from volnet.geometry import Box, Spacing
from volnet.kernels.graph.running import index_type, loop, parts, row_parts, run, step

CLIFF = 192  # of 255: no voxel climbs over an edge this much weaker than its strongest
LOOKOUT = 4  # how many voxels away a voxel with no edge at all looks for graded affinities


@step
def _raise_to(best: np.ndarray, edges: np.ndarray) -> None:
    for x in range(len(edges)):
        best[x] = max(best[x], edges[x])


@loop
def _strongest_edges(nearest: np.ndarray, axes: np.ndarray, best: np.ndarray, start: int, stop: int) -> None:
    _, depth, height, _ = nearest.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        out = best[z, y]
        if axes[0]:
            _raise_to(out, nearest[0, max(z, 1), y])
            _raise_to(out, nearest[0, min(z + 1, depth - 1), y])
        if axes[1]:
            _raise_to(out, nearest[1, z, max(y, 1)])
            _raise_to(out, nearest[1, z, min(y + 1, height - 1)])
        if axes[2]:
            _raise_to(out, nearest[2, z, y, 1:])
            _raise_to(out[1:], nearest[2, z, y, 1:])


@step
def _is_void(best: np.ndarray, axes: np.ndarray, z: int, y: int, x: int) -> bool:
    """Whether a voxel with no edges lies in empty space, and not inside a membrane that fades into cells."""
    depth, height, width = best.shape
    for k in range(-LOOKOUT, LOOKOUT + 1):
        if (
            (axes[0] and 0 <= z + k < depth and 0 < best[z + k, y, x] < 255)
            or (axes[1] and 0 <= y + k < height and 0 < best[z, y + k, x] < 255)
            or (axes[2] and 0 <= x + k < width and 0 < best[z, y, x + k] < 255)
        ):
            return False
    return True


@step
def _offer(
    steepest: np.ndarray,
    jumps: np.ndarray,
    jump: int,
    per_length: float,
    edges: np.ndarray,
    best: np.ndarray,
    level: np.ndarray,
    level_there: np.ndarray,
) -> None:
    """Let a row of voxels consider the neighbour `jump` away."""
    nudge = np.float32(0.5 if jump < 0 else -0.5)  # on a plateau, the earlier voxel counts as the higher one
    for x in range(len(edges)):
        strength = np.float32(edges[x]) + np.float32(1)
        squared = strength * strength
        slope = (np.float32(level_there[x]) - np.float32(level[x]) + nudge) * per_length * (squared * squared)
        better = (slope > steepest[x]) & (np.float32(best[x]) - strength < np.float32(CLIFF - 1))
        steepest[x], jumps[x] = (slope, jump) if better else (steepest[x], jumps[x])


@loop
def _point_uphill(
    nearest: np.ndarray,
    axes: np.ndarray,
    per_length: np.ndarray,
    best: np.ndarray,
    level: np.ndarray,
    pointers: np.ndarray,
    start: int,
    stop: int,
    steepest: np.ndarray,
) -> None:
    depth, height, width = level.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        jumps, strongest = pointers[z, y], best[z, y]
        for x in range(width):
            steepest[x], jumps[x] = 0, 0
        for move in range(6):
            axis, sign = move % 3, 2 * (move // 3) - 1
            dz, dy, dx = sign * (axis == 0), sign * (axis == 1), sign * (axis == 2)
            if axes[axis] and 0 <= z + dz < depth and 0 <= y + dy < height:
                here, there = max(-dx, 0), max(dx, 0)
                _offer(
                    steepest[here:],
                    jumps[here:],
                    pointers.dtype.type((dz * height + dy) * width + dx),
                    per_length[axis],
                    nearest[axis, z + max(dz, 0), y + max(dy, 0), here + there :],  # kept at the later voxel
                    strongest[here:],
                    level[z, y, here:],
                    level[z + dz, y + dy, there:],
                )
        for x in range(width):
            stays = strongest[x] == 0 and _is_void(best, axes, z, y, x)
            jumps[x] = row * width + x + (0 if stays else jumps[x])


@loop
def _shorten(pointers: np.ndarray, backward: bool, start: int, stop: int) -> bool:
    """Point each voxel where its target points. Returns whether any moved.

    A pointer only ever moves along its path, so it does no harm that other threads move theirs meanwhile.
    """
    moved = 0
    for i in range(start, stop):
        voxel = np.uint64(start + stop - 1 - i if backward else i)
        target = pointers[voxel]
        pointers[voxel] = further = pointers[np.uint64(target)]
        moved |= further ^ target
    return moved != 0


@loop
def _number_peaks(pointers: np.ndarray) -> None:
    """Replace each pointer to a peak by minus the peak's number. The sign tells which are replaced."""
    count = 0
    for voxel in range(len(pointers)):
        if pointers[voxel] >= 0:
            peak = np.uint64(pointers[voxel])
            if pointers[peak] >= 0:
                count += 1
                pointers[peak] = -count
            pointers[voxel] = pointers[peak]


def _fence(pointers: np.ndarray, within: Box) -> None:
    """End every path at its first voxel outside a box."""
    for axis in range(3):
        for place in (within.start[axis] - 1, within.stop[axis]):
            if 0 <= place < pointers.shape[axis]:
                wall = np.ix_(
                    *([place] if other == axis else range(n) for other, n in enumerate(pointers.shape))
                )
                pointers[wall] = np.ravel_multi_index(wall, pointers.shape)


def basins(
    nearest: np.ndarray,
    level: np.ndarray,
    axes: np.ndarray,
    spacing: Spacing,
    mask: np.ndarray | None,
    within: Box,
) -> np.ndarray:
    """The basins of `level`, numbered from 1 in scan order. A voxel outside the mask is alone in its own.

    Only the pointers of the voxels `within` are trusted, so a basin that leaves that box may fall apart.
    """
    rows = row_parts(level.shape)
    best, labels = np.zeros(level.shape, np.uint8), np.empty(level.shape, index_type(level.size))
    run(_strongest_edges, rows, nearest, axes, best)
    per_length = (min(spacing) / np.array(spacing)).astype(np.float32)
    calls = [(*part, np.empty(level.shape[2], np.float32)) for part in rows]
    run(_point_uphill, calls, nearest, axes, per_length, best, level, labels)
    pointers = labels.reshape(-1)
    if mask is not None:
        stopped = np.flatnonzero(~(mask & mask.reshape(-1)[labels]))
        pointers[stopped] = stopped
    _fence(labels, within)
    backward = False
    while any(run(_shorten, parts(level.size), pointers, backward)):
        backward = not backward
    _number_peaks(pointers)
    return np.negative(labels, out=labels)
