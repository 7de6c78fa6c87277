"""Where a volume lies in a scanner's or an atlas's space, as NIfTI states it.

volnet computes on voxels as they are stored. The orientation only follows them from file to file, in the
attribute `orientation`, so that what is made from an image lies over it in other programs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Spacing, spacing
from volnet.volumes.volume import Volume, VolumeInfo

ORIENTATION = "orientation"
UNITS = {"micron": 1e3, "mm": 1e6, "meter": 1e9}  # NIfTI's, in nm


@dataclass(frozen=True)
class Orientation:
    """`affine` takes the index (z, y, x, 1) of a voxel to its centre (right, anterior, superior, 1).

    It holds for the file that stated it, whose voxels were of `voxel_size` nm. A part of that file, or a
    resampled one, keeps it unchanged and is placed by its own voxel size and offset. `codes` name the space,
    for NIfTI's qform and its sform.
    """

    affine: Sequence[Sequence[float]] | np.ndarray
    unit: str = "unknown"
    codes: Sequence[int] = (1, 1)
    voxel_size: Spacing | None = None

    @classmethod
    def of(cls, info: VolumeInfo) -> Self | None:
        return cls(**info.attrs[ORIENTATION]) if ORIENTATION in info.attrs else None

    def __str__(self) -> str:
        words = [("left", "right"), ("posterior", "anterior"), ("inferior", "superior")]
        steps = np.array(self.affine)[:3, :3].T
        ends = [words[at][int(step[at] > 0)] for step, at in zip(steps, abs(steps).argmax(1), strict=True)]
        return f"z, y, x run to {', '.join(ends)}" if any(self.codes) else "not stated"

    def affine_of(self, info: VolumeInfo) -> np.ndarray:
        """The affine of a volume that carries this orientation."""
        stated = (self.voxel_size or info.voxel_size) if info.voxel_size else (1, 1, 1)
        step = np.divide(info.voxel_size or 1, stated)
        grid = np.diag([*step, 1])
        grid[:3, 3] = np.divide(info.offset or 0, stated) + (step - 1) / 2
        return np.array(self.affine) @ grid

    def transposed(self, order: Sequence[int]) -> Self:
        """For a file whose axes `order` are taken as z, y and x."""
        size = self.voxel_size and spacing(np.take(self.voxel_size, order))
        return replace(self, affine=np.array(self.affine)[:, [*order, 3]], voxel_size=size)

    def resized(self, stated: Spacing | None, meant: Spacing) -> Self:
        """For a file that states one voxel size, or none, and has another."""
        size = np.divide(meant, stated or 1) * ((stated and self.voxel_size) or 1)
        affine = np.array(self.affine)
        steps = np.linalg.norm(affine[:, :3], axis=0)
        # A missing unit is the one that changes the file's numbers least.
        guess = min(UNITS, key=lambda unit: abs(np.log(steps * UNITS[unit] / size).sum()))
        unit = self.unit if self.unit in UNITS else guess
        affine[:, :3] *= size / UNITS[unit] / steps
        return replace(self, affine=affine, unit=unit, voxel_size=spacing(size))


def with_orientation(info: VolumeInfo, like: VolumeInfo) -> VolumeInfo:
    """`info` in the space of `like`, among whose offsets its own are."""
    attrs = {key: value for key, value in info.attrs.items() if key != ORIENTATION}
    return info.replace(attrs=attrs | {key: value for key, value in like.attrs.items() if key == ORIENTATION})


def oriented_placement(reference: Volume, other: Volume) -> tuple[np.ndarray, np.ndarray] | None:
    """The `placement` of volumes that both state an orientation, and otherwise None."""
    ours, theirs = Orientation.of(reference.info), Orientation.of(other.info)
    if not (ours and theirs and any(ours.codes) and any(theirs.codes)):
        return None
    # Scripts that save an array often make up an affine, and then leave its origin at 0.
    is_made_up = not all(np.array(each.affine)[:3, 3].any() for each in (ours, theirs))
    if is_made_up and reference.info.shape == other.info.shape:
        return None
    between = np.linalg.inv(ours.affine_of(reference.info))
    if {ours.unit, theirs.unit} <= UNITS.keys():
        between[:, :3] *= UNITS[theirs.unit] / UNITS[ours.unit]
    between = between @ theirs.affine_of(other.info)
    scale = between.diagonal()[:3].copy()
    if (np.abs(between[:3, :3] - np.diag(np.abs(scale))) @ other.info.shape).max() > 0.1:  # in voxels
        raise InputError(
            f"{reference.name} and {other.name} are flipped or turned against each other, going by their "
            "NIfTI orientations. Save both in one orientation, as nibabel's as_closest_canonical does, or if "
            "their voxels match as they are stored, add @unoriented to the second name."
        )
    return scale, between[:3, 3] - (scale - 1) / 2
