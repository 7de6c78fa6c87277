"""Read a volume at given coordinates. The kernels are serial, so a background thread may call them."""

import numpy as np

from volnet.kernels.compiler import kernel


@kernel
def interpolate(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A `(c, z, y, x)` image at `(3, n)` points, trilinearly. Each point's eight neighbours must exist."""
    values = np.empty((image.shape[0], points.shape[1]), np.float32)
    for c in range(image.shape[0]):
        for i in range(points.shape[1]):
            z, y, x = int(points[0, i]), int(points[1, i]), int(points[2, i])
            dz, dy, dx = points[0, i] - z, points[1, i] - y, points[2, i] - x
            near, far = image[c, z], image[c, z + 1]
            values[c, i] = _mix(_bilinear(near, y, x, dy, dx), _bilinear(far, y, x, dy, dx), dz)
    return values


@kernel(inline="always")
def _bilinear(section: np.ndarray, y: int, x: int, dy: float, dx: float) -> float:
    upper = _mix(section[y, x], section[y, x + 1], dx)
    return _mix(upper, _mix(section[y + 1, x], section[y + 1, x + 1], dx), dy)


@kernel(inline="always")
def _mix(a: float, b: float, share: float) -> float:
    return a + (b - a) * share


@kernel
def nearest(labels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`(z, y, x)` labels at the voxel nearest to each of `(3, n)` points, which must exist."""
    values = np.empty(points.shape[1], labels.dtype)
    for i in range(points.shape[1]):
        values[i] = labels[int(points[0, i] + 0.5), int(points[1, i] + 0.5), int(points[2, i] + 0.5)]
    return values
