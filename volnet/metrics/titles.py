"""What tables and pages call each score, by its key in a report, and how they write it."""

from typing import Any

Report = dict[str, Any]

SCORE_TITLES = {
    "voi_split": "VOI split",
    "voi_merge": "VOI merge",
    "voi": "VOI",
    "adapted_rand_error": "Adapted Rand error",
    "rand_split": "Rand split",
    "rand_merge": "Rand merge",
    "rand_error": "Rand error",
    "cremi_score": "CREMI score",
    "voxels": "Scored voxels",
    "objects": "True objects",
    "segments": "Segments",
    "unlabelled": "Unlabelled",
    "missed": "Missed objects",
}
MEANINGS = {
    "voi_split": "In bits: how much true objects are cut up.",
    "voi_merge": "In bits: how much segments mix true objects.",
    "voi": "Their sum, the variation of information.",
    "adapted_rand_error": "1 minus the F-score on pairs of voxels.",
    "rand_split": "The share of the pairs within an object that are parted.",
    "rand_merge": "The share of the pairs within a segment that should be parted.",
    "rand_error": "The share of all pairs that are wrongly parted or joined.",
    "cremi_score": "The geometric mean of VOI and the adapted Rand error.",
    "unlabelled": "The share of the scored voxels where the prediction is 0, which counts as one segment.",
    "missed": "The true objects that are mostly 0 in the prediction.",
}
MAIN_TITLES = {key: SCORE_TITLES[key] for key in ("voi_split", "voi_merge", "voi", "adapted_rand_error")}
SWEEP_TITLES = {key: SCORE_TITLES[key] for key in (*MAIN_TITLES, "segments")}
EDGE_TITLES = {
    "accuracy": "Accuracy",
    "boundary_precision": "Boundary precision",
    "boundary_recall": "Recall",
    "boundary_f1": "F1",
    "auc": "AUC",
}
ZALIS_TITLES = {"rand_error": "Rand error", "fp": "Pairs wrongly joined", "fn": "Pairs wrongly parted"}
# What is whole in each kind of error, and what its parts are.
ERROR_SIDES = {"worst_splits": ("object", "segment"), "worst_merges": ("segment", "object")}


def format_options(options: Report) -> str:
    """The options that shaped a report, on one line."""
    shown = {key: value for key, value in options.items() if value is not False}
    return "; ".join(key if value is True else f"{key}={value}" for key, value in shown.items())


def format_score(value: float | None) -> str:
    """A count in full, or a score with enough digits to compare two."""
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    return f"{value:.4f}" if value == 0 or abs(value) >= 0.001 else f"{value:.1e}"
