"""The moments of each voxel's own object, in a separable window around the voxel.

They are those of the object's mask, filtered along x, y and z in turn. Only its own voxels need them, so the
work stays within its bounding box, and the last filter runs at those voxels alone.
"""

import numpy as np

from volnet.kernels.compiler import kernel

# Of the offsets along z, y and x: for the mass, three means, three squares and three products.
POWERS = (
    (0, 0, 0),
    *((1, 0, 0), (0, 1, 0), (0, 0, 1)),
    *((2, 0, 0), (0, 2, 0), (0, 0, 2)),
    *((1, 1, 0), (1, 0, 1), (0, 1, 1)),
)


@kernel(inline="always")
def _add(sums: np.ndarray, weight: float, values: np.ndarray) -> None:
    for x in range(len(sums)):
        sums[x] += weight * values[x]


@kernel
def object_moments(
    inside: np.ndarray, start: tuple[int, int, int], taps: tuple[np.ndarray, ...], out: np.ndarray
) -> None:
    """Fill `out[z, y, x, moment]` at the voxels of one object, whose mask `inside` lies at `start` there.

    `taps[axis][power, reach + d]` is the weight of a voxel for the one `d` after it.
    """
    (depth, height, width), (along_z, along_y, along_x) = inside.shape, taps
    reach_z, reach_y, reach_x = along_z.shape[1] // 2, along_y.shape[1] // 2, along_x.shape[1] // 2
    planes, row = np.zeros((depth, height, 3, 3, width), np.float32), np.empty((3, width), np.float32)
    for z, y in np.ndindex(depth, height):
        row[:], is_empty = 0, True
        for x in range(width):
            if inside[z, y, x]:
                first, is_empty = max(x - reach_x, 0), False
                for of_x in range(3):
                    _add(
                        row[of_x, first : x + reach_x + 1],
                        np.float32(1),
                        along_x[of_x, reach_x + first - x :],
                    )
        if is_empty:
            continue
        for other in range(max(y - reach_y, 0), min(y + reach_y + 1, height)):
            for of_y in range(3):
                for of_x in range(3 - of_y):
                    _add(planes[z, other, of_y, of_x], along_y[of_y, reach_y + other - y], row[of_x])
    for z, y, x in np.ndindex(depth, height, width):
        if inside[z, y, x]:
            sums = out[start[0] + z, start[1] + y, start[2] + x]
            for other in range(max(z - reach_z, 0), min(z + reach_z + 1, depth)):
                for moment, (of_z, of_y, of_x) in enumerate(POWERS):
                    sums[moment] += along_z[of_z, reach_z + z - other] * planes[other, y, of_y, of_x, x]
