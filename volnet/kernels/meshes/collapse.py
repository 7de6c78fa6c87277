r"""Simplify a mesh by collapsing edges, within a distance of given points.

The vertex that replaces an edge keeps the volume, and sweeps as little of it as it can (Lindstrom and Turk
1998). Each point belongs to a triangle that is near enough, and a collapse that would leave a point without
one is refused (Ciampalini et al. 1997). Rounds over the vertices take the place of a priority queue.

Half-edge `3 * f + k` of face `f` leads from its corner `k` to the next. A collapse leaves a fan:

      w1 --- w0 --- w5              w1 --- w0 --- w5
       | \   / \   / |               | \    |    / |
       |   u --- v   |      ->       |      u      |
       | /   \ /   \ |               | /    |    \ |
      w2 --- w3 --- w4              w2 --- w3 --- w4
"""

from typing import NamedTuple

import numpy as np

from volnet.kernels.graph.running import loop, step
from volnet.kernels.meshes.points import Point, at, cross, dot, minus, plus, put, squared, times

NONE = np.uint32(2**32 - 1)
_MOST_SPOKES = 24
_CENTRING = 0.003  # the weight of the pull to the fan's middle, which decides where the surface is flat
_SLIVER = 1e-5  # the least squared area of a triangle, as a share of what its sides could span
_FOLD = 0.6  # the greatest squared cosine between two triangles that face apart


class _Mesh(NamedTuple):
    positions: np.ndarray
    corners: np.ndarray  # the vertex at which each half-edge starts
    twins: np.ndarray
    leaving: np.ndarray  # a half-edge of each vertex that may move, or NONE
    refused: np.ndarray  # the half-edges whose collapse was tried since either end moved


class _Points(NamedTuple):
    """A linked list for each face."""

    positions: np.ndarray
    normals: np.ndarray
    first: np.ndarray
    following: np.ndarray
    moves: np.ndarray  # rows of a point and its next face, until a collapse is certain


class _Fan(NamedTuple):
    spokes: np.ndarray
    rim: np.ndarray
    normals: np.ndarray
    seen: np.ndarray  # the vertex at the end of each spoke


@step
def _next(h: int) -> int:
    return np.uint32(h - 2 if np.uint32(h) % np.uint32(3) == 2 else h + 1)  # type: ignore[return-value]


@step
def _previous(h: int) -> int:
    return np.uint32(h + 2 if np.uint32(h) % np.uint32(3) == 0 else h - 1)  # type: ignore[return-value]


@step
def _face(h: int) -> int:
    return np.uint32(h) // np.uint32(3)  # type: ignore[return-value]


@loop
def _link(mesh: _Mesh, points: _Points, owners: np.ndarray, others: np.ndarray) -> None:
    """Find each half-edge's twin, among the `others` that leave the vertex at its end."""
    corners, twins, leaving = mesh.corners, mesh.twins, mesh.leaving
    for h in range(len(corners)):
        start, end = corners[h], corners[_next(h)]
        g = leaving[end]
        while g != NONE and corners[_next(g)] != start:
            g = others[g]
        twins[h] = g
        if g != NONE:
            twins[g] = h
        others[h], leaving[start] = leaving[start], h
    for point in range(len(owners)):
        points.following[point], points.first[owners[point]] = points.first[owners[point]], point


@step
def _gather(mesh: _Mesh, fan: _Fan, h: int) -> int:
    """List the half-edges that will be spokes. It gives 0 if the collapse would pinch the surface."""
    count = 0
    for _ in range(2):
        spoke, last = mesh.twins[_previous(h)], _next(mesh.twins[h])
        while spoke != last:
            if count == _MOST_SPOKES:
                return 0
            fan.spokes[count], fan.seen[count] = spoke, mesh.corners[_next(spoke)]
            count += 1
            spoke = mesh.twins[_previous(spoke)]
        h = mesh.twins[h]
    repeats = 0
    for i in range(count):
        for j in range(i):
            repeats += fan.seen[i] == fan.seen[j]
    return 0 if repeats or count < 3 else count


@step
def _place(mesh: _Mesh, fan: _Fan, count: int, h: int, middle: Point) -> Point:
    """The new vertex, from the edge's middle. It notes the rim and the old normals in the fan."""
    centre = total = pull = row0 = row1 = row2 = (0.0, 0.0, 0.0)
    volume = 0.0
    for i in range(count + 2):
        e = fan.spokes[i] if i < count else h if i == count else mesh.twins[h]
        apex, w = at(mesh.positions, mesh.corners[e]), at(mesh.positions, mesh.corners[_next(e)])
        normal = cross(minus(w, apex), minus(at(mesh.positions, mesh.corners[_previous(e)]), apex))
        put(fan.rim, i, minus(w, middle))
        put(fan.normals, i, normal)
        height = dot(normal, minus(apex, middle))
        volume += height
        centre, total = plus(centre, minus(w, middle)), plus(total, normal)
        pull = plus(pull, times(normal, height))
        row0, row1 = plus(row0, times(normal, normal[0])), plus(row1, times(normal, normal[1]))
        row2 = plus(row2, times(normal, normal[2]))
    weight = _CENTRING * (row0[0] + row1[1] + row2[2])
    row0, row1 = plus(row0, (weight, 0.0, 0.0)), plus(row1, (0.0, weight, 0.0))
    row2, pull = plus(row2, (0.0, 0.0, weight)), plus(pull, times(centre, weight / count))
    # By Cramer's rule: the least squares, and the cheapest way from there to the right volume.
    a, b, c = cross(row1, row2), cross(row2, row0), cross(row0, row1)
    best = times((dot(a, pull), dot(b, pull), dot(c, pull)), 1 / dot(a, row0))
    way = dot(a, total), dot(b, total), dot(c, total)
    return plus(best, times(way, (volume - dot(best, total)) / dot(way, total)))


@step
def _is_sound(fan: _Fan, count: int, apex: Point) -> bool:
    """Whether no triangle turns over, folds or vanishes. The fan gets the new rim and normals."""
    for i in range(count):
        put(fan.rim, i, minus(at(fan.rim, i), apex))
    put(fan.rim, count, at(fan.rim, 0))
    before, sound = cross(at(fan.rim, count - 1), at(fan.rim, 0)), True
    for i in range(count):
        a, b = at(fan.rim, i), at(fan.rim, i + 1)
        normal = cross(a, b)
        area, bend = squared(normal), dot(normal, before)
        sound &= (dot(normal, at(fan.normals, i)) > 0) & (area > _SLIVER * (squared(a) + squared(b)) ** 2)
        sound &= -bend * abs(bend) < _FOLD * area * squared(before)
        put(fan.normals, i, normal)
        before = normal
    return sound


@step
def _to_segment(p: Point, end: Point) -> float:
    return squared(minus(p, times(end, min(max(dot(p, end) / squared(end), 0.0), 1.0))))


@step
def _is_near(fan: _Fan, i: int, p: Point, limit: float) -> bool:
    """Whether the squared distance to triangle `i` is within the limit. `p` counts from the fan's apex."""
    a, b, normal = at(fan.rim, i), at(fan.rim, i + 1), at(fan.normals, i)
    area = squared(normal)
    if dot(p, normal) ** 2 > limit * area:
        return False
    across = cross(normal, p)
    u, v = dot(b, across), -dot(a, across)  # the barycentric coordinates, times the area
    if min(u, v, area - u - v) >= 0:
        return True
    return min(_to_segment(p, a), _to_segment(p, b), _to_segment(minus(p, a), minus(b, a))) <= limit


@step
def _assign(points: _Points, fan: _Fan, count: int, apex: Point, error: float, reach: float) -> int:
    """Note a triangle for each point of the old faces, and give their number.

    It gives 0 if one has none, or if the apex stands out from them.
    """
    moved, nearest, least = 0, NONE, reach * reach
    for own in range(count + 2):
        point, i = points.first[_face(fan.spokes[own])], own if own < count else 0
        while point != NONE:
            p, tried = minus(at(points.positions, point), apex), 0
            while not _is_near(fan, i, p, error * error):
                tried += 1
                if tried == count:
                    return 0
                i += tried if tried & 1 else -tried  # to either side in turn
                i += count * ((i < 0) - (i >= count))
            if squared(p) < least:
                nearest, least = point, squared(p)
            points.moves[moved, 0], points.moves[moved, 1] = point, _face(fan.spokes[i])
            moved += 1
            point = points.following[point]
    if nearest == NONE:
        return 0
    normal = at(points.normals, nearest)
    height = dot(minus(apex, at(points.positions, nearest)), normal)
    return moved if height**2 <= error**2 * squared(normal) else 0


@step
def _collapse(mesh: _Mesh, points: _Points, fan: _Fan, h: int, error: float, reach: float) -> bool:
    corners, twins, g = mesh.corners, mesh.twins, mesh.twins[h]
    u, v = corners[h], corners[g]
    count = _gather(mesh, fan, h)
    if count == 0:
        return False
    middle = times(plus(at(mesh.positions, u), at(mesh.positions, v)), 0.5)
    apex = _place(mesh, fan, count, h, middle)
    if not _is_sound(fan, count, apex):
        return False
    fan.spokes[count], fan.spokes[count + 1], apex = h, g, plus(middle, apex)
    moved = _assign(points, fan, count, apex, error, reach)
    if moved == 0:
        return False

    for gone in (h, g):
        left, right = twins[_previous(gone)], twins[_next(gone)]
        twins[left], twins[right] = right, left
        if mesh.leaving[corners[right]] != NONE:
            mesh.leaving[corners[right]] = right
        corners[3 * _face(gone)] = points.first[_face(gone)] = NONE
    for spoke in fan.spokes[:count]:
        corners[spoke], points.first[_face(spoke)] = u, NONE
        mesh.refused[spoke] = mesh.refused[twins[spoke]] = False
    for i in range(moved):
        point, face = points.moves[i, 0], points.moves[i, 1]
        points.following[point], points.first[face] = points.first[face], point
    put(mesh.positions, u, apex)
    mesh.leaving[u], mesh.leaving[v] = fan.spokes[0], NONE
    return True


@step
def _shortest(mesh: _Mesh, u: int) -> int:
    """Of the vertex's edges that may yet collapse."""
    best, least, h = NONE, np.inf, mesh.leaving[u]
    while True:
        v = mesh.corners[_next(h)]
        length = squared(minus(at(mesh.positions, v), at(mesh.positions, u)))
        if (length < least) & (mesh.leaving[v] != NONE) & (not mesh.refused[h]):
            best, least = h, length
        h = mesh.twins[_previous(h)]
        if h == mesh.leaving[u]:
            return best  # type: ignore[return-value]


@loop
def _rounds(
    mesh: _Mesh, points: _Points, fan: _Fan, active: np.ndarray, moved: np.ndarray, error: float, reach: float
) -> None:
    """A vertex moves once in a round, so that the mesh coarsens evenly. It leaves with its last edge."""
    count, turn = len(active), 0
    while count:
        kept, turn = 0, turn + 1
        for u in active[:count]:
            h = NONE if mesh.leaving[u] == NONE else _shortest(mesh, u)
            if h == NONE:
                continue
            active[kept] = u
            kept += 1
            if moved[mesh.corners[_next(h)]] == turn:
                continue
            if _collapse(mesh, points, fan, h, error, reach):
                moved[u] = turn
            else:
                mesh.refused[h] = mesh.refused[mesh.twins[h]] = True
        count = kept


@loop
def _note_owners(points: _Points, owners: np.ndarray, corners: np.ndarray) -> int:
    """Close the gaps between the faces that are left, and give their number."""
    kept = 0
    for face in range(len(points.first)):
        if corners[3 * face] != NONE:
            for k in range(3):
                corners[3 * kept + k] = corners[3 * face + k]
            point = points.first[face]
            while point != NONE:
                owners[point], point = kept, points.following[point]
            kept += 1
    return kept


def simplify(
    positions: np.ndarray,
    faces: np.ndarray,
    fixed: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
    owners: np.ndarray,
    error: float,
    reach: float,
) -> np.ndarray:
    """The faces that are left. `positions`, `faces` and `owners`, which has each point's face, are changed.

    Every point stays within `error` of its face, and every moved vertex within `reach` of a point and
    within `error` of the nearest one's tangent plane. `fixed` says which vertices stay as they are, and must
    include those on an open border.
    """
    corners, spokes = faces.reshape(-1), _MOST_SPOKES + 2
    leaving, first = np.full(len(positions), NONE), np.full(len(faces), NONE)
    mesh = _Mesh(positions, corners, np.empty_like(corners), leaving, np.zeros(len(corners), bool))
    lists = _Points(points, normals, first, np.empty_like(owners), np.empty((len(owners), 2), np.uint32))
    numbers, vectors = np.empty((2, spokes), np.uint32), np.empty((2, spokes, 3))
    _link(mesh, lists, owners, np.empty_like(corners))
    leaving[fixed] = NONE
    fan, active = (
        _Fan(numbers[0], vectors[0], vectors[1], numbers[1]),
        np.arange(len(positions), dtype=np.uint32),
    )
    _rounds(mesh, lists, fan, active, np.zeros_like(active), error, reach)
    return faces[: _note_owners(lists, owners, corners)]
