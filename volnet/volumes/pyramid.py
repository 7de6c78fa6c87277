"""Coarser copies of a volume, which let a viewer zoom out."""

from collections.abc import Iterator

import numpy as np

from volnet.geometry import Triple, triple
from volnet.volumes.volume import VolumeInfo


def pyramid_steps(info: VolumeInfo, chunks: Triple) -> Iterator[Triple]:
    """The factors from each level to the next, until one chunk holds it. Fine axes are halved first."""
    shape, size = np.array(info.shape), np.array(info.voxel_size or (1.0, 1.0, 1.0))
    while True:
        if not (long := shape > 1).any():
            return
        step = np.where(long & (size < 2 * size[long].min()), 2, 1)
        yield triple(step)
        shape, size = -(-shape // step), size * step
        if (shape <= chunks).all():
            return


def downsample(block: np.ndarray, step: Triple, *, labels: bool) -> np.ndarray:
    """The mean of each group of voxels, or for labels, whose mean would be another id, its first."""
    if labels:
        return block[..., :: step[0], :: step[1], :: step[2]]
    total = block.astype(np.result_type(block, np.float32))
    for axis, factor in zip((-3, -2, -1), step, strict=True):
        first = np.arange(0, total.shape[axis], factor)
        last = np.minimum(first + factor, total.shape[axis]) - 1
        total = (total.take(first, axis) + total.take(last, axis)) / 2
    return (total if block.dtype.kind == "f" else np.rint(total)).astype(block.dtype)
