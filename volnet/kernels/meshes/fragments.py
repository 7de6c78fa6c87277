"""Take a fragment out of a mesh, and weld fragments into one."""

import numpy as np

from volnet.geometry import Box, Triple
from volnet.kernels.graph.running import loop
from volnet.kernels.meshes.points import at, plus, put


@loop
def _renumber(corners: np.ndarray, numbers: np.ndarray, used: np.ndarray, users: np.ndarray) -> int:
    count = 0
    for h in range(len(corners)):
        vertex = corners[h]
        known = numbers[vertex]
        used[count], users[count] = vertex, h // 3  # written over, unless the vertex is new
        count += known == 0
        numbers[vertex] = known + count * (known == 0)
        corners[h] = numbers[vertex] - 1
    return count


def trim(faces: np.ndarray, vertices: int) -> tuple[np.ndarray, np.ndarray]:
    """Number the vertices of `faces` anew, in order of use. It gives the old number and a face of each."""
    used, users = np.empty(vertices + 1, np.intp), np.empty(vertices + 1, np.uint32)
    count = _renumber(faces.reshape(-1), np.zeros(vertices, np.uint32), used, users)
    return used[:count], users[:count]


@loop
def _mark(vertices: np.ndarray, start: Triple, stop: Triple, marks: np.ndarray) -> None:
    for v in range(len(vertices)):
        z, y, x = at(vertices, v)
        low, high = (z == start[0]) | (y == start[1]) | (x == start[2]), (z == stop[0]) | (y == stop[1])
        marks[v] = low | high | (x == stop[2])


def on_faces(vertices: np.ndarray, box: Box) -> np.ndarray:
    """Which vertices lie in one of the planes that bound the box."""
    _mark(vertices, box.start, box.stop, marks := np.empty(len(vertices), bool))
    return marks


@loop
def _weld(
    vertices: np.ndarray,
    corners: np.ndarray,
    ends: np.ndarray,
    shifts: np.ndarray,
    numbers: np.ndarray,
    positions: np.ndarray,
    out: np.ndarray,
) -> int:
    count = 0
    for part in range(len(shifts)):
        for v in range(ends[0, part], ends[0, part + 1]):
            if numbers[v] == v:
                put(positions, count, plus(at(vertices, v), at(shifts, part)))
                numbers[v] = count
                count += 1
            else:
                numbers[v] = numbers[numbers[v]]
        own = numbers[ends[0, part] :]
        for h in range(np.uint64(3 * ends[1, part]), np.uint64(3 * ends[1, part + 1])):
            out[h] = own[corners[h]]
    return count


def weld(
    vertices: np.ndarray, faces: np.ndarray, ends: np.ndarray, shifts: np.ndarray, numbers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The vertices and faces of several fragments as one mesh, with each moved by its shift.

    `ends` has two rows: where each fragment's vertices and faces begin, and then their number. `numbers`
    comes with the first vertex that each is the same as, and leaves with its number in the mesh.
    """
    positions, out = np.empty(vertices.shape), np.empty_like(faces)
    count = _weld(vertices, faces.reshape(-1), ends, shifts, numbers, positions, out.reshape(-1))
    return positions[:count], out
