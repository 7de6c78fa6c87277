"""The weight of each voxel in a loss: 0 where the target is unknown, and more for a rare class."""

import numpy as np

# A handful of boundary voxels in a patch must not carry half of its gradient.
_MOST_WEIGHT = 20


def count_classes(target: np.ndarray, known: np.ndarray) -> np.ndarray:
    """The known 0s and 1s of each channel of a `(c, z, y, x)` target, as `(c, 2)`."""
    counts = [
        (np.count_nonzero(seen), np.count_nonzero(one & seen))
        for one, seen in zip(target, known, strict=True)
    ]
    return np.array([(seen - ones, ones) for seen, ones in counts], np.int64)


def voxel_weights(
    target: np.ndarray, known: np.ndarray, counts: np.ndarray | None, exclusive: bool
) -> np.ndarray:
    """Weights that give each class in `counts` the same total, and average 1. Without counts, all are 1.

    The classes are each channel's 0s and 1s, or, if the channels are `exclusive`, the channels themselves.
    """
    weights = known.astype(np.float32)
    if counts is None:
        return weights
    if exclusive:
        return weights * (target * _evened(counts[:, 1])[:, None, None, None]).sum(axis=0)
    for channel, one, pair in zip(weights, target, counts, strict=True):
        of_zero, of_one = _evened(pair)
        channel *= one * (of_one - of_zero) + of_zero
    return weights


def _evened(counts: np.ndarray) -> np.ndarray:
    fair = counts.sum() / max(np.count_nonzero(counts), 1)
    return np.minimum(fair / np.maximum(counts, 1), _MOST_WEIGHT).astype(np.float32)
