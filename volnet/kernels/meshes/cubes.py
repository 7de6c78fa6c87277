"""Marching cubes for all labels in one pass.

Each vertex lies on the line between the centres of a voxel inside and one outside. So it stands for a voxel's
face, and has the four neighbours that this face has.
"""

from typing import NamedTuple

import numpy as np

from volnet.geometry import Box, Triple
from volnet.kernels.graph.running import loop, step
from volnet.kernels.meshes import cases
from volnet.kernels.meshes.points import put

_SIDE_BITS = 8  # a cube is packed as label, z, y, x and case
_SIDE, _LABEL_SHIFT = 2**_SIDE_BITS - 1, 3 * _SIDE_BITS + 8
# The lines of two planes of voxels are kept in a ring, four slots to a voxel.
_RECENT = 2 ** (2 * _SIDE_BITS + 3)
_EDGE_PLACES = np.array(
    [
        ((low >> 2 << _SIDE_BITS | low >> 1 & 1) << _SIDE_BITS | low & 1) << 2 | axis
        for low, axis in cases.EDGES
    ]
)


class Surface(NamedTuple):
    """A closed surface, of which `faces` has only the part in the core.

    A vertex lies on the line from the voxel `lines[i, :3]` to the next along the axis `lines[i, 3]`.
    `outwards` is 1 if that leads out of the object, and else -1. Over all cores, `volume` adds up to the
    number of voxels.
    """

    lines: np.ndarray
    outwards: np.ndarray
    neighbours: np.ndarray
    faces: np.ndarray
    volume: int


@loop
def _list_cubes(codes: np.ndarray, found: np.ndarray) -> int:
    """It gives their number, even if `found` is too short."""
    count = 0
    for z in range(codes.shape[0] - 1):
        for y in range(codes.shape[1] - 1):
            a, b, c, d = codes[z, y], codes[z, y + 1], codes[z + 1, y], codes[z + 1, y + 1]
            for x in range(len(a) - 1):
                corners = a[x], a[x + 1], b[x], b[x + 1], c[x], c[x + 1], d[x], d[x + 1]
                label, case = corners[0], _case(corners, corners[0])
                left = 255 ^ case
                while case != 255:
                    if count < len(found):
                        place = (z << _SIDE_BITS | y) << _SIDE_BITS | x
                        found[count] = np.int64(label) << _LABEL_SHIFT | place << 8 | case
                    count += label != 0
                    if left == 0:
                        break
                    for corner in range(8):
                        label = corners[corner] if left >> corner & 1 else label
                    case = _case(corners, label)
                    left ^= case
    return count


@step
def _case(corners: tuple[int, ...], label: int) -> int:
    case = 0
    for corner in range(8):
        case |= (corners[corner] == label) << corner
    return case


@loop
def _sort_by_label(found: np.ndarray, ends: np.ndarray, cubes: np.ndarray) -> None:
    for cube in found:
        ends[cube >> _LABEL_SHIFT] += 1
    start = 0
    for label in range(len(ends)):
        ends[label], start = start, start + ends[label]
    for cube in found:
        cubes[ends[cube >> _LABEL_SHIFT]] = cube
        ends[cube >> _LABEL_SHIFT] += 1


def cut_cubes(codes: np.ndarray, labels: int) -> list[np.ndarray]:
    """For each label from 1 to `labels`, the cubes that its surface cuts.

    `codes` has a rim of zeros, and at most 255 voxels on a side.
    """
    found = np.empty(codes.size // 2, np.int64)
    if (count := _list_cubes(codes, found)) > len(found):
        _list_cubes(codes, found := np.empty(count, np.int64))
    ends, cubes = np.zeros(labels + 1, np.int64), np.empty(count, np.int64)
    _sort_by_label(found[:count], ends, cubes)
    return np.split(cubes, ends[:-1])[1:]


@step
def _in_core(cube: int, start: Triple, stop: Triple) -> tuple[int, int, int, bool]:
    z, y, x = cube >> 8 + 2 * _SIDE_BITS & _SIDE, cube >> 8 + _SIDE_BITS & _SIDE, cube >> 8 & _SIDE
    inside = (start[0] <= z) & (z < stop[0]) & (start[1] <= y) & (y < stop[1])
    return z, y, x, inside & (start[2] <= x) & (x < stop[2])


@loop
def _count(cubes: np.ndarray, table: np.ndarray, start: Triple, stop: Triple) -> tuple[int, int]:
    sides = corners = 0
    for cube in cubes:
        sides += table[cube & 255, 0, 0]
        corners += table[cube & 255, 1, 0] * _in_core(cube, start, stop)[3]
    return sides // 8, corners // 3


@loop
def _march(
    cubes: np.ndarray,
    table: np.ndarray,
    start: Triple,
    stop: Triple,
    left: int,
    recent: np.ndarray,
    lines: np.ndarray,
    outwards: np.ndarray,
    neighbours: np.ndarray,
    corners: np.ndarray,
) -> int:
    """Of the four cubes around a line, the first makes its vertex, and the others find that in `recent`.

    Most cubes have four sides and two triangles. So many are written whatever the case, which spares the
    processor wrong guesses, and what was too much is written over. The arrays have room for that.
    """
    vertex = corner = volume = np.uint64(0)
    for cube in cubes:
        z, y, x, in_core = _in_core(cube, start, stop)
        case, place = cube & 255, cube >> 8 << 2
        for axis in range(3):
            outward = (case >> 7 - (4 >> axis) & 1) - (case >> 7)
            recent[_slot(place, 4 * axis)] = vertex
            put(lines, vertex, (z + (axis != 0), y + (axis != 1), x + (axis != 2)))
            lines[vertex, 3], outwards[vertex] = axis, outward
            vertex += np.uint64(outward != 0)
        volume += np.uint64(outward * (left + x) * in_core)
        if len(neighbours):
            for i in range(1, table[case, 0, 0], 2):
                edge, following = table[case, 0, i], table[case, 0, i + 1]
                neighbours[recent[_slot(place, edge)], edge & 3] = recent[_slot(place, following)]
        count = table[case, 1, 0] * in_core
        for i in range(6):
            corners[corner + np.uint64(i)] = recent[_slot(place, table[case, 1, i + 1])]
        for i in range(6, count):
            corners[corner + np.uint64(i)] = recent[_slot(place, table[case, 1, i + 1])]
        corner += np.uint64(count)
    return np.int64(volume)  # type: ignore[return-value]


@step
def _slot(place: int, edge: int) -> int:
    return np.uint64(place + _EDGE_PLACES[edge] & _RECENT - 1)  # type: ignore[return-value]


def march(cubes: np.ndarray, box: Box, core: Box, *, linked: bool) -> Surface | None:
    """The surface in one label's cubes, unless none is in the core. It has `neighbours` if it is `linked`.

    `box` is where the codes lie. `core` has the first corner of each of its cubes, counted from the box.
    """
    given = cubes, cases.table(), core.start, core.stop
    count, face_count = _count(*given)
    if face_count == 0:
        return None
    lines, outwards = np.empty((count + 1, 4), np.uint8), np.empty(count + 1, np.int8)
    neighbours, faces = np.empty((count * linked, 4), np.uint32), np.empty((face_count + 2, 3), np.uint32)
    recent = np.empty(_RECENT, np.uint32)
    volume = _march(*given, box.start[2], recent, lines, outwards, neighbours, faces.reshape(-1))
    return Surface(lines[:count], outwards[:count], neighbours, faces[:face_count], volume)
