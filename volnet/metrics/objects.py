"""The scores of objects on a background, where a true 0 and a predicted 0 both mean "no object".

They are F1 at an IoU, as in StarDist's `matching`, panoptic quality (Kirillov et al., 2019), the Cell
Tracking Challenge's SEG, and the IoU of the foreground.
"""

import numpy as np
import scipy

from volnet.metrics.options import USUAL_IOU
from volnet.metrics.scores import Overlap, missed


class Matching:
    """True objects and predicted segments, paired one to one where their IoU is `iou` or more.

    The arrays have a value for each entry of the table.
    """

    def __init__(self, overlap: Overlap, iou: float) -> None:
        self.overlap, voxels = overlap, overlap.voxels
        self.objects, self.segments = overlap.objects, overlap.segments
        self.in_object, self.in_segment = overlap.truth != 0, overlap.prediction != 0
        self.object_size, self.segment_size = (
            np.bincount(groups, voxels)[groups] for groups in (self.objects, self.segments)
        )
        self.in_both = self.in_object & self.in_segment
        self.iou = self.in_both * voxels / (self.object_size + self.segment_size - voxels)
        near = np.flatnonzero(self.iou >= iou)
        self.matches = near[_one_to_one(self.objects[near], self.segments[near], self.iou[near])]
        self.true_count = int(np.count_nonzero(np.bincount(self.objects, self.in_object)))
        self.predicted_count = int(np.count_nonzero(np.bincount(self.segments, self.in_segment)))

    def scores(self) -> dict[str, float]:
        """1 is perfect. A ratio of nothing to nothing is 0, unless neither side has any object."""
        voxels, both = self.overlap.voxels, self.true_count + self.predicted_count
        ratios = {
            "f1": (2 * len(self.matches), both),
            "precision": (len(self.matches), self.predicted_count),
            "recall": (len(self.matches), self.true_count),
            "panoptic_quality": (2 * self.iou[self.matches].sum(), both),
            "seg": (self.iou[2 * voxels > self.object_size].sum(), self.true_count),
            "foreground_iou": (voxels[self.in_both].sum(), voxels[self.in_object | self.in_segment].sum()),
        }
        return {key: float(part / whole if whole else not both) for key, (part, whole) in ratios.items()}

    def errors(self) -> dict[str, np.ndarray]:
        """For each kind of error, a row of two entries for each case, with the largest cases first.

        They are the two largest parts of a split or a merge. Other kinds have their largest part twice.
        An object that is not missed has a main segment, which is the one that holds most of it.
        """
        objects, segments, voxels = self.objects, self.segments, self.overlap.voxels
        by_size = np.argsort(-voxels, kind="stable")
        blank = missed(self.overlap)
        found = self.in_both & ~np.isin(objects, objects[blank])
        main = _firsts(by_size[found[by_size]], objects)
        spare = self.in_segment & ~np.isin(segments, segments[main])
        others = _firsts(by_size[spare[by_size]], segments)
        false = others[~self.in_object[others] & ~np.isin(segments[others], segments[self.matches])]
        split = _first_two(np.concatenate([main, others[found[others]]]), objects)
        merged = _first_two(main, segments)
        explained = np.isin(objects[main], objects[np.concatenate([self.matches, split[:, 0]])])
        misshapen = main[~explained & ~np.isin(segments[main], segments[merged[:, 0]])]
        cases = {"missed": blank, "false": false, "split": split, "merged": merged, "misshapen": misshapen}
        rows = {kind: each if each.ndim == 2 else np.stack([each, each], 1) for kind, each in cases.items()}
        return {kind: each[np.argsort(-voxels[each[:, 1]], kind="stable")] for kind, each in rows.items()}

    def counts(self) -> dict[str, int]:
        errors = {kind: len(cases) for kind, cases in self.errors().items()}
        return {"predicted": self.predicted_count, "matched": len(self.matches), **errors}


def object_scores(overlap: Overlap, iou: float = USUAL_IOU) -> dict[str, float]:
    return Matching(overlap, iou).scores()


def _firsts(entries: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Of these entries the first in each group, in the order in which they came."""
    return entries[np.sort(np.unique(groups[entries], return_index=True)[1])]


def _first_two(entries: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """For each group that has several of these entries, a row of its first two."""
    entries = entries[np.argsort(groups[entries], kind="stable")]
    _, starts, counts = np.unique(groups[entries], return_index=True, return_counts=True)
    return entries[starts[counts > 1, None] + np.arange(2)]


def _one_to_one(objects: np.ndarray, segments: np.ndarray, iou: np.ndarray) -> np.ndarray:
    """Which pairs to keep: as many as can be, and of such choices the one with the greatest sum of IoUs."""
    kept = (np.bincount(objects)[objects] == 1) & (np.bincount(segments)[segments] == 1)
    if len(contested := np.flatnonzero(~kept)):  # none are above an IoU of 0.5
        rows, columns = (np.unique(each[contested], return_inverse=True)[1] for each in (objects, segments))
        shape, at = (rows.max() + 1, columns.max() + 1), (rows.astype(np.int32), columns.astype(np.int32))
        gains = scipy.sparse.coo_matrix((2 + iou[contested] / (2 * shape[0]), at), shape)
        # Each object also has a column of its own, which stands for no match.
        choices = scipy.sparse.hstack([gains, scipy.sparse.identity(shape[0])], "csr")
        partners = scipy.sparse.csgraph.min_weight_full_bipartite_matching(choices, maximize=True)[1]
        kept[contested] = partners[rows] == columns
    return kept
