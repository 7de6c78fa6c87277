"""The splits and merges that cost most, each with a place to look."""

from typing import Any

import numpy as np

from volnet.affinities.edges import edge_ends
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.metrics.overlap import Overlap
from volnet.metrics.scores import surprise

_PARTS_SHOWN = 5


def _place(larger: np.ndarray, smaller: np.ndarray) -> list[int]:
    """A voxel of the smaller part: amid those that touch the larger part or, failing that, amid all."""
    touching = np.zeros_like(smaller)
    for offset in DEFAULT_OFFSETS:
        near, far = edge_ends(smaller.shape, offset)
        touching[near] |= smaller[near] & larger[far]
        touching[far] |= smaller[far] & larger[near]
    flat = np.flatnonzero(touching if touching.any() else smaller)
    voxels = np.stack(np.unravel_index(flat, smaller.shape), axis=1)
    return voxels[np.square(voxels - np.median(voxels, axis=0)).sum(axis=1).argmin()].tolist()


def worst_errors(
    overlap: Overlap, prediction: np.ndarray, truth: np.ndarray, *, count: int, per_section: bool
) -> dict[str, list[dict[str, Any]]]:
    """The true objects with the largest shares of VOI split, and the segments with those of VOI merge."""

    def voxels_of(entry: int) -> np.ndarray:
        z = int(overlap.section[entry])
        where = slice(z, z + 1) if per_section else slice(None)
        return (truth[where] == overlap.truth[entry]) & (prediction[where] == overlap.prediction[entry])

    def listed(wholes: np.ndarray, parts: np.ndarray, names: tuple[str, str]) -> list[dict[str, Any]]:
        groups = overlap.groups(wholes)
        bits = np.bincount(groups, surprise(overlap, groups))
        errors = []
        for group in np.argsort(-bits, kind="stable")[: min(count, np.count_nonzero(bits))]:
            entries = np.flatnonzero(groups == group)
            entries = entries[np.argsort(-overlap.voxels[entries], kind="stable")]
            z, y, x = _place(voxels_of(entries[0]), voxels_of(entries[1]))
            errors.append(
                {
                    names[0]: wholes[entries[0]].item(),
                    names[1]: parts[entries[:_PARTS_SHOWN]].tolist(),
                    "voxels": overlap.voxels[entries[:_PARTS_SHOWN]].tolist(),
                    "parts": len(entries),
                    "bits": float(bits[group]),
                    "share": float(bits[group] / bits.sum()),
                    "position": [z + int(overlap.section[entries[0]]), y, x],
                }
            )
        return errors

    return {
        "worst_splits": listed(overlap.truth, overlap.prediction, ("object", "segments")),
        "worst_merges": listed(overlap.prediction, overlap.truth, ("segment", "objects")),
    }
