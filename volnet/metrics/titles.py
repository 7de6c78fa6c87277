"""What tables and pages call each score, by its key in a report, and how they write it."""

from typing import Any

Report = dict[str, Any]

SEGMENT_TITLES = {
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
OBJECT_TITLES = {
    "f1": "F1",
    "precision": "Precision",
    "recall": "Recall",
    "panoptic_quality": "Panoptic quality",
    "seg": "SEG",
    "foreground_iou": "Foreground IoU",
}
COUNT_TITLES = {
    "objects": "True objects",
    "predicted": "Predicted objects",
    "matched": "Matched",
    "missed": "Missed objects",
    "false": "False objects",
    "split": "Split objects",
    "merged": "Merged objects",
    "misshapen": "Misshapen objects",
}
SCORE_TITLES = SEGMENT_TITLES | OBJECT_TITLES
OBJECT_MEANINGS = {
    "f1": "The harmonic mean of precision and recall.",
    "precision": "The share of the predicted objects that match a true one.",
    "recall": "The share of the true objects that a predicted one matches.",
    "panoptic_quality": "F1 times the mean IoU of the matches.",
    "seg": "The true objects' mean IoU with the segment that holds more than half of each, or 0.",
    "foreground_iou": "The IoU of all predicted objects with all true ones, whatever their ids.",
}
ERROR_MEANINGS = {
    "missed": "True objects that are mostly background in the prediction",
    "false": "Segments that lie on the background, and stand for no true object",
    "split": "True objects that came out in pieces",
    "merged": "Segments that stand for several true objects",
    "misshapen": "True objects whose one segment fits too poorly to match",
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
OBJECT_SWEEP_TITLES = OBJECT_TITLES | {"predicted": "Objects"}
EDGE_TITLES = {
    "accuracy": "Accuracy",
    "boundary_precision": "Boundary precision",
    "boundary_recall": "Recall",
    "boundary_f1": "F1",
    "auc": "AUC",
}
ZALIS_TITLES = {"rand_error": "Rand error", "fp": "Pairs wrongly joined", "fn": "Pairs wrongly parted"}
# What is whole in each kind of error, and what its parts are.
_OF_OBJECT, _OF_SEGMENT = ("object", "segment"), ("segment", "object")
VOI_ERRORS = {"worst_splits": _OF_OBJECT, "worst_merges": _OF_SEGMENT}
OBJECT_ERRORS = {
    f"{kind}_objects": _OF_SEGMENT if kind in ("false", "merged") else _OF_OBJECT for kind in ERROR_MEANINGS
}
ERROR_SIDES = VOI_ERRORS | OBJECT_ERRORS


def on_background(report: Report) -> bool:
    """Whether the scores that count the background lead in a report of `evaluate`."""
    return bool(report["options"].get("zero") == "background")


def format_parts(error: Report, part: str, most: int = 3) -> str:
    """The largest parts of an error with their voxels. Among objects on a background, 0 has that name."""
    names = [each if each or "bits" in error else "background" for each in error[f"{part}s"][:most]]
    shown = [f"{name} ({size})" for name, size in zip(names, error["voxels"], strict=False)]
    return ", ".join(shown + [f"{error['parts'] - len(shown)} more"] * (error["parts"] > len(shown)))


def format_options(options: Report) -> str:
    """The options that shaped a report, on one line."""
    shown = {key: value for key, value in options.items() if value is not False}
    return "; ".join(key if value is True else f"{key}={value}" for key, value in shown.items())


def format_score(value: float | None) -> str:
    """A count in full, or a score with enough digits to compare two."""
    if not isinstance(value, float):
        return "-" if value is None else str(value)
    return f"{value:.4f}" if value == 0 or abs(value) >= 0.001 else f"{value:.1e}"
