"""Read a volume at given coordinates. The kernels are serial, so a background thread may call them."""

import numpy as np

from volnet.kernels.compiler import kernel


@kernel
def interpolate(image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """A `(c, z, y, x)` image at `(3, n)` points, trilinearly. Each point's eight neighbours must exist."""
    values = np.empty((image.shape[0], points.shape[1]), np.float32)
    row, section = np.uint32(image.shape[3]), np.uint32(image.shape[2] * image.shape[3])
    for c in range(image.shape[0]):
        flat = image[c].ravel()
        for i in range(points.shape[1]):
            z, y, x = np.floor(points[0, i]), np.floor(points[1, i]), np.floor(points[2, i])
            dz, dy, dx = points[0, i] - z, points[1, i] - y, points[2, i] - x
            at = np.uint32(z) * section + np.uint32(y) * row + np.uint32(x)  # unsigned: it needs no wrapping
            values[c, i] = _mix(
                _bilinear(flat, at, row, dy, dx), _bilinear(flat, at + section, row, dy, dx), dz
            )
    return values


@kernel(inline="always")
def _bilinear(flat: np.ndarray, at: int, row: int, dy: float, dx: float) -> float:
    one = np.uint32(1)
    return _mix(_mix(flat[at], flat[at + one], dx), _mix(flat[at + row], flat[at + row + one], dx), dy)


@kernel(inline="always")
def _mix(a: float, b: float, share: float) -> float:
    return a + (b - a) * share


@kernel
def nearest(labels: np.ndarray, points: np.ndarray) -> np.ndarray:
    """`(z, y, x)` labels at the voxel nearest to each of `(3, n)` points, which must exist."""
    values = np.empty(points.shape[1], labels.dtype)
    for i in range(points.shape[1]):
        z, y, x = points[0, i] + 0.5, points[1, i] + 0.5, points[2, i] + 0.5
        values[i] = labels[np.uint32(z), np.uint32(y), np.uint32(x)]
    return values
