"""Scores of affinities as a classifier of single edges."""

from collections.abc import Callable
from typing import Any

import numpy as np

from volnet.affinities.edges import Affinities, as_levels
from volnet.geometry import Box
from volnet.metrics.truth import Truth


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _classify(apart: np.ndarray, together: np.ndarray) -> dict[str, Any]:
    """Scores from the histograms of levels on true boundaries and on true joins. 0.5 lies at level 127.5."""
    found, missed = apart[:128].sum(), apart[128:].sum()
    false, kept = together[:128].sum(), together[128:].sum()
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


def edge_scores(read: Callable[[Box], Affinities], truth: Truth) -> list[dict[str, Any]]:
    """For each channel, the scores of the edges that join two voxels that count, not both of label 0."""
    offsets = read(Box.of((1, 1, 1))).offsets
    histograms = np.zeros((len(offsets), 2, 256), np.int64)
    channels = [c for c, offset in enumerate(offsets) if not (truth.per_section and offset[0])]
    for block in truth.blocks("Scoring edges"):
        around = block.grow(np.abs(offsets).max(axis=0)).intersect(truth.box)
        values, (labels, counted) = read(around).values, truth.read(around)
        for channel in channels:
            starts = block.intersect(around.shift(-step for step in offsets[channel]))
            if not starts.size:
                continue
            near, far = (box.relative_to(around).slices for box in (starts, starts.shift(offsets[channel])))
            a, b, levels = labels[near], labels[far], as_levels(values[channel])[near]
            used = (a != 0) | (b != 0)
            if counted is not None:
                used &= counted[near] & counted[far]
            histograms[channel] += [
                np.bincount(levels[used & kind], minlength=256) for kind in (a != b, a == b)
            ]
    return [{"offset": list(offsets[channel]), **_classify(*histograms[channel])} for channel in channels]
