"""The contingency table of a segmentation against the truth, and the scores that follow from it.

They are the variation of information (Meila, 2007), Rand errors and the CREMI score.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volnet.kernels.graph.pairs import COUNT, MARK, A, B, combine, overlaps


@dataclass(frozen=True)
class Overlap:
    """An entry for each true id and predicted id that share voxels. That of two 0s may be left out.

    Where sections are scored apart, there is an entry for each section too. Otherwise `section` is 0.
    """

    section: np.ndarray
    truth: np.ndarray
    prediction: np.ndarray
    voxels: np.ndarray

    def columns(self) -> dict[str, np.ndarray]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def take(self, entries: np.ndarray | slice) -> "Overlap":
        return Overlap(*(column[entries] for column in self.columns().values()))

    def labelled(self) -> "Overlap":
        """The table of the voxels where the truth is not 0."""
        return self if self.truth.all() else self.take(self.truth != 0)

    def merged(self, ids: np.ndarray) -> "Overlap":
        """The table after each predicted id has become `ids[id]`."""
        return dataclasses.replace(self, prediction=ids[self.prediction]).pooled()

    def pooled(self) -> "Overlap":
        """The table with equal entries summed, in an order that does not depend on how they came."""
        rows = np.zeros((len(self.voxels), 5), np.int64)
        rows[:, A], rows[:, B], rows[:, COUNT] = self.objects, self.prediction, self.voxels
        rows[:, MARK] = np.arange(len(rows))  # any one of the pooled entries names them all
        rows = combine(rows)
        return dataclasses.replace(self.take(rows[:, MARK]), voxels=rows[:, COUNT])

    @functools.cached_property
    def objects(self) -> np.ndarray:
        """For each entry, the number of its true id, counted from 0 and across sections."""
        return self._numbered(self.truth)

    @functools.cached_property
    def segments(self) -> np.ndarray:
        return self._numbered(self.prediction)

    def _numbered(self, ids: np.ndarray) -> np.ndarray:
        numbers = np.unique(ids, return_inverse=True)[1]
        if not self.section.any():
            return numbers
        return np.unique(self.section * len(ids) + numbers, return_inverse=True)[1]


def _as_words(labels: np.ndarray) -> np.ndarray:
    """The ids' bits in one of the two types that the kernel is compiled for."""
    return labels.view(f"i{labels.itemsize}") if labels.itemsize >= 4 else labels.astype(np.int32)


def count_overlap(
    prediction: np.ndarray,
    truth: np.ndarray,
    *,
    known: np.ndarray | None = None,
    per_section: bool = False,
    first: int = 0,
) -> Overlap:
    """The table of two arrays, where `known` is true. Sections that are scored apart count from `first`."""
    if known is not None:
        prediction, truth = prediction * known, truth * known
    words = _as_words(truth), _as_words(prediction)
    pairs = zip(*words, strict=True) if per_section else [words]
    tables = [overlaps(*pair, outside=True) for pair in pairs]
    rows = np.concatenate(tables)
    section = np.repeat(np.arange(len(tables)) + first * per_section, [len(table) for table in tables])
    return Overlap(
        section, rows[:, A].astype(truth.dtype), rows[:, B].astype(prediction.dtype), rows[:, COUNT]
    )


def joined(tables: Sequence[Overlap]) -> Overlap:
    """One table after another."""
    columns = zip(*(table.columns().values() for table in tables), strict=True)
    return tables[0] if len(tables) == 1 else Overlap(*map(np.concatenate, columns))


def summed(tables: Sequence[Overlap]) -> Overlap:
    """The table of a volume, from those of its blocks."""
    return joined(tables).pooled()


def surprise(overlap: Overlap, groups: np.ndarray) -> np.ndarray:
    """Each entry's share, in bits, of the entropy within its group: its object (split) or segment (merge)."""
    totals = np.bincount(groups, overlap.voxels)
    return overlap.voxels / overlap.voxels.sum() * np.log2(totals[groups] / overlap.voxels)


def missed(overlap: Overlap) -> np.ndarray:
    """For each true object that is mostly 0 in the prediction, the entry of that part."""
    sizes = np.bincount(overlap.objects, overlap.voxels)[overlap.objects]
    return np.flatnonzero((overlap.truth != 0) & (overlap.prediction == 0) & (2 * overlap.voxels > sizes))


def _pairs(sizes: np.ndarray) -> float:
    """The pairs of distinct voxels within groups of these sizes."""
    return float((sizes * (sizes - 1.0)).sum() / 2)


def _lost(kept: float, of: float) -> float:
    return max(1 - kept / of, 0.0) if of else 0.0


def score(overlap: Overlap) -> dict[str, float]:
    """The scores where the truth is not 0, which it must be somewhere. All are errors: 0 is perfect."""
    overlap = overlap.labelled()
    objects, segments = overlap.objects, overlap.segments
    split, merge = (float(surprise(overlap, groups).sum()) for groups in (objects, segments))
    both = _pairs(overlap.voxels)
    true, predicted, possible = (
        _pairs(np.bincount(groups, overlap.voxels)) for groups in (objects, segments, overlap.section)
    )
    adapted = _lost(2 * both, true + predicted)
    return {
        "voi_split": split,
        "voi_merge": merge,
        "voi": split + merge,
        "adapted_rand_error": adapted,
        "rand_split": _lost(both, true),
        "rand_merge": _lost(both, predicted),
        "rand_error": max(true + predicted - 2 * both, 0.0) / max(possible, 1),
        "cremi_score": math.sqrt((split + merge) * adapted),
        "voxels": int(overlap.voxels.sum()),
        "objects": int(objects.max()) + 1,
        "segments": int(segments.max()) + 1,
        "unlabelled": float(overlap.voxels[overlap.prediction == 0].sum() / overlap.voxels.sum()),
        "missed": len(missed(overlap)),
    }
