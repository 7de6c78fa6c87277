"""The splits and merges that cost most, each with a place to look."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from volnet.geometry import Box
from volnet.metrics.overlap import Overlap
from volnet.metrics.scores import surprise
from volnet.metrics.scoring import Reader, Truth

_PARTS_SHOWN = 5
_SAMPLE = 4096  # voxels
_SHUFFLE = np.uint64(0x9E3779B97F4A7C15)


def _thinned(positions: np.ndarray) -> np.ndarray:
    """A sample of flat indices, which is the same in whatever groups they are offered."""
    if len(positions) <= _SAMPLE:
        return positions
    return positions[np.argpartition(positions.astype(np.uint64) * _SHUFFLE, _SAMPLE)[:_SAMPLE]]


@dataclass
class _Search:
    """Looks for a voxel of the smaller of two entries: amid those that touch the larger, or else amid all."""

    overlap: Overlap
    larger: int
    smaller: int
    per_section: bool
    found: dict[bool, np.ndarray] = field(
        default_factory=lambda: dict.fromkeys((True, False), np.zeros(0, int))
    )

    def concerns(self, table: Overlap) -> bool:
        same = [
            getattr(table, name) == getattr(self.overlap, name)[self.smaller]
            for name in ("section", "truth", "prediction")
        ]
        return bool(np.logical_and.reduce(same).any())

    def visit(self, block: Box, around: Box, volume: Box, prediction: np.ndarray, truth: np.ndarray) -> None:
        """Look in a block. The arrays hold the box `around` it."""
        overlap = self.overlap
        if self.per_section:
            z = int(overlap.section[self.smaller])
            block = Box((z, *block.start[1:]), (z + 1, *block.stop[1:]))
        own = block.relative_to(around)
        here = prediction[own.slices] == overlap.prediction[self.smaller]
        here &= truth[own.slices] == overlap.truth[self.smaller]
        for z in np.flatnonzero(here.any(axis=(1, 2))).tolist():  # by section, since indices are large
            y, x = np.nonzero(here[z])
            at = [np.full(len(y), z + own.start[0]), y + own.start[1], x + own.start[2]]
            flat = np.ravel_multi_index(at, around.shape)
            touching = np.zeros(len(flat), bool)
            for axis in range(int(self.per_section), 3):
                for step in (-1, 1):
                    inside = at[axis] != (0 if step < 0 else around.shape[axis] - 1)
                    other = flat + inside * (step * prediction.strides[axis] // prediction.itemsize)
                    touching |= (prediction.take(other) == overlap.prediction[self.larger]) & (
                        truth.take(other) == overlap.truth[self.larger]
                    )
            positions = np.ravel_multi_index([*map(np.add, at, around.start)], volume.shape)
            for kind, kept in self.found.items():
                self.found[kind] = _thinned(np.concatenate([kept, positions[touching == kind]]))

    def position(self, volume: Box) -> list[int]:
        flat = np.sort(self.found[len(self.found[True]) > 0])
        voxels = np.stack(np.unravel_index(flat, volume.shape), axis=1)
        return voxels[np.square(voxels - np.median(voxels, axis=0)).sum(axis=1).argmin()].tolist()


def _listed(
    overlap: Overlap, wholes: np.ndarray, parts: np.ndarray, names: tuple[str, str], truth: Truth
) -> Iterator[tuple[dict[str, Any], _Search]]:
    groups = overlap.groups(wholes)
    bits = np.bincount(groups, surprise(overlap, groups))
    for group in np.argsort(-bits, kind="stable")[: min(truth.scoring.worst, np.count_nonzero(bits))]:
        entries = np.flatnonzero(groups == group)
        entries = entries[np.argsort(-overlap.voxels[entries], kind="stable")]
        error = {
            names[0]: wholes[entries[0]].item(),
            names[1]: parts[entries[:_PARTS_SHOWN]].tolist(),
            "voxels": overlap.voxels[entries[:_PARTS_SHOWN]].tolist(),
            "parts": len(entries),
            "bits": float(bits[group]),
            "share": float(bits[group] / bits.sum()),
        }
        yield error, _Search(overlap, entries[0], entries[1], truth.scoring.per_section)


def worst_errors(
    overlap: Overlap, tables: Sequence[Overlap], prediction: Reader, truth: Truth
) -> dict[str, list[dict[str, Any]]]:
    """The true objects with the largest shares of VOI split, and the segments with those of VOI merge.

    `tables` are those of the blocks, and `overlap` is their sum. Only blocks with an error are read again.
    """
    splits = list(_listed(overlap, overlap.truth, overlap.prediction, ("object", "segments"), truth))
    merges = list(_listed(overlap, overlap.prediction, overlap.truth, ("segment", "objects"), truth))
    volume = truth.tiling.box
    for block, table in zip(truth.blocks("Locating errors"), tables, strict=True):
        if searches := [search for _, search in splits + merges if search.concerns(table)]:
            around = block.grow(1).intersect(volume)
            arrays = prediction(around), truth.scored(around)
            for search in searches:
                search.visit(block, around, volume, *arrays)
    return {
        key: [error | {"position": search.position(volume)} for error, search in errors]
        for key, errors in (("worst_splits", splits), ("worst_merges", merges))
    }
