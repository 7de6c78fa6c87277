"""A graph that stands for the voxels of a cell, with a few dozen times fewer nodes.

The cell is cut into bricks. A node is a connected piece of one label in one brick, and lies at its deepest
voxel. Voxels are connected through faces, edges and corners, and so the graph has the pieces that they have.
Arrays have a rim of label 0, and voxels are flat indices into them.
"""

import numpy as np

from volnet.geometry import Triple
from volnet.kernels.graph.running import loop, step

_MIX = np.uint64(0x9E3779B97F4A7C15)
_RECENT_BITS = 16


@loop
def _fill(
    codes: np.ndarray,
    depths: np.ndarray,
    brick: Triple,
    nodes: np.ndarray,
    places: np.ndarray,
    queue: np.ndarray,
) -> int:
    depth, height, width = codes.shape
    count = 0
    for z0 in range(1, depth - 1, brick[0]):
        for y0 in range(1, height - 1, brick[1]):
            for x0 in range(1, width - 1, brick[2]):
                low = z0, y0, x0
                high = (
                    min(z0 + brick[0], depth - 1),
                    min(y0 + brick[1], height - 1),
                    min(x0 + brick[2], width - 1),
                )
                for z in range(z0, high[0]):
                    for y in range(y0, high[1]):
                        for x in range(x0, high[2]):
                            if codes[z, y, x] != 0 and nodes[z, y, x] < 0:
                                found = _flood(codes, nodes, (z, y, x), low, high, count, queue)
                                u, v, w = _deepest(depths, queue[:found], low, high)
                                places[count] = (u * height + v) * width + w
                                count += 1
    return count


@step
def _flood(
    codes: np.ndarray,
    nodes: np.ndarray,
    seed: Triple,
    low: Triple,
    high: Triple,
    node: int,
    queue: np.ndarray,
) -> int:
    """List a piece's voxels in `queue`, and give their number."""
    label, done, count = codes[seed], 0, 1
    nodes[seed] = node
    queue[0, 0], queue[0, 1], queue[0, 2] = seed
    while done < count < (high[0] - low[0]) * (high[1] - low[1]) * (high[2] - low[2]):
        z, y, x = queue[done, 0], queue[done, 1], queue[done, 2]
        done += 1
        for u in range(max(z - 1, low[0]), min(z + 2, high[0])):
            for v in range(max(y - 1, low[1]), min(y + 2, high[1])):
                for w in range(max(x - 1, low[2]), min(x + 2, high[2])):
                    place = np.uint64(u), np.uint64(v), np.uint64(w)
                    if (codes[place] == label) & (nodes[place] < 0):
                        nodes[place] = node
                        queue[count, 0], queue[count, 1], queue[count, 2] = u, v, w
                        count += 1
    return count


@step
def _deepest(depths: np.ndarray, voxels: np.ndarray, low: Triple, high: Triple) -> Triple:
    """Among equals, the nearest to the brick's middle."""
    best, most, least = low, np.float32(-1), 0
    for i in range(len(voxels)):
        voxel = voxels[i, 0], voxels[i, 1], voxels[i, 2]
        if depths[voxel] >= most:
            off = 0
            for axis in range(3):
                off += (2 * voxel[axis] + 1 - low[axis] - high[axis]) ** 2
            if depths[voxel] > most or off < least:
                best, most, least = voxel, depths[voxel], off
    return best


def find_nodes(codes: np.ndarray, depths: np.ndarray, brick: Triple) -> tuple[np.ndarray, np.ndarray]:
    """Each voxel's node or -1, and each node's voxel."""
    nodes, places = np.full(codes.shape, -1, np.int32), np.empty(codes.size, np.int32)
    count = _fill(codes, depths, brick, nodes, places, np.empty((np.prod(brick), 3), np.int64))
    return nodes, places[:count].astype(np.int64)


def steps_in(shape: tuple[int, ...]) -> np.ndarray:
    """From a flat index to those of its 26 neighbours, in rising order."""
    return np.delete((np.argwhere(np.ones((3, 3, 3))) - 1) @ (shape[1] * shape[2], shape[2], 1), 13)


@loop
def _list_edges(
    codes: np.ndarray, nodes: np.ndarray, steps: np.ndarray, recent: np.ndarray, edges: np.ndarray
) -> int:
    """It gives their number, even if `edges` is too short. Repeats are harmless, and `recent` spares most."""
    count = 0
    for voxel in range(len(codes)):
        label, a = codes[voxel], nodes[voxel]
        if label == 0:
            continue
        # After a voxel of the same node, only the neighbours one further along x are new.
        for i in range(0, 13, 3 if nodes[np.uint64(voxel - 1)] == a else 1):
            other = np.uint64(voxel + steps[i])
            b = nodes[other]
            if (codes[other] == label) & (b != a):
                key = np.uint64(min(a, b)) << np.uint64(32) | np.uint64(max(a, b))
                slot = key * _MIX >> np.uint64(64 - _RECENT_BITS)
                if recent[slot] != key:
                    recent[slot] = key
                    if count < len(edges):
                        edges[count, 0], edges[count, 1] = a, b
                    count += 1
    return count


def find_edges(codes: np.ndarray, nodes: np.ndarray, count: int) -> np.ndarray:
    """The pairs among `count` nodes whose voxels touch."""
    room, flat = 16 * count, (codes.ravel(), nodes.ravel(), steps_in(codes.shape)[13:])
    while True:
        edges = np.empty((room, 2), np.int32)
        if (room := _list_edges(*flat, np.zeros(2**_RECENT_BITS, np.uint64), edges)) <= len(edges):
            return edges[:room]


@loop
def _mark_peaks(codes: np.ndarray, depths: np.ndarray, reach: np.ndarray, peaks: np.ndarray) -> None:
    for y in range(codes.shape[0]):
        for x in range(codes.shape[1]):
            peaks[y, x] = (
                codes[y, x] != 0
                and _is_peak(codes, depths, y, x, 1, 1)
                and _is_peak(codes, depths, y, x, reach[0, y, x], reach[1, y, x])
            )


@step
def _is_peak(codes: np.ndarray, depths: np.ndarray, y: int, x: int, dy: int, dx: int) -> bool:
    """Ties are broken by a hash, which spreads the peaks over a plateau."""
    own = depths[y, x], np.uint64(y << 16 | x) * _MIX
    for v in range(max(y - dy, 0), min(y + dy + 1, codes.shape[0])):
        for w in range(max(x - dx, 0), min(x + dx + 1, codes.shape[1])):
            if codes[v, w] == codes[y, x] and (depths[v, w], np.uint64(v << 16 | w) * _MIX) > own:
                return False
    return True


def find_peaks(codes: np.ndarray, depths: np.ndarray, sizes: np.ndarray, exact: float) -> np.ndarray:
    """In a plane, the voxels that are the deepest within their own ball. Each piece has one at least.

    `sizes` are those of its voxels, and depths beyond `exact` are estimates.
    """
    reach = np.multiply.outer(0.7 / sizes, np.minimum(depths, exact)).astype(np.int64).clip(1)
    peaks = np.empty(codes.shape, bool)
    _mark_peaks(np.ascontiguousarray(codes), np.ascontiguousarray(depths), reach, peaks)
    return peaks
