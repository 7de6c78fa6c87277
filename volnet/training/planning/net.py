"""The U-Net, patch and target for surveyed data and a budget."""

import math
from typing import Any, NamedTuple

import numpy as np

from volnet.geometry import Spacing, Triple, triple
from volnet.targets.objects import WIDEST_RIM
from volnet.training.planning.survey import Survey

_WIDTHS = (16, 32, 64, 96)
_WIDEST_STRIDE = 4
_PATCH_VOXELS = 64_000  # of those that the net works on
_MOST_PATCH_VOXELS = 260_000  # of the image, since each is warped and gets a loss
_BATCH = 2
_SHORT, _LONG = 2, 60  # minutes

# For dense tissue. Lengths are in nm.
_COARSEST = 13  # working voxels, beyond which membranes are misplaced
_LONG_RANGE = 30
_TISSUE_PATCH_VOXELS = 170_000  # of those that the net works on. A smaller patch is mostly near its padding
# From so many minutes on: the widths, and the most voxels of the image in a patch.
_SIZES = {
    0: (_WIDTHS, _MOST_PATCH_VOXELS),
    10: ((16, 48, 96, 96), 420_000),
    45: ((32, 64, 128, 128), 500_000),
}

# For objects on a background. Their diameters are in the voxels that the net works on.
_LEAST_DIAMETER = 11
_SEEN_BY_THREE_LEVELS = 24
_RIM = 0.25  # of a diameter


class Plan(NamedTuple):
    """A U-Net whose kernels and pooling are about as wide in nm along every axis."""

    stride: Triple
    widths: tuple[int, ...]
    kernels: list[Triple]
    pools: list[Triple]
    reach: list[Any]
    """The target's `rim` for objects on a background, and else its `offsets`."""
    patch_voxels: int
    batch: int = _BATCH


def plan_net(survey: Survey, minutes: float) -> Plan:
    return (
        _for_objects(survey, survey.thickness, minutes) if survey.thickness else _for_tissue(survey, minutes)
    )


def _for_tissue(survey: Survey, minutes: float) -> Plan:
    """A net that sees far along z learns a patch's padding.

    So there is a fourth level only where the first is flat, and it is flat too unless the second is.
    """
    stride = _stride(_COARSEST / np.array(survey.voxel_size), survey)
    kernels, pools = _levels(survey, stride, 4)
    if kernels[0][0] > 1:
        del kernels[3], pools[2]
    elif kernels[1][0] > 1:
        kernels[3], pools[2] = (1, *kernels[3][1:]), (1, *pools[2][1:])
    widths, most = _SIZES[max(least for least in _SIZES if least <= minutes)]
    offsets = _offsets(survey.voxel_size, survey.per_section)
    voxels = min(_TISSUE_PATCH_VOXELS * int(stride.prod()), most)
    return Plan(triple(stride), widths[: len(kernels)], kernels, pools, offsets, voxels, batch=1)


def _for_objects(survey: Survey, thickness: Spacing, minutes: float) -> Plan:
    size, flat = np.array(survey.voxel_size), survey.shape[0] == 1
    # The narrowest axis counts, but for sections so thick that an object fills only one or two.
    counted = [not survey.per_section and thickness[0] >= 4, True, True]
    diameter = np.multiply(thickness, size)[counted].min() / size
    least = _LEAST_DIAMETER * (2 if minutes >= _LONG else 1)
    stride = _stride(diameter / least, survey)
    levels = 3 if (diameter / stride).max() <= _SEEN_BY_THREE_LEVELS and survey.light and not flat else 4
    kernels, pools = _levels(survey, stride, levels)
    rim = np.maximum(diameter * min(_RIM, WIDEST_RIM / diameter.max()), 1).round(1)
    rim[0] *= not survey.per_section
    voxels = min(_PATCH_VOXELS * int(stride.prod()), _MOST_PATCH_VOXELS) // (2 if minutes < _SHORT else 1)
    return Plan(triple(stride), _WIDTHS[:levels], kernels, pools, rim.tolist(), voxels)


def _stride(most: np.ndarray, survey: Survey) -> np.ndarray:
    """Powers of two, up to these."""
    stride = 2 ** np.log2(np.clip(most, 1, _WIDEST_STRIDE)).astype(int)
    stride[0] = 1 if survey.per_section else stride[0]
    return stride


def _levels(survey: Survey, stride: np.ndarray, count: int) -> tuple[list[Triple], list[Triple]]:
    """The kernel of each level, and the pooling between them."""
    spacing, extent, kernels, pools = stride * survey.voxel_size, -(-np.array(survey.shape) // stride), [], []
    for _ in range(count):
        fine = (spacing < 2 * spacing[extent > 1].min(initial=spacing.max())) & (extent > 1)
        kernels.append(triple(np.where(fine, 3, 1)))
        pools.append(triple(np.where(fine & (extent >= 8), 2, 1)))
        spacing, extent = spacing * pools[-1], extent // pools[-1]
    return kernels, pools[:-1]


def _offsets(size: Spacing, per_section: bool) -> list[list[int]]:
    axes = np.eye(3, dtype=int)[int(per_section) :]
    reach = [min(round(_LONG_RANGE / side), 8) if side < _LONG_RANGE else 1 for side in size]
    reach = [
        max(steps, 3) if side < 2 * min(size) else steps for steps, side in zip(reach, size, strict=True)
    ]
    return [*(-axes).tolist(), *(row.tolist() for row in -axes * reach if row.min() < -1)]


def plan_patch(plan: Plan, survey: Survey) -> Triple:
    """About a cube in nm, but at least four sections deep and no larger than the volume."""
    size, shape, voxels = survey.voxel_size, survey.shape, plan.patch_voxels
    step = np.prod([plan.stride, *plan.pools], axis=0)
    depth = (voxels * size[1] * size[2] / size[0] ** 2) ** (1 / 3)
    depth = min(max(depth, 4), shape[0])
    wanted = np.array([depth, *[math.sqrt(voxels / depth)] * 2])
    return triple(np.clip(np.round(wanted / step), 1, -(-np.array(shape) // step)).astype(int) * step)
