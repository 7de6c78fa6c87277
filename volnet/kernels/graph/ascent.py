"""Steepest ascent: each voxel points to one higher neighbour, and those that reach one peak form a basin.

The rule looks only at a voxel's surroundings, and breaks ties by position, so any division of the volume
gives the same pointers. A slope counts by the strength of its edge, which keeps paths off the membranes.
"""

import numpy as np

from volnet.geometry import Box, Spacing
from volnet.kernels.graph.indices import index_type
from volnet.kernels.graph.lines import all_neighbours, lines_of
from volnet.kernels.graph.running import at, loop, parts, run, step

CLIFF = 192  # of 255: no voxel climbs over an edge this much weaker than its strongest
LOOKOUT = 4  # how many voxels away a voxel with no edge at all looks for graded affinities


@loop
def _point_uphill(
    nearest: np.ndarray,
    lines: np.ndarray,
    per_length: tuple[float, ...],
    level: np.ndarray,
    best: np.ndarray,
    pointers: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """Also note each voxel's strongest edge in `best`."""
    while start < stop:
        back, ahead, end = all_neighbours(lines, start, stop)
        jumps = -back[0], -back[1], -back[2], ahead[0], ahead[1], ahead[2]
        for voxel in range(start, end):
            strongest = np.uint8(0)
            for move in range(6):  # an edge is kept at its later voxel
                edge = nearest[move % 3, at(voxel + max(jumps[move], 0))]
                strongest = max(strongest, np.uint8(edge & (255 if jumps[move] else 0)))
            steepest, jump = np.float32(0), pointers.dtype.type(0)
            for move in range(6):
                strength = np.float32(nearest[move % 3, at(voxel + max(jumps[move], 0))]) + np.float32(1)
                squared = strength * strength
                # On a plateau, the earlier voxel counts as the higher one. No neighbour gives a fall.
                nudge = np.float32(0.5 if jumps[move] < 0 else -0.5)
                rise = np.float32(level[at(voxel + jumps[move])]) - np.float32(level[at(voxel)]) + nudge
                slope = rise * per_length[move % 3] * (squared * squared)
                if (slope > steepest) & (np.float32(strongest) - strength < np.float32(CLIFF - 1)):
                    steepest, jump = slope, pointers.dtype.type(jumps[move])
            best[at(voxel)], pointers[at(voxel)] = strongest, voxel + jump
        start = end


@loop
def _stop_in_voids(lines: np.ndarray, best: np.ndarray, pointers: np.ndarray, start: int, stop: int) -> None:
    """A voxel with no edges stays if it lies in empty space, and not in a membrane that fades into cells."""
    for voxel in range(start, stop):
        if best[at(voxel)] == 0:
            fades = False
            for axis in range(3):
                stride, period = lines[axis, 0], lines[axis, 1]
                place = voxel % period
                for k in range(-LOOKOUT, LOOKOUT + 1):
                    if 0 <= place + k * stride < period:
                        fades |= 0 < best[at(voxel + k * stride)] < 255
            if not fades:
                pointers[at(voxel)] = voxel


@step
def _advance(pointers: np.ndarray, voxel: int) -> bool:
    """Point a voxel where its target points. Returns whether it moved."""
    target = pointers[at(voxel)]
    pointers[at(voxel)] = further = pointers[at(target)]
    return further != target


@loop
def _shorten(pointers: np.ndarray, backward: bool, start: int, stop: int) -> int:
    """Advance each pointer, and count those that moved.

    A pointer only ever moves along its path, so it does no harm that other threads move theirs meanwhile.
    """
    moved = 0
    if backward:
        for i in range(stop - start):
            moved += _advance(pointers, stop - 1 - i)
    else:
        for voxel in range(start, stop):
            moved += _advance(pointers, voxel)
    return moved


@loop
def _number_peaks(pointers: np.ndarray) -> None:
    """Replace each pointer by minus the number of the peak that it leads to. The sign tells which are."""
    count = 0
    for voxel in range(len(pointers)):
        ahead = pointers[voxel]
        if ahead < 0:
            continue
        if pointers[at(ahead)] >= 0:  # seldom: a new peak, or a path that is not yet short
            end = ahead
            while pointers[at(end)] >= 0:
                if pointers[at(end)] == end:
                    count += 1
                    pointers[at(end)] = -count
                else:
                    end = pointers[at(end)]
            on_path = ahead
            while on_path != end:
                further, pointers[at(on_path)] = pointers[at(on_path)], pointers[at(end)]
                on_path = further
        pointers[voxel] = pointers[at(ahead)]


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
    spans, lines = parts(level.size), lines_of(level.shape, axes)
    best, labels = np.empty(level.size, np.uint8), np.empty(level.shape, index_type(level.size))
    pointers, per_length = labels.reshape(-1), tuple((min(spacing) / np.array(spacing)).astype(np.float32))
    run(_point_uphill, spans, nearest.reshape(3, -1), lines, per_length, level.reshape(-1), best, pointers)
    if not best.min():
        run(_stop_in_voids, spans, lines, best, pointers)
    if mask is not None:
        stopped = np.flatnonzero(~(mask & mask.reshape(-1)[labels]))
        pointers[stopped] = stopped
    _fence(labels, within)
    backward = False
    while sum(run(_shorten, spans, pointers, backward)) > level.size // 4:  # then few paths are left
        backward = not backward
    _number_peaks(pointers)
    run(np.negative, [(pointers[start:stop],) * 2 for start, stop in spans])
    return labels
