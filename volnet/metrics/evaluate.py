"""Score arrays of labels or affinities against true labels."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from volnet.affinities.edges import Affinities, from_array
from volnet.affinities.ids import check_labels, check_mask
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.affinities.zalis import Zalis, weigh
from volnet.errors import InputError
from volnet.geometry import Box
from volnet.kernels.graph.running import using_threads
from volnet.metrics.edges import edge_scores
from volnet.metrics.overlap import summed
from volnet.metrics.scores import score
from volnet.metrics.scoring import Reader, Scoring, Truth, reader
from volnet.metrics.sweep import score_cuts, swept
from volnet.metrics.worst import worst_errors
from volnet.segmentation.cuts import Cut, cuts
from volnet.segmentation.settings import Settings, check_voxel_size

log = logging.getLogger(__name__)

Report = dict[str, Any]

_ZALIS_FORMS = ("plain", "constrained")


def _report(prediction: Reader, truth: Truth) -> Report:
    tables = truth.overlaps(prediction)
    overlap = summed(tables)
    report: Report = score(overlap)
    report["unlabelled"] = int(overlap.voxels[overlap.prediction == 0].sum()) / report["voxels"]
    return report | (worst_errors(overlap, tables, prediction, truth) if truth.scoring.worst else {})


def score_labels(prediction: Reader, truth: Truth) -> Report:
    report = _report(prediction, truth)
    if report["unlabelled"] == 1 and report["voi"] == 0:
        raise InputError(
            "The prediction is 0 all over the truth's one object, which would count as a perfect match. "
            "Check that it is the right volume, and that it covers the truth."
        )
    if report["unlabelled"] > 0.05:
        log.warning(
            "The prediction is 0 on %.0f%% of the scored voxels. Those count as one segment.",
            100 * report["unlabelled"],
        )
    return report


def score_affinities(
    read: Callable[[Box], Affinities], made: Iterable[Cut], count: int, method: str, truth: Truth
) -> tuple[Report, Cut]:
    """The best of `count` cuts and its scores, with the sweep and the scores of single edges."""
    rows, best = score_cuts(made, count, truth)
    chosen = {"method": method, "threshold": best.threshold, "sweep": rows}
    return {**_report(best.labels, truth), **chosen, "edges": edge_scores(read, truth)}, best


def score_zalis(
    affinities: Affinities, truth: np.ndarray, mask: np.ndarray | None, scoring: Scoring
) -> Iterator[tuple[str, Report, Zalis]]:
    """For each form of ZALIS: its name, its error with the counts of pairs, and its weights."""
    if not affinities.axes().any():
        return
    sizes = np.count_nonzero(truth if mask is None else truth * mask, axis=(1, 2)).tolist()
    if scoring.per_section:  # without the edges along z, no path and no counted pair leaves its section
        affinities = Affinities(affinities.nearest()[1:], DEFAULT_OFFSETS[1:])
    pairs = sum(size * (size - 1) // 2 for size in (sizes if scoring.per_section else [sum(sizes)]))
    for form in _ZALIS_FORMS:
        result = weigh(affinities, truth, constrained=form == "constrained", mask=mask)
        counts = {"tp": result.tp, "tn": result.tn, "fp": result.fp, "fn": result.fn}
        yield form, {"rand_error": (result.fp + result.fn) / max(pairs, 1), **counts}, result


def evaluate(
    prediction: np.ndarray,
    truth: np.ndarray,
    *,
    mask: np.ndarray | None = None,
    per_section: bool = False,
    tolerance: float = 0.0,
    voxel_size: Any = None,
    worst: int = 0,
    method: str = "agglomerate",
    thresholds: Sequence[float] | None = None,
    offsets: Any = None,
    layout: str | None = None,
    threads: int | None = None,
) -> dict[str, Any]:
    """Score `(z, y, x)` labels against true ones. Returns what `volnet evaluate --json` prints.

    Voxels where the truth or `mask` is 0 are ignored, and a predicted 0 is an id like any other.
    "voi_split" is H(prediction | truth) and "voi_merge" is H(truth | prediction), in bits.
    "adapted_rand_error" is 1 minus the F-score on pairs of distinct voxels (Arganda-Carreras et al., 2015).
    All three equal scikit-image's. `tolerance` ignores voxels within so many nm of another true id,
    `per_section` takes an id in each section as an object of its own, and `worst` lists so many errors.

    A `(channel, z, y, x)` prediction, or one with a `layout`, is affinities. They are segmented by `method`
    at each of `thresholds`, and the scores are those of the best, beside "sweep", "edges" and "zalis".
    """
    scoring = Scoring(per_section, tolerance, check_voxel_size(voxel_size), worst)
    shape = np.shape(prediction)
    with using_threads(threads):
        if layout is None and offsets is None and (len(shape) < 4 or shape[0] == 1):
            labels = check_labels(prediction, "the prediction")
            truth = check_labels(truth, "the truth", labels.shape)
            return score_labels(reader(labels), Truth.of(truth, check_mask(mask, labels.shape), scoring))
        affinities = from_array(prediction, layout, offsets)
        truth, mask = check_labels(truth, "the truth", affinities.shape), check_mask(mask, affinities.shape)
        settings = Settings(method=method, voxel_size=scoring.voxel_size)
        levels = swept(thresholds, settings)
        made, true = cuts(affinities, levels, settings), Truth.of(truth, mask, scoring)
        report, _ = score_affinities(affinities.crop, made, len(levels), method, true)
        return report | {
            "zalis": {form: errors for form, errors, _ in score_zalis(affinities, truth, mask, scoring)}
        }
