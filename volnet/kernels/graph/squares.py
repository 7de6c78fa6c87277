"""Squares of four edges. No labelling cuts just one of them, since the other three join its two voxels."""

import numpy as np

from volnet.kernels.graph.running import loop


@loop
def odd_sides(
    a: np.ndarray, a2: np.ndarray, b: np.ndarray, b2: np.ndarray, used: np.ndarray
) -> tuple[int, int]:
    """Over the `used` squares, the squared gaps above each one's weakest side, and below its strongest."""
    weak = strong = np.int64(0)
    for i in range(len(used)):
        low_a, high_a, low_b, high_b = min(a[i], a2[i]), max(a[i], a2[i]), min(b[i], b2[i]), max(b[i], b2[i])
        one, other = max(low_a, low_b), min(high_a, high_b)
        above = np.int32(min(one, other) - min(low_a, low_b)) * used[i]
        below = np.int32(max(high_a, high_b) - max(one, other)) * used[i]
        weak += np.int32(above * above)
        strong += np.int32(below * below)
    return int(weak), int(strong)
