"""Squares of four edges. No labelling cuts just one of them, since the other three join its two voxels."""

import numpy as np

from volnet.kernels.graph.running import at, loop

_PIECE = 2**15  # so many squared bytes sum to 31 bits, and narrow sums fill more lanes of a vector


@loop
def odd_sides(
    a: np.ndarray, a2: np.ndarray, b: np.ndarray, b2: np.ndarray, used: np.ndarray
) -> tuple[int, int]:
    """Over the `used` squares, the squared gaps above each one's weakest side, and below its strongest."""
    weak = strong = np.int64(0)
    for first in range(0, len(used), _PIECE):
        low = high = np.int32(0)
        for place in range(first, min(first + _PIECE, len(used))):
            i = at(place)
            low_a, high_a = min(a[i], a2[i]), max(a[i], a2[i])
            low_b, high_b = min(b[i], b2[i]), max(b[i], b2[i])
            one, other = max(low_a, low_b), min(high_a, high_b)
            above = np.uint8((min(one, other) - min(low_a, low_b)) * used[i])
            below = np.uint8((max(high_a, high_b) - max(one, other)) * used[i])
            low, high = np.int32(low + np.int32(above * above)), np.int32(high + np.int32(below * below))
        weak, strong = weak + low, strong + high
    return int(weak), int(strong)
