"""Score segments, and list the errors that cost most, each with a place to look."""

from collections.abc import Iterator

import numpy as np

from volnet.geometry import Box
from volnet.jobs.sharing import Arrays
from volnet.metrics.objects import Matching
from volnet.metrics.options import USUAL_IOU
from volnet.metrics.scores import Overlap, score, summed, surprise
from volnet.metrics.titles import ERROR_SIDES, VOI_ERRORS, Report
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


def _are(ids: tuple[int, int], prediction: np.ndarray, truth: np.ndarray) -> np.ndarray:
    return (prediction == ids[0]) & (truth == ids[1])


class _Search:
    """Looks for a voxel of an error's second part: amid those that touch the largest, or else amid all.

    An error of one part gives it twice.
    """

    def __init__(self, overlap: Overlap, entries: np.ndarray, truth: Truth) -> None:
        self.larger, self.smaller = ((overlap.prediction[each], overlap.truth[each]) for each in entries[:2])
        self.section, self.truth = int(overlap.section[entries[1]]), truth
        self.found = dict.fromkeys((True, False), np.zeros(0, int))  # by whether they touch

    def concerns(self, table: Overlap) -> bool:
        return self.section in table.section[_are(self.smaller, table.prediction, table.truth)]

    def visit(
        self, block: Box, around: Box, prediction: np.ndarray, truth: np.ndarray
    ) -> Iterator[tuple[bool, np.ndarray]]:
        """The voxels of a block that touch, and those that do not. The arrays hold the box `around` it."""
        if self.truth.per_section:
            block = Box((self.section, *block.start[1:]), (self.section + 1, *block.stop[1:]))
        own = block.relative_to(around)
        here = _are(self.smaller, prediction[own.slices], truth[own.slices])
        for z in np.flatnonzero(here.any(axis=(1, 2))).tolist():  # by section, since indices are large
            y, x = np.nonzero(here[z])
            at = [np.full(len(y), z + own.start[0]), y + own.start[1], x + own.start[2]]
            flat = np.ravel_multi_index(at, around.shape)
            touching = np.zeros(len(flat), bool)
            for axis in range(int(self.truth.per_section), 3) if self.larger != self.smaller else ():
                for step in (-1, 1):
                    inside = at[axis] != (0 if step < 0 else around.shape[axis] - 1)
                    other = flat + inside * (step * prediction.strides[axis] // prediction.itemsize)
                    touching |= _are(self.larger, prediction.take(other), truth.take(other))
            positions = np.ravel_multi_index([*map(np.add, at, around.start)], self.truth.box.shape)
            yield from ((kind, positions[touching == kind]) for kind in self.found)

    def position(self) -> list[int]:
        flat = np.sort(self.found[len(self.found[True]) > 0])
        voxels = np.stack(np.unravel_index(flat, self.truth.box.shape), axis=1)
        return voxels[np.square(voxels - np.median(voxels, axis=0)).sum(axis=1).argmin()].tolist()


def _described(overlap: Overlap, kind: str, entries: np.ndarray) -> Report:
    """An error's whole and its parts, from their entries with the largest first."""
    whole, part = ERROR_SIDES[kind]
    ids = {"object": overlap.truth, "segment": overlap.prediction}
    return {
        whole: ids[whole][entries[0]].item(),
        f"{part}s": ids[part][entries[:_PARTS_SHOWN]].tolist(),
        "voxels": overlap.voxels[entries[:_PARTS_SHOWN]].tolist(),
        "parts": len(entries),
    }


def _groups(overlap: Overlap, kind: str) -> np.ndarray:
    return overlap.objects if ERROR_SIDES[kind][0] == "object" else overlap.segments


def _parts(overlap: Overlap, kind: str, group: int) -> np.ndarray:
    entries = np.flatnonzero(_groups(overlap, kind) == group)
    return entries[np.argsort(-overlap.voxels[entries], kind="stable")]


def _worst_by_voi(overlap: Overlap, truth: Truth, kind: str, most: int) -> Iterator[tuple[Report, _Search]]:
    groups = _groups(overlap, kind)
    bits = np.bincount(groups, surprise(overlap, groups))
    for group in np.argsort(-bits, kind="stable")[: min(most, np.count_nonzero(bits))]:
        entries = _parts(overlap, kind, group)
        cost = {"bits": float(bits[group]), "share": float(bits[group] / bits.sum())}
        yield _described(overlap, kind, entries) | cost, _Search(overlap, entries, truth)


def _wrong_objects(
    matching: Matching, truth: Truth, kind: str, cases: np.ndarray
) -> Iterator[tuple[Report, _Search]]:
    overlap = matching.overlap
    for case in cases:
        entries = _parts(overlap, kind, _groups(overlap, kind)[case[0]])
        fit = {"size": int(overlap.voxels[entries].sum()), "iou": float(matching.iou[entries].max())}
        yield _described(overlap, kind, entries) | fit, _Search(overlap, case, truth)


def score_table(overlap: Overlap, truth: Truth) -> Report:
    """Every score. Objects on a background are also counted by their errors."""
    matching = Matching(overlap, truth.options.iou or USUAL_IOU)
    return score(overlap) | matching.scores() | (matching.counts() if truth.on_background else {})


def score_segments(segments: Reader, truth: Truth, worst: int) -> Report:
    """The scores, with the `worst` errors of each kind. Only blocks with an error are read again."""
    tables = truth.overlaps(segments)
    overlap = summed(tables)
    if not worst:
        return score_table(overlap, truth)
    listed = {kind: list(_worst_by_voi(overlap.labelled(), truth, kind, worst)) for kind in VOI_ERRORS}
    if truth.on_background:
        matching = Matching(overlap, truth.options.iou or USUAL_IOU)
        for name, cases in matching.errors().items():
            kind = f"{name}_objects"
            listed[kind] = list(_wrong_objects(matching, truth, kind, cases[:worst]))
    _locate([search for errors in listed.values() for _, search in errors], segments, truth, tables)
    return score_table(overlap, truth) | {
        kind: [error | {"position": search.position()} for error, search in errors]
        for kind, errors in listed.items()
    }


def _locate(searches: list[_Search], segments: Reader, truth: Truth, tables: list[Overlap]) -> None:
    def look(blocks: Iterator[tuple[int, Box]]) -> Arrays:
        found: dict[str, np.ndarray] = {}
        for index, block in blocks:
            if concerned := [at for at, search in enumerate(searches) if search.concerns(tables[index])]:
                around = block.grow(1).intersect(truth.box)
                arrays = truth.beside(segments, around)
                for at in concerned:
                    for kind, positions in searches[at].visit(block, around, *arrays):
                        key = f"{at} {kind:d}"
                        found[key] = _thinned(np.concatenate([found.get(key, positions[:0]), positions]))
        return found

    for found in truth.in_parts("Locating errors", look):
        for key, positions in found.items():
            at, kind = map(int, key.split())
            kept = searches[at].found
            kept[bool(kind)] = _thinned(np.concatenate([kept[bool(kind)], positions]))


def place_errors(report: Report, box: Box, info: VolumeInfo) -> None:
    """Count positions from the prediction's first voxel, and give them in nm too where that is known."""
    for error in (error for kind in ERROR_SIDES for error in report.get(kind, ())):
        at = np.add(error["position"], box.start)
        error["position"] = at.tolist()
        error["position_nm"] = info.voxel_size and (at * info.voxel_size + (info.offset or 0)).tolist()
