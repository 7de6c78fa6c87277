"""Scores of affinities as a classifier of single edges."""

from typing import Any

import numpy as np

from volnet.affinities.edges import Affinities, as_levels, edge_ends


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _classify(apart: np.ndarray, together: np.ndarray) -> dict[str, Any]:
    """Scores from the histograms of levels on true boundaries and on true joins. 0.5 lies at level 127.5."""
    found, missed, false, kept = (
        apart[:128].sum(),
        apart[128:].sum(),
        together[:128].sum(),
        together[128:].sum(),
    )
    edges = int(found + missed + false + kept)
    ranked = (together * (np.cumsum(apart) - apart / 2)).sum()
    return {
        "edges": edges,
        "accuracy": _ratio(found + kept, edges),
        "boundary_precision": _ratio(found, found + false),
        "boundary_recall": _ratio(found, found + missed),
        "boundary_f1": _ratio(2 * found, 2 * found + missed + false),
        "auc": _ratio(ranked, float(found + missed) * float(false + kept)),
    }


def edge_scores(
    affinities: Affinities, truth: np.ndarray, counted: np.ndarray, *, per_section: bool
) -> list[dict[str, Any]]:
    """For each channel, the scores of the edges that join two `counted` voxels, not both of label 0."""
    scores = []
    for values, offset in zip(affinities.values, affinities.offsets, strict=True):
        if per_section and offset[0]:
            continue
        near, far = edge_ends(truth.shape, offset)
        a, b, levels = truth[near], truth[far], as_levels(values)[near]
        used = counted[near] & counted[far] & ((a != 0) | (b != 0))
        histograms = (np.bincount(levels[used & kind], minlength=256) for kind in (a != b, a == b))
        scores.append({"offset": list(offset), **_classify(*histograms)})
    return scores
