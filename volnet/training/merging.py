"""Learn merging from the validation volumes, whose predictions have the faults that new data will have."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import xlogy

from volnet.geometry import Box, Spacing
from volnet.kernels.graph.pairs import A, B
from volnet.metrics.scores import Overlap
from volnet.segmentation.learned.features import Segments
from volnet.segmentation.learned.fitting import fit_model
from volnet.segmentation.learned.model import FEATURES, MergingModel
from volnet.segmentation.learned.phases import PLAIN_FLOOR, plain_phase

# The model will meet segments at every stage. These are multiples of `favour_small`, each with a floor.
_STAGES = ((1, PLAIN_FLOOR), (0, PLAIN_FLOOR), (16, PLAIN_FLOOR), (1, 0.55), (1, 0.4))
_STAKE_POWER = 0.75  # with 1, a few pairs of large segments would decide all
_LEAST_CONTACTS, _LEAST_OF_A_KIND = 500, 50


@dataclass(frozen=True)
class LabelledGraph:
    """The `Contacts` of one volume's fragments, and their overlap with its true objects."""

    box: Box
    sizes: np.ndarray
    rows: np.ndarray
    voxel_size: Spacing | None
    overlap: Overlap

    def contacts(self, *, saved: bool = False) -> np.ndarray:
        return self.rows.copy()


class Examples(NamedTuple):
    features: dict[str, np.ndarray]
    same: np.ndarray
    weights: np.ndarray


def examples(segments: Segments, overlap: Overlap) -> Examples:
    """The contacts between labelled segments.

    What a merge takes off VOI's split and adds to its merge has a fixed sum, the stake. `same` is the share
    of the first: 1 within an object, 0 between two, and above a half for any merge that lowers VOI.
    """
    table = overlap.labelled()
    shape = len(segments.sizes), table.objects.max() + 1
    voxels = sparse.csr_array(
        (table.voxels.astype(float), (segments.ids[table.prediction], table.objects)), shape
    )
    sizes = voxels.sum(axis=1)
    rows = segments.rows[(sizes[segments.rows[:, :2]] > 0).all(axis=1)]

    def order(counts: sparse.csr_array) -> np.ndarray:
        return sparse.csr_array(
            (xlogy(counts.data, counts.data), counts.indices, counts.indptr), counts.shape
        ).sum(axis=1)

    (a, b), (n, m) = (rows[:, A], rows[:, B]), sizes[rows[:, :2].T]
    stake, own = xlogy(n + m, n + m) - xlogy(n, n) - xlogy(m, m), order(voxels)
    same = (order(voxels[a] + voxels[b]) - own[a] - own[b]) / stake
    return Examples(segments.features(rows), same.clip(0, 1), (n * m / (n + m)) ** _STAKE_POWER)


def learn_merging(graphs: Sequence[LabelledGraph], favour: float) -> MergingModel | None:
    """None where the contacts that plain merging leaves in doubt are too few to learn from."""

    def at_stage(times: float, floor: float) -> list[Examples]:
        stages = (plain_phase(each, each.voxel_size, times * favour, floor)[0] for each in graphs)
        return [examples(segments, each.overlap) for segments, each in zip(stages, graphs, strict=True)]

    found = at_stage(*_STAGES[0])
    kinds = np.bincount(np.concatenate([each.same > 0.5 for each in found]), minlength=2)
    if kinds.sum() < _LEAST_CONTACTS or kinds.min() < _LEAST_OF_A_KIND:
        return None
    features, same, weights = zip(
        *found, *(each for stage in _STAGES[1:] for each in at_stage(*stage)), strict=True
    )
    joined = {name: np.concatenate([each[name] for each in features]) for name in FEATURES}
    return fit_model(joined, np.concatenate(same), np.concatenate(weights))
