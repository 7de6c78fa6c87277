"""Agglomeration: merge the watershed's fragments, in the order of the scores of their contacts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from volnet.affinities.layouts import Offsets
from volnet.errors import InputError
from volnet.geometry import Triple, triple
from volnet.kernels import graph as kernels
from volnet.options import number, option
from volnet.segmentation.learned.model import ATTRIBUTE, THRESHOLD, MergingModel
from volnet.segmentation.methods.base import stated
from volnet.segmentation.methods.watershed import Watershed
from volnet.segmentation.regions import Fragments, RegionGraph, Scoring, in_parts
from volnet.volumes import Volume

FAVOUR_SMALL = 4000  # voxels, at most. Chosen on the training volume of FIB-25
_LARGE_OBJECT = 32_000  # voxels, from which on all of that is favoured
_LIKELY = 0.6


@dataclass(frozen=True)
class Agglomerate(Watershed):
    name = "agglomerate"
    threshold = 0.5
    sweep = (0.01, 0.02, *(step / 20 for step in range(1, 20)), 0.98)  # one agglomeration serves them all
    merges = True
    merge_options = ("quantile", "favour_small", "long_range", "learned")

    quantile: float | None = option(
        None,
        "Score a contact by this quantile of its affinities: 0.5 is the median.  "
        "[default: as the file states, else their mean]",
        number(float, 0, 1),
        "Q",
        shapes=True,
    )
    favour_small: int | None = option(
        None,
        "Double the odds of a merge for a segment of this size, and more for smaller ones. "
        f"0 favours none.  [default: from the size of the objects, up to {FAVOUR_SMALL}]",
        number(int),
        "VOXELS",
        shapes=True,
    )
    long_range: bool | None = option(
        None, "Whether long-range channels count in a contact's score.  [default: they do not]", shapes=True
    )
    learned: bool = option(
        False, "Score contacts by the merging model that training stored in the file.", shapes=True
    )
    model: MergingModel | None = None

    def values(self) -> dict[str, Any]:
        values = super().values()
        if not values.pop("model", None):
            del values["learned"]
        return values

    def as_trained(self, volume: Volume, thresholds: Sequence[float]) -> Self:
        size, chosen = stated(volume, "favour_small", 2**62), volume.info.attrs.get("threshold")
        if size is None and chosen is not None and self.is_trained(volume.info.attrs):
            size = FAVOUR_SMALL if all(each == chosen for each in thresholds) else None
        quantile = stated(volume, "quantile") if self.quantile is None else self.quantile
        method = replace(super().as_trained(volume, thresholds), quantile=quantile, model=self._model(volume))
        return replace(method, favour_small=size and int(size)) if self.favour_small is None else method

    def _model(self, volume: Volume) -> MergingModel | None:
        if not self.learned:
            return None
        if self.quantile is not None or self.favour_small is not None or self.long_range:
            raise InputError(
                "--quantile, --favour-small and --long-range are other scores. Leave out --learned."
            )
        if (stored := volume.info.attrs.get(ATTRIBUTE)) is None:
            raise InputError(
                f"{volume.name} has no merging model, which training fits to dense validation labels with "
                "enough contacts. Leave out --learned."
            )
        return MergingModel.read(stored, volume.name)

    def usual_threshold(self, volume: Volume) -> float | None:
        return THRESHOLD if self.model else super().usual_threshold(volume)

    def is_trained(self, attrs: Mapping[str, Any]) -> bool:
        # Version 1 stated no size, and chose its thresholds with the largest.
        same_size = self.favour_small in (None, attrs.get("favour_small", FAVOUR_SMALL))
        same_score = self.quantile in (None, attrs.get("quantile")) and not self.long_range
        return super().is_trained(attrs) and same_size and same_score

    def halo(self, offsets: Offsets) -> tuple[Triple, Triple]:
        ends = np.array([(-1, -1, -1), (0, 0, 0), *(offsets if self.long_range else ())])
        return triple(-ends.min(axis=0)), triple(ends.max(axis=0))

    def voxel_bytes(self, channels: int) -> int:
        return 17

    @property
    def scoring(self) -> Scoring:
        return Scoring(
            bool(self.long_range), histograms=self.quantile is not None, whole_marks=bool(self.model)
        )

    def merge(self, fragments: Fragments, floor: float | None) -> RegionGraph:
        if self.model:
            from volnet.segmentation.learned.phases import merge_in_phases  # which loads numba

            return merge_in_phases(
                fragments, self.voxel_size, float(self.favour_small or 0), self.model, floor
            )
        rows, sizes = fragments.contacts(saved=floor is None), fragments.sizes
        favour = favoured_size(_object_sizes(rows, sizes)) if self.favour_small is None else self.favour_small
        rule = kernels.merging.Rule(fragments.histograms(rows), self.quantile or 0.0, float(favour))
        saved: tuple[np.ndarray, ...] = ()
        if floor is None:  # now, since merging uses up the tables
            touching = rows[:, kernels.pairs.MARK] > 0
            saved = rows[touching], kernels.merging.score_contacts(rows, sizes, rule)[touching]
        merges, scores = kernels.merging.merge_regions(rows, sizes, rule, floor=floor or 0.0)
        # Long-range edges can lift a later score above an earlier one, which it still has to wait for.
        return RegionGraph(merges, np.minimum.accumulate(scores), *saved)


def favoured_size(sizes: np.ndarray, counts: np.ndarray | None = None) -> int:
    """`favour_small` for objects of these sizes. It falls with the square of the median voxel's object.

    With `counts`, there are so many objects of each size.
    """
    order = np.argsort(sizes)
    total = np.cumsum((sizes if counts is None else sizes * counts)[order])
    typical = sizes[order[np.searchsorted(total, total[-1] / 2)]]
    return int(FAVOUR_SMALL * min(typical / _LARGE_OBJECT, 1) ** 2)


def likely_pairs(rows: np.ndarray) -> np.ndarray:
    """The contacts that join regions into the objects whose sizes decide `favour_small`."""
    _, _, count, mark, total = rows.T
    return rows.compress((mark > 0) & (total > _LIKELY * 255.0 * count), axis=0)[:, :2].astype(np.int64)


def _object_sizes(rows: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Roughly, and rather too large: the sizes of the regions once all likely contacts have joined them."""
    parent = kernels.sets.new_sets(len(sizes))
    for part in in_parts(rows):
        kernels.sets.join_pairs(parent, likely_pairs(part))
    return np.bincount(kernels.sets.number_sets(parent), sizes)
