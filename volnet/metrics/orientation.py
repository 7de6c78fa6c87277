"""Whether the truth lies the same way round as the prediction."""

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, triple
from volnet.metrics.scores import count_overlap, score, surprise
from volnet.metrics.truth import Reader, Truth
from volnet.volumes.labels.fit import turned

_SHAPE = (12, 160, 160)
_FEWEST_VOXELS, _FEWEST_IDS = 4096, 6
_POOR, _FAR_BETTER = 0.4, 0.5


def _distance(prediction: np.ndarray, truth: np.ndarray, per_section: bool) -> float:
    """VOI over the joint entropy: 0 for equal labels, 1 for unrelated ones, and NaN for too few objects."""
    overlap = count_overlap(prediction, np.ascontiguousarray(truth), per_section=per_section)
    if overlap.voxels.sum() < _FEWEST_VOXELS or len(np.unique(overlap.truth)) < _FEWEST_IDS:
        return np.nan
    return score(overlap)["voi"] / max(surprise(overlap, overlap.section).sum(), 1e-9)


def check_orientation(prediction: Reader, truth: Truth) -> None:
    """Refuse a truth of which a sample fits poorly as it is, and far better if flipped or transposed."""
    box, apart = truth.box, truth.per_section
    shape = np.minimum(box.shape, _SHAPE)
    part = Box.of(shape, triple((box.shape - shape) // 3))  # in the middle, a flip changes least
    found = prediction(part)
    if not (here := _distance(found, truth.labels.read(part), apart)) > _POOR:
        return
    for how, ids in turned(truth.labels.read, box, part):
        if _distance(found, ids, apart) < _FAR_BETTER * here:
            raise InputError(
                f"The truth looks {how} against the prediction: it fits far better that way. Check how both "
                "were saved. To score them as they are, add --trust-labels."
            )
