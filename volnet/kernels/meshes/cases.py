"""The table of marching cubes (Lorensen and Cline 1987), derived from its rule.

A cube's corners are eight voxels' centres, numbered `4z + 2y + x`. Bit `i` of its case says that corner `i`
is inside. The surface cuts each edge that has one end inside. Corners that meet only across a diagonal stay
apart, in both cubes that share the face, so the surface has no holes, and two triangles at every edge.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np

BITS = (4, 2, 1)  # of a corner's number, along z, y and x
# Edge `4 * axis + k` is the kth on a way around the axis. The first ends at corner 7.
EDGES = [
    (u * BITS[axis - 2] + v * BITS[axis - 1], axis)
    for axis in range(3)
    for u, v in ((1, 1), (0, 1), (0, 0), (1, 0))
]
_EDGE_OF = {frozenset((low, low + BITS[axis])): edge for edge, (low, axis) in enumerate(EDGES)}
_MIDDLES = [[bool(low & bit) + (bit == BITS[axis]) / 2 for bit in BITS] for low, axis in EDGES]


def _successors(case: int) -> dict[int, int]:
    """For each cut edge, the next on the way around its polygon, anticlockwise from outside."""
    found = {}
    for axis in range(3):
        u, v, w = BITS[axis - 2], BITS[axis - 1], BITS[axis]
        for face in ((0, v, u + v, u), (w, w + u, w + u + v, w + v)):
            inside = [case >> corner & 1 for corner in face]
            for last in range(4):
                if inside[last] and not inside[last - 3]:
                    first = last
                    while inside[first - 1]:
                        first -= 1
                    entering, leaving = (face[first - 1], face[first]), (face[last], face[last - 3])
                    found[_EDGE_OF[frozenset(entering)]] = _EDGE_OF[frozenset(leaving)]
    return found


def _triangles(polygon: Sequence[int]) -> tuple[float, list[int]]:
    """Those with the shortest diagonals. None may lie in a face, where the next cube could have it too."""
    if len(polygon) < 3:
        return 0, []
    ways = []
    for apex in range(1, len(polygon) - 1):
        length, corners = 0.0, [polygon[0], polygon[apex], polygon[-1]]
        for side in (polygon[: apex + 1], polygon[apex:]):
            if len(side) > 2:
                a, b = _MIDDLES[side[0]], _MIDDLES[side[-1]]
                in_face = any(p == q != 0.5 for p, q in zip(a, b, strict=True))
                more, others = _triangles(side)
                length, corners = length + more + (math.inf if in_face else math.dist(a, b)), corners + others
        ways.append((round(length, 9), corners))
    return min(ways)


@functools.cache
def table() -> np.ndarray:
    """For each case, the edges of the polygons' sides and of the triangles' corners, after their number."""
    rows = np.zeros((256, 2, 32), np.uint8)
    for case, row in enumerate(rows):
        following, corners = _successors(case), []
        sides = [edge for side in following.items() for edge in side]
        while following:
            polygon = [min(following)]
            while (edge := following.pop(polygon[-1])) != polygon[0]:
                polygon.append(edge)
            corners += _triangles(polygon)[1]
        for stored, edges in zip(row, (sides, corners), strict=True):
            stored[: len(edges) + 1] = len(edges), *edges
    return rows
