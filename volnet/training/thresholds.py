"""Choose how a prediction is segmented, by its scores against coded labels.

Dense objects are scored by VOI. Objects on a background are scored by panoptic quality, which counts it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from scipy import ndimage

from volnet.affinities.edges import Affinities
from volnet.geometry import Spacing
from volnet.kernels.graph.running import using_threads
from volnet.metrics.objects import object_scores
from volnet.metrics.scores import count_overlap, score
from volnet.segmentation.background import USUAL_BACKGROUND, in_objects
from volnet.segmentation.cuts import cuts_in_memory
from volnet.segmentation.methods.agglomerate import Agglomerate
from volnet.targets.codes import OTHER, UNKNOWN
from volnet.training.data.objects import painted_objects
from volnet.training.merging import LabelledGraph
from volnet.training.objectives.objective import Objective

THRESHOLDS = tuple(step / 40 for step in range(1, 40))
_BACKGROUNDS = tuple(step / 20 for step in range(1, 20))
_DENSE_SCORES = ("voi", "voi_split", "voi_merge", "adapted_rand_error")
# One merge can decide a small volume's score, so a threshold is scored with its neighbours within about this.
_SMOOTHING = 0.05
# Where the mean affinity best parts dense objects in 3D, after a loss with and without balance.
_BALANCED, _UNBALANCED = 0.35, 0.7
_FEW_SPLITS, _MARGIN = 0.05, 0.125
SADDLE = 0.9
"""The quantile for a depth. Every contact is low at the rim, so only its top tells one object from two."""

Curves = dict[str, np.ndarray]
"""Each score at each of the `THRESHOLDS`."""


def chosen_method(voxel_size: Spacing | None, chosen: Mapping[str, Any]) -> Agglomerate:
    """The method with those of its options that are among the `chosen` values."""
    return Agglomerate(voxel_size, **{key: chosen[key] for key in chosen.keys() & Agglomerate.declared()})


def _doubt(levels: Sequence[float], usual: float, objects: float) -> np.ndarray:
    """What a level must gain over the usual one: up to one object's share, which chance can give or take.

    A dense volume counts as one object, since one merge can decide its VOI.
    """
    return (np.subtract(levels, usual) / 0.5) ** 2 / objects


def choose_background(affinities: Affinities, codes: np.ndarray, count: float) -> float:
    """The level at which the foreground has the best IoU with the `count` coded objects."""
    objects, known = codes > 0, codes >= 0

    def iou(level: float) -> float:
        found = known if (above := in_objects(affinities, level)) is None else above & known
        return np.count_nonzero(found & objects) / np.count_nonzero(found | objects)

    # Only a foreground is a probability. For balanced affinities, the usual level just breaks ties.
    doubt = _doubt(_BACKGROUNDS, USUAL_BACKGROUND, 1e9 if affinities.foreground is None else count)
    merits = list(map(iou, _BACKGROUNDS)) - doubt
    return _BACKGROUNDS[merits.argmax()]


def score_cuts(
    affinities: Affinities, codes: np.ndarray, method: Agglomerate, per_section: bool
) -> tuple[Curves, LabelledGraph | None]:
    """With the graph to learn merging from, if the labels are dense and have ids in 3D."""
    truth, unpainted = painted_objects(codes, per_section), codes == OTHER
    known = codes != UNKNOWN if method.background else None
    rows, overlap = [], None
    with using_threads(torch.get_num_threads()):
        for cut in cuts_in_memory(affinities, method, THRESHOLDS):
            if unpainted.any():
                # What a segment takes of unpainted tissue counts as an object of its own. So leaking into
                # that tissue is a merge, and cutting it up is no split.
                labels = cut.labels()
                completed = np.where(unpainted, labels.astype(np.int64) + truth.max(), truth)
                table = count_overlap(labels, completed, known=known, per_section=per_section)
            else:
                if overlap is None:
                    fragments = cut.fragments.read(cut.fragments.box)
                    overlap = count_overlap(fragments, truth, known=known, per_section=per_section)
                assert cut.ids is not None
                table = overlap.merged(cut.ids)
            dense = {name: value for name, value in score(table).items() if name in _DENSE_SCORES}
            rows.append((object_scores(table) if method.background else {}) | dense)
    curves, found = {name: np.array([row[name] for row in rows]) for name in rows[0]}, cut.fragments
    if overlap is None or method.background or per_section:
        return curves, None
    return curves, LabelledGraph(found.box, found.sizes, found.contacts(), method.voxel_size, overlap)


def tissue_threshold(objective: Objective) -> float:
    """For dense objects: what validation starts from. In 2D, or with ZALIS alone, it is the method's own."""
    if objective.target.per_section or objective.zalis_alone:
        return Agglomerate.threshold
    return _UNBALANCED if objective.balance == "none" else _BALANCED


def depth_threshold(ideal: Iterable[Curves]) -> float:
    """For a depth: as high as the `ideal` predictions for the training labels allow, less a margin.

    A high one parts more of the objects that touch, of which the labels may show none. It is lower for
    objects that narrow and widen again.
    """
    splits = np.mean([curves["voi_split"] for curves in ideal], axis=0)  # in which slivers count little
    highest = THRESHOLDS[np.flatnonzero(splits <= splits.min() + _FEW_SPLITS)[-1]]
    return round(max(highest - _MARGIN, THRESHOLDS[0]), 3)


def choose_threshold(
    curves: Curves, count: float = 1, usual: float = Agglomerate.threshold
) -> tuple[float, dict[str, float]]:
    """The least smoothed error, and the threshold to use with its scores, for a volume of `count` objects."""
    errors = 1 - curves["panoptic_quality"] if "panoptic_quality" in curves else curves["voi"]
    smoothed = ndimage.gaussian_filter1d(errors, _SMOOTHING / THRESHOLDS[0], mode="nearest")
    best = np.argmin(smoothed + _doubt(THRESHOLDS, usual, count))
    scores = {name: float(curve[best]) for name, curve in curves.items()}
    return float(smoothed[best]), {"threshold": THRESHOLDS[best], **scores}
