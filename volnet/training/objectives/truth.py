"""What an output should give, and each voxel's weight: 0 where that is unknown, and more for a rare class."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volnet.training.objectives.objective import Objective

# A handful of boundary voxels in a patch must not carry half of its gradient.
_MOST_WEIGHT = 20


@dataclass(frozen=True)
class Truth:
    """`(n, c, z, y, x)` arrays, and the `(n, z, y, x)` coded labels."""

    target: np.ndarray
    known: np.ndarray
    weights: np.ndarray
    codes: np.ndarray


def gather_truth(
    objective: Objective, patches: Sequence[Sequence[np.ndarray]], counts: np.ndarray | None = None
) -> Truth:
    """Stack and weigh patches as `Objective.derive` gives them. `counts` replace each patch's own."""
    weights = []
    for target, known, _ in patches:
        own = count_classes(target, known) if counts is None and objective.balance != "none" else counts
        weights.append(voxel_weights(target, known, own, objective.squashing == "softmax"))
    targets, knowns, codes = zip(*patches, strict=True)
    return Truth(np.stack(targets, dtype=np.float32), np.stack(knowns), np.stack(weights), np.stack(codes))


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
