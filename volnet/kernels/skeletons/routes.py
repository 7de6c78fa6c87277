"""Bend the edges between nodes where a straight line would leave the object. Arrays are as in `bricks`."""

import numpy as np

from volnet.kernels.graph.running import loop, step
from volnet.kernels.skeletons.bricks import steps_in


@step
def _sees(codes: np.ndarray, strides: tuple[int, int], a: int, b: int) -> bool:
    """Whether the line between two voxels' centres passes only voxels of their label."""
    plane, row = strides
    dz, dy, dx = b // plane - a // plane, b % plane // row - a % plane // row, b % row - a % row
    # The times at which it crosses a face are whole numbers, so that it passes corners exactly.
    whole = max(abs(dz), 1) * max(abs(dy), 1) * max(abs(dx), 1)
    hz, hy, hx = _half_step(whole, dz), _half_step(whole, dy), _half_step(whole, dx)
    tz, ty, tx, voxel = hz, hy, hx, a
    while voxel != b:
        time = min(tz, ty, tx)
        z, y, x = tz == time, ty == time, tx == time
        voxel += z * np.sign(dz) * plane + y * np.sign(dy) * row + x * np.sign(dx)
        tz, ty, tx = tz + 2 * hz * z, ty + 2 * hy * y, tx + 2 * hx * x
        if codes[voxel] != codes[a]:
            return False
    return True


@step
def _half_step(whole: int, length: int) -> int:
    return whole // abs(length) if length else 2 * whole


@loop
def _route(
    codes: np.ndarray,
    nodes: np.ndarray,
    strides: tuple[int, int],
    steps: np.ndarray,
    pairs: np.ndarray,
    towards: np.ndarray,
    queue: np.ndarray,
    out: np.ndarray,
) -> int:
    """It gives the number of segments, even if `out` is too short."""
    count = 0
    for i in range(len(pairs)):
        a, b, done, reached = pairs[i, 0], pairs[i, 1], 0, 0
        if not _sees(codes, strides, a, b):  # search from b, breadth first, in the voxels of the two nodes
            queue[0], towards[b], reached = b, b, 1
            while towards[a] == 0:
                for offset in steps:
                    voxel = queue[done] + offset
                    if towards[voxel] == 0 and (nodes[voxel] == nodes[a] or nodes[voxel] == nodes[b]):
                        queue[reached], towards[voxel] = voxel, queue[done]
                        reached += 1
                done += 1
        while True:
            end = towards[a] if reached else b
            while end != b and _sees(codes, strides, a, towards[end]):
                end = towards[end]
            if count < len(out):
                out[count, 0], out[count, 1] = a, end
            count += 1
            a = end
            if a == b:
                break
        for voxel in queue[:reached]:
            towards[voxel] = 0
    return count


def route(codes: np.ndarray, nodes: np.ndarray, pairs: np.ndarray, brick_voxels: int) -> np.ndarray:
    """Straight segments that join each pair of voxels, whose nodes are the same or touch."""
    _, height, width = codes.shape
    given = codes.ravel(), nodes.ravel(), (height * width, width), steps_in(codes.shape), pairs
    scratch, room = (np.zeros(codes.size, np.int32), np.empty(2 * brick_voxels, np.int64)), 2 * len(pairs)
    while True:
        out = np.empty((room, 2), np.int64)
        if (room := _route(*given, *scratch, out)) <= len(out):
            return out[:room]
