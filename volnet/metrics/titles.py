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
SKELETON_TITLES = {
    "run_length_nm": "Run length (nm)",
    "run_length_voxels": "Run length (voxels)",
    "run_length_share": "Share of the greatest",
    "skeleton_splits": "Splits",
    "skeleton_mergers": "Mergers",
    "skeletons": "Skeletons",
    "skeleton_length_nm": "Their length (nm)",
    "skeleton_length_voxels": "Their length (voxels)",
    "skeleton_unlabelled": "Share with label 0",
    "nodes_outside": "Nodes left out",
}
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


def skeleton_titles(scores: Report) -> dict[str, str]:
    """Those that a report, or a row of its sweep, has values for."""
    return {key: title for key, title in SKELETON_TITLES.items() if scores.get(key) is not None}


def skeleton_sweep_titles(report: Report) -> dict[str, str]:
    return dict(list(skeleton_titles(report["sweep"][0]).items())[:4])


def length_unit(report: Report) -> str:
    return "voxels" if report["run_length_nm"] is None else "nm"


def format_length(length: float, unit: str) -> str:
    if unit == "nm" and length >= 1000:
        length, unit = (length / 1e6, "mm") if length >= 1e6 else (length / 1e3, "µm")
    return f"{length:.4g} {unit}"


def describe_skeleton_error(error: Report) -> str:
    if "skeleton" in error:
        return "Skeleton {} passes from segment {} to {}".format(error["skeleton"], *error["segments"])
    names = error["skeletons"]
    listed = ", ".join(names[:3]) + f" and {len(names) - 3} more" * (len(names) > 3)
    return f"Segment {error['segment']} joins the skeletons {listed}"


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
    if abs(value) >= 100:  # a length
        return f"{value:.1f}"
    return f"{value:.4f}" if value == 0 or abs(value) >= 0.001 else f"{value:.1e}"
