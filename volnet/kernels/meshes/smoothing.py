"""Smooth a surface of marching cubes, and keep its volume.

A vertex only slides along its line, so each voxel's centre stays on its side of the surface (as in Gibson
1998), and nothing thin collapses. Laplacian smoothing shrinks, so the local mean of what it took is given
back (as in Vollmer, Mencl and Müller 1999). A vertex depends on those up to `2 * rounds + 1` edges away.
"""

import numpy as np

from volnet.kernels.graph.running import loop
from volnet.kernels.meshes.cubes import Surface
from volnet.kernels.meshes.points import at, cross, dot, minus, plus, put, squared, times

_MARGIN = 0.05  # of a line, at each end, so that no triangle vanishes
_RATE = 0.8
_GRAZING = 0.1  # a line whose squared cosine with the normal is less moves its vertex less
# Marching cubes bevels the edges of voxels. Moving a face so far out for each convex edge makes up for it:
# one voxel becomes an octahedron of volume 0.97, and a row of voxels a prism of section 0.98.
_BEVEL = 0.1
_VOLUME_TOLERANCE = 0.005


@loop
def _smooth(
    lines: np.ndarray,
    outwards: np.ndarray,
    neighbours: np.ndarray,
    rounds: int,
    positions: np.ndarray,
    owed: np.ndarray,
    spare: np.ndarray,
) -> None:
    """`owed` is how far outwards each vertex would have to go to enclose its voxel."""
    for v in range(len(lines)):
        put(positions, v, at(lines, v))
        positions[v, lines[v, 3]] += 0.5
    if rounds == 0:
        return
    for v in range(len(lines)):
        axis, drop = lines[v, 3], 0.0
        for k in range(4):
            drop += positions[v, axis] - positions[neighbours[v, k], axis]
        owed[v] = _BEVEL * 2 * drop * outwards[v]
    for _ in range(rounds):
        for v in range(len(lines)):
            a, b = at(positions, neighbours[v, 0]), at(positions, neighbours[v, 1])
            c, d = at(positions, neighbours[v, 2]), at(positions, neighbours[v, 3])
            normal, axis = cross(minus(a, c), minus(b, d)), lines[v, 3]
            height = dot(normal, minus(times(plus(plus(a, b), plus(c, d)), 0.25), at(positions, v)))
            along = normal[0] * (axis == 0) + normal[1] * (axis == 1) + normal[2] * (axis == 2)
            spare[v] = _RATE * height * along / max(along * along, _GRAZING * squared(normal), 1e-12)
        for v in range(len(lines)):
            axis = lines[v, 3]
            before, low = positions[v, axis], lines[v, axis]
            positions[v, axis] = min(max(before + spare[v], low + _MARGIN), low + 1 - _MARGIN)
            owed[v] -= (positions[v, axis] - before) * outwards[v]
    for _ in range(rounds):
        for v in range(len(lines)):
            around = owed[neighbours[v, 0]] + owed[neighbours[v, 1]] + owed[neighbours[v, 2]]
            spare[v] = 0.2 * (owed[v] + around + owed[neighbours[v, 3]])
        owed, spare = spare, owed
    for v in range(len(lines)):
        axis = lines[v, 3]
        moved, low = positions[v, axis] + owed[v] * outwards[v], lines[v, axis]
        positions[v, axis] = min(max(moved, low + _MARGIN), low + 1 - _MARGIN)


def smooth(surface: Surface, rounds: int) -> np.ndarray:
    """The vertices, in voxels from the first voxel's centre."""
    positions, scratch = np.empty((len(surface.lines), 3)), np.empty((2, len(surface.lines)))
    _smooth(surface.lines, surface.outwards, surface.neighbours, rounds, positions, *scratch)
    return positions


@loop
def _volume(positions: np.ndarray, faces: np.ndarray, gradient: np.ndarray) -> float:
    """Six times the volume. Its gradient is added to `gradient`, unless that is empty."""
    volume, origin = 0.0, at(positions, 0)
    for f in range(len(faces)):
        a = at(positions, faces[f, 0])
        normal = cross(minus(at(positions, faces[f, 1]), a), minus(at(positions, faces[f, 2]), a))
        volume += dot(normal, minus(a, origin))
        for k in range(3 * (len(gradient) > 0)):
            put(gradient, faces[f, k], plus(at(gradient, faces[f, k]), normal))
    return volume


def vertex_normals(positions: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Each as long as twice the area around its vertex, which makes them the gradient of `_volume`."""
    _volume(positions, faces, normals := np.zeros_like(positions))
    return normals


def restore_volume(positions: np.ndarray, faces: np.ndarray, volume: float) -> None:
    """Move a closed surface along its normals, by Newton's method. Only small or thin objects need it."""
    for _ in range(20):
        lacking = 6 * volume - _volume(positions, faces, positions[:0])
        if abs(lacking) <= 6 * volume * _VOLUME_TOLERANCE:
            return
        gradient = vertex_normals(positions, faces)
        sizes = np.linalg.norm(gradient, axis=1, keepdims=True) + 1e-30
        positions += gradient / sizes * (lacking / sizes.sum())
