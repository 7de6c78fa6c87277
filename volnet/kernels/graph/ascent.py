"""Steepest ascent: each voxel links to one higher neighbour, and the links' components are the fragments.

The rule looks only at a voxel's surroundings, and breaks ties by position, so any division of the volume
gives the same links.
"""

import numpy as np

from volnet.geometry import Spacing
from volnet.kernels.graph.links import X, Y, Z
from volnet.kernels.graph.running import loop, row_parts, run, step

CLIFF = 192  # of 255: no voxel climbs over an edge this much weaker than the strongest at either end
LOOKOUT = 4  # how many voxels away a voxel with no edge at all looks for graded affinities
_STAY = 6  # moves 0 to 2 go back in z, y and x, and moves 3 to 5 go forward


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
    move: int,
    slope: int,
    edges: np.ndarray,
    best: np.ndarray,
    best_there: np.ndarray,
    level: np.ndarray,
    level_there: np.ndarray,
) -> None:
    """Let a row of voxels consider one move. `steepest` holds the rise, and the move in its low bits."""
    uphill = 1 if move < 3 else 0  # on a plateau, the earlier voxel counts as the higher one
    for x in range(len(edges)):
        rise = 2 * (np.int32(level_there[x]) - np.int32(level[x])) + uphill
        passable = max(best[x], best_there[x]) < edges[x] + CLIFF
        offer = np.int32(8 * rise * slope + move) if (rise > 0) & passable else np.int32(0)
        steepest[x] = max(steepest[x], offer)


@loop
def _choose_moves(
    nearest: np.ndarray,
    axes: np.ndarray,
    slopes: np.ndarray,
    best: np.ndarray,
    level: np.ndarray,
    moves: np.ndarray,
    start: int,
    stop: int,
    steepest: np.ndarray,
) -> None:
    depth, height, width = level.shape
    for row in range(start, stop):
        z, y = divmod(row, height)
        for x in range(width):
            steepest[x] = _STAY
        for move in range(6):
            axis, sign = move % 3, 2 * (move // 3) - 1
            z1, y1, shift = z + sign * (axis == 0), y + sign * (axis == 1), sign * (axis == 2)
            if axes[axis] and 0 <= z1 < depth and 0 <= y1 < height:
                here, there = max(-shift, 0), max(shift, 0)
                edges = nearest[axis, max(z, z1), max(y, y1), here + there :]  # kept at the later voxel
                _offer(
                    steepest[here:],
                    move,
                    slopes[axis],
                    edges,
                    best[z, y, here:],
                    best[z1, y1, there:],
                    level[z, y, here:],
                    level[z1, y1, there:],
                )
        strongest, out = best[z, y], moves[z, y]
        for x in range(width):
            out[x] = _STAY if strongest[x] == 0 and _is_void(best, axes, z, y, x) else steepest[x] & 7


def link_ascent(
    links: np.ndarray, nearest: np.ndarray, level: np.ndarray, axes: np.ndarray, spacing: Spacing
) -> None:
    """Add each voxel's link to the neighbour toward which `level` rises most per unit of length."""
    rows = row_parts(level.shape)
    best, moves = np.zeros_like(links), np.empty_like(links)
    run(_strongest_edges, rows, nearest, axes, best)
    slopes = np.ceil(256 * min(spacing) / np.array(spacing)).astype(np.int64)
    calls = [(*part, np.empty(level.shape[2], np.int32)) for part in rows]
    run(_choose_moves, calls, nearest, axes, slopes, best, level, moves)
    for axis, bit in enumerate((Z, Y, X)):
        along = moves.swapaxes(0, axis)
        links.swapaxes(0, axis)[1:] |= ((along[1:] == axis) | (along[:-1] == axis + 3)) * np.uint8(bit)
