"""From an object's sums to the columns of its row."""

from dataclasses import dataclass

import numpy as np

from volnet.geometry import Box, Spacing
from volnet.kernels.tables.runs import COUNT, DIGIT_BITS, PAIRED, PAIRS, PRODUCTS, START, STOP, SUMS
from volnet.objects.parts import Parts
from volnet.objects.tables.surface import Crofton, crofton

Columns = dict[str, np.ndarray]


@dataclass(frozen=True)
class Grid:
    """`box` is the measured part of a volume, whose first voxel has its corner at `offset`.

    Objects touch the edge at that box's faces along `edge_axes`. `channels` are those of the image.
    """

    box: Box
    voxel_size: Spacing | None
    offset: Spacing
    edge_axes: tuple[int, ...]
    channels: int = 0

    @property
    def surface(self) -> Crofton:
        return crofton(self.voxel_size or (1.0, 1.0, 1.0))

    @property
    def unit(self) -> tuple[str, float]:
        """That of the table's lengths, and how many of the grid's own make one."""
        return ("um", 1000) if self.voxel_size else ("voxels", 1)

    def power(self, exponent: int) -> str:
        """How the name of a column of areas or volumes ends."""
        return f"um{exponent}" if self.voxel_size else "voxels"


def columns_of(objects: Parts, grid: Grid) -> Columns:
    """`objects` has one part for each."""
    sums, (unit, scale) = objects.arrays["sums"], grid.unit
    size = np.divide(grid.voxel_size or (1, 1, 1), scale)
    voxels, start, stop = (
        sums[:, at].astype(np.int64) for at in (COUNT, slice(START, STOP), slice(STOP, None))
    )
    means = sums[:, SUMS:START].astype(np.float64) / voxels[:, None]
    centroid = (means[:, :3] + (start + grid.box.start) + 0.5) * size + np.divide(grid.offset, scale)
    volume = voxels * size.prod()
    surface = grid.surface.area(sums[:, COUNT], sums[:, PAIRED]).astype(np.float64) / scale**2
    axes = _axis_lengths(means, size)
    return {
        "id": objects.ids,
        "voxels": voxels,
        **({"volume_um3": volume} if grid.voxel_size else {}),
        f"surface_{grid.power(2)}": surface,
        **{f"{axis}_{unit}": centroid[:, at] for at, axis in enumerate("zyx")},
        **{f"{axis}0": start[:, at] + grid.box.start[at] for at, axis in enumerate("zyx")},
        **{f"{axis}1": stop[:, at] + grid.box.start[at] for at, axis in enumerate("zyx")},
        "touches_edge": ((start == 0) | (stop == grid.box.shape))[:, list(grid.edge_axes)].any(axis=1),
        **{f"{name}_axis_{unit}": axes[:, at] for at, name in enumerate(("major", "middle", "minor"))},
        "sphericity": np.cbrt(36 * np.pi * volume**2) / surface,
        **_intensities(objects, voxels, grid),
    }


def _axis_lengths(means: np.ndarray, size: np.ndarray) -> np.ndarray:
    """The diameters of the ellipsoid with the second moments of the voxels' centres, longest first."""
    covariance = np.empty((len(means), 3, 3))
    for column, (a, b) in enumerate(PAIRS, PRODUCTS - SUMS):
        central = means[:, column] - means[:, a] * means[:, b]
        covariance[:, a, b] = covariance[:, b, a] = central * size[a] * size[b]
    variances = np.linalg.eigvalsh(covariance)[:, ::-1]
    return np.sqrt(20 * np.where(variances > 1e-13 * variances[:, :1], variances, 0))  # less is rounding


def _intensities(objects: Parts, voxels: np.ndarray, grid: Grid) -> Columns:
    columns: Columns = {}
    for channel in range(grid.channels):
        low, high = objects.arrays["extremes"][:, channel].T + 0.0  # or a -0 might have come first
        place, *digits = objects.arrays["digits"][:, channel].T
        total = sum(np.ldexp(digit.astype(np.float64), -DIGIT_BITS * at) for at, digit in enumerate(digits))
        with np.errstate(invalid="ignore", over="ignore"):
            mean = np.ldexp(total / voxels, (DIGIT_BITS * place).astype(np.int32))
            mean = np.where(np.isfinite(low) & np.isfinite(high), mean, low + high)
        ending = f"_c{channel}" * (grid.channels > 1)
        columns |= {
            f"intensity_{name}{ending}": each for name, each in (("mean", mean), ("min", low), ("max", high))
        }
    return columns
