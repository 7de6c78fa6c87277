"""Score the segmentations of one volume of affinities over a range of thresholds."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from volnet.affinities.edges import Affinities, from_array
from volnet.affinities.ids import check_labels, check_mask
from volnet.kernels.graph.running import using_threads
from volnet.metrics.overlap import count_overlap
from volnet.metrics.scores import score
from volnet.metrics.scoring import Scoring, scored_truth
from volnet.progress import Progress, Update, silent
from volnet.segmentation.cuts import Cut, cuts
from volnet.segmentation.settings import Settings, check_thresholds, check_voxel_size

_EVEN = [step / 20 for step in range(1, 20)]
# One agglomeration serves every threshold. The other methods start again for each, so they try fewer.
SWEEPS = {
    "agglomerate": [0.01, 0.02, *_EVEN, 0.98],
    "components": [*_EVEN[1::2], 0.95, 0.98, 0.99],
    "watershed": [0.5, 0.7, 0.8, 0.9, 0.95, 0.98, 0.99, 0.999],
    "mutex": _EVEN[5:16:2],
}


def sweep_cuts(
    affinities: Affinities,
    truth: np.ndarray,
    thresholds: Sequence[float] | None,
    settings: Settings,
    *,
    per_section: bool,
    progress: Progress = silent,
) -> tuple[list[dict[str, Any]], Cut]:
    """A row of scores for each threshold, against the scored truth, and the cut of the best row.

    The best has the lowest VOI. Of equal ones it is the nearest to 0.5, which is the least likely to be
    on the edge of the range that works.
    """
    thresholds = sorted(check_thresholds(thresholds or SWEEPS[settings.method]))
    rows: list[dict[str, Any]] = []
    fragments, best = None, None
    for cut in cuts(affinities, thresholds, settings):
        if cut.fragments is not fragments:
            fragments = cut.fragments
            overlap = count_overlap(fragments.labels, truth, per_section=per_section)
        rows.append(
            {"threshold": cut.threshold, **score(overlap if cut.ids is None else overlap.merged(cut.ids))}
        )
        rank = round(rows[-1]["voi"], 12), abs(cut.threshold - 0.5)
        if best is None or rank < best[0]:
            best = rank, cut
        progress(Update("Sweeping", len(rows), len(thresholds), "thresholds"))
    assert best is not None
    return [{**row, "best": row["threshold"] == best[1].threshold} for row in rows], best[1]


def sweep(
    affinities: np.ndarray,
    truth: np.ndarray,
    *,
    method: str = "agglomerate",
    thresholds: Sequence[float] | None = None,
    offsets: Any = None,
    voxel_size: Any = None,
    layout: str | None = None,
    mask: np.ndarray | None = None,
    per_section: bool = False,
    threads: int | None = None,
) -> list[dict[str, Any]]:
    """The scores at each threshold, each with "threshold" and "best". `mask` limits only what is scored."""
    edges = from_array(affinities, layout, offsets)
    labels = check_labels(truth, "the truth", edges.shape)
    labels = scored_truth(labels, check_mask(mask, edges.shape), Scoring(per_section=per_section))
    settings = Settings(method=method, voxel_size=check_voxel_size(voxel_size))
    with using_threads(threads):
        return sweep_cuts(edges, labels, thresholds, settings, per_section=per_section)[0]
