"""The scores of objects on a background, where a true 0 and a predicted 0 both mean "no object".

They are F1 at an IoU, as in StarDist's `matching`, panoptic quality (Kirillov et al., 2019), the Cell
Tracking Challenge's SEG, and the IoU of the foreground.
"""

import numpy as np
import scipy

from volnet.metrics.scores import Overlap

USUAL_IOU = 0.5


class Matching:
    """True objects and predicted segments, paired one to one where their IoU is `iou` or more.

    The arrays have a value for each entry of the table.
    """

    def __init__(self, overlap: Overlap, iou: float) -> None:
        self.overlap, voxels = overlap, overlap.voxels
        self.objects, self.segments = overlap.groups(overlap.truth), overlap.groups(overlap.prediction)
        self.in_object, self.in_segment = overlap.truth != 0, overlap.prediction != 0
        self.object_size, self.segment_size = (
            np.bincount(groups, voxels)[groups] for groups in (self.objects, self.segments)
        )
        self.in_both = self.in_object & self.in_segment
        self.iou = self.in_both * voxels / (self.object_size + self.segment_size - voxels)
        near = np.flatnonzero(self.iou >= iou)
        self.matches = near[_one_to_one(self.objects[near], self.segments[near], self.iou[near])]
        self.true_count = len(np.unique(self.objects[self.in_object]))
        self.predicted_count = len(np.unique(self.segments[self.in_segment]))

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


def object_scores(overlap: Overlap, iou: float = USUAL_IOU) -> dict[str, float]:
    return Matching(overlap, iou).scores()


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
