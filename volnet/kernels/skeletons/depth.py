"""Each voxel's distance to the nearest of another label, up to a limit (Saito and Toriwaki 1994).

Squared distances are found along one axis after the other. Trying every step up to the limit takes more
operations than a lower envelope of parabolas, but whole rows do it at once, in vector instructions.
"""

import numpy as np

from volnet.geometry import Box, Spacing
from volnet.kernels.graph.running import loop, step


@step
def _lower(out: np.ndarray, own: np.ndarray, other: np.ndarray, beyond: np.ndarray, cost: float) -> int:
    """It says how many voxels a longer step could still improve."""
    open_ = np.int32(0)
    for x in range(len(out)):
        known, further = out[x], beyond[x]
        offer = cost + (further if own[x] == other[x] else np.float32(0))
        out[x] = offer if offer < known else known
        open_ = np.int32(open_ + np.int32(known > cost))
    return open_  # type: ignore[return-value]


@loop
def _sweep(
    codes: np.ndarray, source: np.ndarray, axis: int, start: int, size: float, out: np.ndarray
) -> None:
    """`out` starts as the part of `source` from `start` along the axis."""
    width = out.shape[2]
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            z, y, x = i + start * (axis == 0), j + start * (axis == 1), start * (axis == 2)
            for k in range(1, codes.shape[axis]):
                cost, open_ = np.float32((k * size) ** 2), 0
                for shift in (-k, k):
                    u, v, w = z + shift * (axis == 0), y + shift * (axis == 1), x + shift * (axis == 2)
                    a, b = max(-w, 0), min(codes.shape[2] - w, width)
                    if 0 <= u < codes.shape[0] and 0 <= v < codes.shape[1] and a < b:
                        own, other = codes[z, y, x + a : x + b], codes[u, v, w + a : w + b]
                        open_ += _lower(out[i, j, a:b], own, other, source[u, v, w + a : w + b], cost)
                if open_ == 0:
                    break


def depth(codes: np.ndarray, core: Box, voxel_size: Spacing, limit: float) -> np.ndarray:
    """In `core`, from centre to centre, and 0 for label 0. The array's faces are no boundary."""
    found = (codes != 0) * np.float32(limit**2)
    for axis, part in enumerate(core.slices):
        index = (*[slice(None)] * axis, part)
        _sweep(codes, found, axis, part.start, voxel_size[axis], nearer := found[index].copy())
        codes, found = np.ascontiguousarray(codes[index]), nearer
    return np.sqrt(found, out=found)
