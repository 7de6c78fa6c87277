"""Finish the trees that TEASAR leaves: root them at their thickest, shorten their tips, and smooth them."""

import numpy as np

from volnet.kernels.graph.running import loop, step
from volnet.kernels.skeletons.teasar import ROOT, UNUSED, squared_distance

# A path ends in the furthest corner of a tip. Where the radius grows faster than this along it, it is still
# on its way to the centre line.
_STEEP = 0.4
_ROUNDS = 3


@loop
def _number(parents: np.ndarray, order: np.ndarray, numbers: np.ndarray) -> int:
    """List the nodes in use with each after its parent, and give their number."""
    count = 0
    for first in range(len(parents)):
        if parents[first] == UNUSED:
            continue
        node, before = first, count
        while node != ROOT and numbers[node] < 0:
            node, count = parents[node], count + 1
        node = first
        for number in range(count - 1, before - 1, -1):
            order[number], numbers[node] = node, number
            node = parents[node]
    return count


@loop
def _reroot(
    parents: np.ndarray, radii: np.ndarray, order: np.ndarray, roots: np.ndarray, best: np.ndarray
) -> None:
    for node in order:
        root = roots[node] = node if parents[node] == ROOT else roots[parents[node]]
        if root == node or radii[node] > radii[best[root]]:
            best[root] = node
    for root in order:
        if roots[root] == root:
            node, above = best[root], ROOT
            while node != ROOT:
                below, parents[node] = parents[node], above
                node, above = below, node


@step
def _is_steep(parents: np.ndarray, places: np.ndarray, radii: np.ndarray, tip: int, most: float) -> bool:
    """On the way to the next two nodes, or to any whose ball holds the tip. No radius exceeds `most`."""
    node, steps = parents[tip], 0
    while node != ROOT:
        distance = np.sqrt(squared_distance(places, tip, places, node))
        if steps >= 2 and distance > most:
            break
        if (steps < 2 or distance <= radii[node]) and radii[node] - radii[tip] > _STEEP * distance:
            return True
        node, steps = parents[node], steps + 1
    return False


@loop
def _shorten(
    parents: np.ndarray, places: np.ndarray, radii: np.ndarray, children: np.ndarray, most: float
) -> None:
    for node in range(len(parents)):
        while children[node] == 0 and parents[node] >= 0 and _is_steep(parents, places, radii, node, most):
            parent = parents[node]
            children[parent] -= 1
            parents[node], node = UNUSED, parent


@step
def _is_inside(places: np.ndarray, moved: np.ndarray, free: np.ndarray, a: int, b: int) -> bool:
    """Whether the moved edge lies in the two balls of radius `free` around where its ends were."""
    if min(free[a], free[b]) <= 0 or squared_distance(moved, a, places, a) >= free[a] ** 2:
        return False
    share, to_a, to_b = free[a] / (free[a] + free[b]), 0.0, 0.0
    for axis in range(3):
        between = moved[a, axis] + share * (moved[b, axis] - moved[a, axis])
        to_a, to_b = to_a + (between - places[a, axis]) ** 2, to_b + (between - places[b, axis]) ** 2
    return to_a < free[a] ** 2 and to_b < free[b] ** 2


@loop
def _smooth(
    parents: np.ndarray, children: np.ndarray, places: np.ndarray, free: np.ndarray, moved: np.ndarray
) -> None:
    for _ in range(_ROUNDS):
        for child in range(len(parents)):
            node = parents[child]
            if node < 0 or parents[node] < 0 or children[node] != 1:
                continue
            parent, before = parents[node], (moved[node, 0], moved[node, 1], moved[node, 2])
            for axis in range(3):
                moved[node, axis] = (2 * before[axis] + moved[parent, axis] + moved[child, axis]) / 4
            if not (
                _is_inside(places, moved, free, node, parent) and _is_inside(places, moved, free, node, child)
            ):
                moved[node, 0], moved[node, 1], moved[node, 2] = before


def _ordered(parents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    order, numbers = np.full((2, len(parents)), -1, np.int32)
    return order[: _number(parents, order, numbers)], numbers


def finish(
    parents: np.ndarray, places: np.ndarray, radii: np.ndarray, free: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Vertices, edges from parents to later children, and radii. A ball of radius `free` is inside."""
    _reroot(parents, radii, _ordered(parents)[0], np.empty_like(parents), np.empty_like(parents))
    children = np.bincount(parents[parents >= 0], minlength=len(parents))
    _shorten(parents, places, radii, children, radii.max())
    _smooth(parents, children, places, free, moved := places.copy())
    order, numbers = _ordered(parents)
    below = order[parents[order] >= 0]
    return moved[order], np.column_stack([numbers[parents[below]], numbers[below]]), radii[order]
