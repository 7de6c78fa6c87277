"""Whether labels cover only a few sections, and how far apart the image's sections lie."""

import math

import numpy as np

from volnet.geometry import Box
from volnet.volumes import Volume
from volnet.volumes.labels import Labels
from volnet.volumes.labels.values import without

_MOST_SECTIONS, _MOST_VOXELS = 256, 1 << 24
_THIN = 3  # so few sections in a row show too little along z, even if their ids agree
_SIDE, _PAIRS, _FARTHEST = 384, 8, 16
_UNRELATED = 0.1  # of the correlation of neighbours within a section


def painted_runs(labels: Labels, mask: Volume | None, box: Box) -> list[range]:
    """The runs of painted sections around the first sample, if they are sparse labels, and else none."""
    if not (mask or labels.per_section) and all(has_paint(block).all() for _, block in labels.sample):
        return []
    depth = min(box.shape[0], _MOST_SECTIONS)
    part = box.part_around(labels.sample[0][0], (depth, *[math.isqrt(_MOST_VOXELS // depth)] * 2))
    values = without(labels.values.read(part), labels.unknown)
    painted = has_paint(values if mask is None else values * (mask.read(part) != 0))
    ends = np.flatnonzero(np.diff(painted, prepend=False, append=False)).reshape(-1, 2) + part.start[0]
    runs = [range(*pair) for pair in ends]
    longest = max(map(len, runs), default=0)
    few = 2 * painted.sum() <= depth and (labels.per_section or longest <= _THIN)
    return runs if few or (longest == 1 and len(runs) > 1) else []


def has_paint(block: np.ndarray) -> np.ndarray:
    """Which sections hold more than one value."""
    return block.min(axis=(1, 2)) != block.max(axis=(1, 2))


def section_step(image: Volume, near: Box, box: Box) -> int | None:
    """The voxels along x over which the image changes as much as from one section to the next.

    None if its sections have nothing in common, as in a stack of separate pictures.
    """
    part = box.part_around(near, (_PAIRS + 1, _SIDE, _SIDE))
    grey = np.nan_to_num(image.read(part).reshape(-1, *part.shape).mean(axis=0, dtype=np.float32))
    grey -= grey.mean(axis=(1, 2), keepdims=True)
    grey /= grey.std(axis=(1, 2), keepdims=True).clip(1e-12)
    if min(grey.shape) < 2:
        return None

    def correlation(a: np.ndarray, b: np.ndarray) -> float:
        return float(np.median((a * b).mean(axis=(1, 2))))  # which a faulty section does not move

    across, lags = correlation(grey[1:], grey[:-1]), range(1, min(_FARTHEST + 1, part.shape[2]))
    within = np.array([correlation(grey[..., lag:], grey[..., :-lag]) for lag in lags])
    return lags[np.abs(within - across).argmin()] if across > _UNRELATED * within[0] else None
