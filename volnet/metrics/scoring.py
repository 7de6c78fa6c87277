"""Which voxels of the truth are scored: those with a label, inside the mask and away from borders."""

import math
from dataclasses import dataclass

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Spacing


@dataclass(frozen=True)
class Scoring:
    """`tolerance` and `voxel_size` are in nm. `worst` is how many splits, and how many merges, to list."""

    per_section: bool = False
    tolerance: float = 0.0
    voxel_size: Spacing | None = None
    worst: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance < math.inf:
            raise InputError(f"--tolerance is {self.tolerance:g}. Give a distance in nm, or 0 for none.")
        if self.worst < 0:
            raise InputError(f"--worst is {self.worst}. Give how many errors to list, or 0 for none.")


def _near_other_id(truth: np.ndarray, reach: float, spacing: dict[int, float]) -> np.ndarray:
    """The voxels that have one of another id within `reach`, along the axes in `spacing`.

    Squared distances separate by axis even with many ids. Seen from a voxel, each voxel on its line is
    either of another id itself, or of the same id and knows its own distance to another.
    """
    squared = np.full(truth.shape, np.inf, np.float32)
    for axis, size in spacing.items():
        ids, before, after = (array.swapaxes(0, axis) for array in (truth, squared.copy(), squared))
        for k in range(1, int(min(reach / size * (1 + 1e-6), len(ids) - 1)) + 1):
            same, cost = ids[k:] == ids[:-k], np.float32((k * size / reach) ** 2)
            np.minimum(after[k:], np.where(same, before[:-k], 0) + cost, out=after[k:])
            np.minimum(after[:-k], np.where(same, before[k:], 0) + cost, out=after[:-k])
    return squared <= 1 + 1e-6


def scored_truth(truth: np.ndarray, mask: np.ndarray | None, scoring: Scoring) -> np.ndarray:
    """The truth, with 0 wherever a voxel is not scored."""
    if scoring.tolerance:
        if scoring.voxel_size is None:
            raise InputError("--tolerance is in nm, and no voxel size is stated. Give --voxel-size z,y,x.")
        spacing = {axis: scoring.voxel_size[axis] for axis in range(int(scoring.per_section), 3)}
        truth = truth * ~_near_other_id(truth, scoring.tolerance, spacing)
    if mask is not None:
        truth = truth * mask
    if not truth.any():
        where = " inside the mask" * (mask is not None) + " beyond the tolerance" * bool(scoring.tolerance)
        raise InputError(
            f"The truth has no voxel with a label{where}, so there is nothing to score. "
            "Label 0 is ignored: check the volume and the region."
        )
    return truth
