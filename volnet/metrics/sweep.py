"""Score the segmentations of one volume of affinities over a range of thresholds."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from volnet.affinities.edges import Affinities
from volnet.metrics.overlap import summed
from volnet.metrics.scores import score
from volnet.metrics.scoring import Scoring, Truth
from volnet.progress import Update
from volnet.segmentation.cuts import Cut, cuts
from volnet.segmentation.settings import Settings, check_thresholds

_EVEN = [step / 20 for step in range(1, 20)]
# One agglomeration serves every threshold. The other methods start again for each, so they try fewer.
_SWEEPS = {
    "agglomerate": [0.01, 0.02, *_EVEN, 0.98],
    "components": [*_EVEN[1::2], 0.95, 0.98, 0.99],
    "watershed": [0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999],
    "mutex": _EVEN[5:16:2],
}


def swept(thresholds: Sequence[float] | np.ndarray | None, settings: Settings) -> list[float]:
    """The thresholds to try, rising: those given, or else the method's."""
    given = [] if thresholds is None else np.ravel(thresholds).tolist()
    return sorted(check_thresholds(given or _SWEEPS[settings.method]))


def score_cuts(
    made: Iterable[Cut], count: int, truth: Truth, wanted: float | None = None
) -> tuple[list[dict[str, Any]], Cut]:
    """A row of scores for each of `count` cuts, and the cut at the `wanted` threshold, or else the best.

    The best has the lowest VOI. Of equal ones it is the nearest to 0.5, which is the least likely to be
    on the edge of the range that works.
    """
    truth.check_any()
    rows: list[dict[str, Any]] = []
    fragments, best, kept = None, None, None
    for cut in made:
        if cut.fragments is not fragments:
            fragments = cut.fragments
            overlap = summed(truth.overlaps(fragments.read))
        rows.append(
            {"threshold": cut.threshold, **score(overlap if cut.ids is None else overlap.merged(cut.ids))}
        )
        rank = round(rows[-1]["voi"], 12), abs(cut.threshold - 0.5)
        if best is None or rank < best[0]:
            best = rank, cut.threshold
        if cut.threshold == (best[1] if wanted is None else wanted):
            kept = cut
        truth.progress(Update("Sweeping", len(rows), count, "thresholds"))
    assert best and kept
    return [{**row, "best": row["threshold"] == best[1]} for row in rows], kept


def sweep_cuts(
    affinities: Affinities,
    truth: np.ndarray,
    thresholds: Sequence[float] | None,
    settings: Settings,
    *,
    per_section: bool,
) -> tuple[list[dict[str, Any]], Cut]:
    """`score_cuts` for affinities and a truth in memory, which is 0 wherever it is not to be scored."""
    levels = swept(thresholds, settings)
    return score_cuts(
        cuts(affinities, levels, settings), len(levels), Truth.of(truth, None, Scoring(per_section))
    )
