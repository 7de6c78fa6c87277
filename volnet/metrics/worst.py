"""The splits and merges that cost most, each with a place to look."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from volnet.geometry import Box
from volnet.metrics.scores import Overlap, surprise
from volnet.metrics.titles import ERROR_SIDES
from volnet.metrics.truth import Reader, Truth
from volnet.volumes import VolumeInfo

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
    overlap: Overlap, whole: str, part: str, most: int
) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
    """The worst errors of one kind, each with the entries of its parts, the largest first."""
    ids = {"object": overlap.truth, "segment": overlap.prediction}
    groups = overlap.groups(ids[whole])
    bits = np.bincount(groups, surprise(overlap, groups))
    for group in np.argsort(-bits, kind="stable")[: min(most, np.count_nonzero(bits))]:
        entries = np.flatnonzero(groups == group)
        entries = entries[np.argsort(-overlap.voxels[entries], kind="stable")]
        error = {
            whole: ids[whole][entries[0]].item(),
            f"{part}s": ids[part][entries[:_PARTS_SHOWN]].tolist(),
            "voxels": overlap.voxels[entries[:_PARTS_SHOWN]].tolist(),
            "parts": len(entries),
            "bits": float(bits[group]),
            "share": float(bits[group] / bits.sum()),
        }
        yield error, entries


def worst_errors(
    overlap: Overlap, tables: Sequence[Overlap], prediction: Reader, truth: Truth, most: int
) -> dict[str, list[dict[str, Any]]]:
    """The true objects with the largest shares of VOI split, and the segments with those of VOI merge.

    `tables` are those of the blocks, and `overlap` is their sum. Only blocks with an error are read again.
    """
    found = [
        (kind, error, _Search(overlap, entries[0], entries[1], truth.per_section))
        for kind, sides in ERROR_SIDES.items()
        for error, entries in _listed(overlap, *sides, most)
    ]
    for block, table in zip(truth.blocks("Locating errors"), tables, strict=True):
        if searches := [search for _, _, search in found if search.concerns(table)]:
            around = block.grow(1).intersect(truth.box)
            arrays = prediction(around), truth.scored(around)
            for search in searches:
                search.visit(block, around, truth.box, *arrays)
    report: dict[str, list[dict[str, Any]]] = {kind: [] for kind in ERROR_SIDES}
    for kind, error, search in found:
        report[kind].append(error | {"position": search.position(truth.box)})
    return report


def place_errors(report: dict[str, Any], box: Box, info: VolumeInfo) -> None:
    """Count positions from the prediction's first voxel, and give them in nm too where that is known."""
    for error in (error for kind in ERROR_SIDES for error in report.get(kind, ())):
        at = np.add(error["position"], box.start)
        error["position"] = at.tolist()
        error["position_nm"] = info.voxel_size and (at * info.voxel_size + (info.offset or 0)).tolist()
