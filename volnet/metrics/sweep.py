"""Score a segmentation, or those of one volume of affinities over a range of thresholds."""

from collections.abc import Iterable, Sequence
from typing import Any

from volnet.metrics.orientation import check_orientation
from volnet.metrics.scores import score, summed
from volnet.metrics.titles import SCORE_TITLES
from volnet.metrics.truth import Reader, Truth
from volnet.metrics.worst import worst_errors
from volnet.progress import Update
from volnet.segmentation.cuts import Cut
from volnet.segmentation.methods.base import Method
from volnet.volumes import Volume


def score_segments(segments: Reader | None, truth: Truth, worst: int, trusted: bool) -> dict[str, Any]:
    """The scores and the `worst` errors. Without segments, each score is None."""
    if segments is None:
        return dict.fromkeys(SCORE_TITLES)
    if not trusted:
        check_orientation(segments, truth)
    tables = truth.overlaps(segments)
    overlap = summed(tables)
    return score(overlap) | (worst_errors(overlap, tables, segments, truth, worst) if worst else {})


def plan_sweep(method: Method, volume: Volume, given: Sequence[float]) -> tuple[list[float], float | None]:
    """The thresholds to try, rising, and the one whose scores head the report.

    The truth has no say in that one. It is `segment`'s, or the nearest to it of those given. It is None where
    `segment` would ask for one.
    """
    usual = method.usual_threshold(volume)
    if not given and usual is None:
        return sorted(method.sweep), None
    wanted = method.threshold if usual is None else usual
    thresholds = sorted(given or {*method.sweep, wanted})
    return thresholds, min(thresholds, key=lambda threshold: abs(threshold - wanted))


def score_sweep(
    cuts: Iterable[Cut], count: int, headline: float | None, truth: Truth
) -> tuple[dict[str, Any], Reader | None]:
    """A row of scores for each of `count` cuts, and the segments at the `headline` threshold.

    The best has the lowest VOI. Of equal ones it is the nearest to 0.5, which is the least likely to be
    on the edge of the range that works.
    """
    truth.check_any()
    rows: list[dict[str, Any]] = []
    fragments, segments = None, None
    for cut in cuts:
        if cut.fragments is not fragments:
            fragments = cut.fragments
            overlap = summed(truth.overlaps(fragments.read))
        scores = score(overlap if cut.ids is None else overlap.merged(cut.ids))
        rows.append({"threshold": cut.threshold, **scores})
        if cut.threshold == headline:
            segments = cut.labels
        truth.progress(Update("Sweeping", len(rows), count, "thresholds"))
    best = min(rows, key=lambda row: (round(row["voi"], 12), abs(row["threshold"] - 0.5)))
    sweep = [row | {"best": row is best, "headline": row["threshold"] == headline} for row in rows]
    return {"threshold": headline, "best_threshold": best["threshold"], "sweep": sweep}, segments
