"""Scores of a segmentation: variation of information (Meila, 2007), Rand errors and the CREMI score."""

import math

import numpy as np

from volnet.metrics.overlap import Overlap


def surprise(overlap: Overlap, groups: np.ndarray) -> np.ndarray:
    """Each entry's share, in bits, of the entropy within its group: its object (split) or segment (merge)."""
    totals = np.bincount(groups, overlap.voxels)
    return overlap.voxels / overlap.voxels.sum() * np.log2(totals[groups] / overlap.voxels)


def _pairs(sizes: np.ndarray) -> float:
    """The pairs of distinct voxels within groups of these sizes."""
    return float((sizes * (sizes - 1.0)).sum() / 2)


def _lost(kept: float, of: float) -> float:
    return max(1 - kept / of, 0.0) if of else 0.0


def score(overlap: Overlap) -> dict[str, float]:
    """The scores of a table that has entries. All are errors: 0 is perfect."""
    objects, segments = overlap.groups(overlap.truth), overlap.groups(overlap.prediction)
    split, merge = (float(surprise(overlap, groups).sum()) for groups in (objects, segments))
    both = _pairs(overlap.voxels)
    true, predicted, possible = (
        _pairs(np.bincount(groups, overlap.voxels)) for groups in (objects, segments, overlap.section)
    )
    adapted = _lost(2 * both, true + predicted)
    sizes, blank = (
        np.bincount(objects, overlap.voxels),
        np.bincount(objects, overlap.voxels * (overlap.prediction == 0)),
    )
    return {
        "voi_split": split,
        "voi_merge": merge,
        "voi": split + merge,
        "adapted_rand_error": adapted,
        "rand_split": _lost(both, true),
        "rand_merge": _lost(both, predicted),
        "rand_error": max(true + predicted - 2 * both, 0.0) / max(possible, 1),
        "cremi_score": math.sqrt((split + merge) * adapted),
        "voxels": int(overlap.voxels.sum()),
        "objects": int(objects.max()) + 1,
        "segments": int(segments.max()) + 1,
        "unlabelled": float(blank.sum() / sizes.sum()),
        "missed": int(np.count_nonzero(2 * blank > sizes)),
    }
