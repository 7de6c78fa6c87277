"""The scores that count the background, against their definitions and worked examples."""

import numpy as np
import pytest
from affinity_samples import seeds
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from volnet.metrics.objects import object_scores
from volnet.metrics.scores import count_overlap

KEYS = ("f1", "precision", "recall", "panoptic_quality", "seg", "foreground_iou")


def scored(prediction, truth, iou=0.5):
    return object_scores(count_overlap(np.array(prediction), np.array(truth)), iou)


def by_definition(prediction, truth, least):
    objects, segments = ([ids == each for each in np.unique(ids) if each] for ids in (truth, prediction))
    iou = np.array([[(a & b).sum() / (a | b).sum() for b in segments] for a in objects])
    covers = np.array([[(a & b).sum() > a.sum() / 2 for b in segments] for a in objects])
    paired = iou[linear_sum_assignment((iou >= least) * (100 + iou), maximize=True)]
    paired = paired[paired >= least]
    tp, fp, fn = len(paired), len(segments) - len(paired), len(objects) - len(paired)
    return {
        "f1": 2 * tp / (2 * tp + fp + fn),
        "precision": tp / (tp + fp),
        "recall": tp / (tp + fn),
        "panoptic_quality": paired.sum() / (tp + fp / 2 + fn / 2),
        "seg": (iou * covers).sum(axis=1).mean(),
        "foreground_iou": ((truth != 0) & (prediction != 0)).sum() / ((truth != 0) | (prediction != 0)).sum(),
    }


def runs(rng, ids):
    return np.sort(rng.integers(1, ids, 60)).reshape(3, 4, 5) * (rng.random((3, 4, 5)) < 0.85)


@given(seeds, st.sampled_from([0.01, 0.1, 0.25, 1 / 3, 0.5, 0.75, 1]))
def test_scores_follow_their_definitions_after_any_merging(seed, iou):
    rng = np.random.default_rng(seed)
    fragments, truth, known = runs(rng, 20), runs(rng, 9), rng.random((3, 4, 5)) < 0.9
    ids = np.sort(rng.integers(0, 10, 20)) * (np.arange(20) % 7 > 0)
    found = object_scores(count_overlap(fragments, truth, known=known).merged(ids), iou)
    assert found == pytest.approx(by_definition(ids[fragments][known], truth[known], iou))


def test_a_worked_example():
    truth = [1, 1, 1, 1, 0, 0, 2, 2, 2, 0, 0, 0, 3, 3, 0, 0]
    found = [5, 5, 5, 0, 0, 0, 6, 6, 0, 6, 6, 0, 0, 0, 7, 8]  # IoUs of 3/4 and 2/5, one missed, two false
    expected = 2 / 7, 1 / 4, 1 / 3, 0.75 / 3.5, (0.75 + 0.4) / 3, 5 / 13
    assert scored(found, truth) == pytest.approx(dict(zip(KEYS, expected, strict=True)))


def test_exactly_the_threshold_matches_once_and_exactly_half_is_no_seg():
    halves = scored([1, 1, 2, 2, 0], [1, 1, 1, 1, 0])
    assert (halves["recall"], halves["precision"], halves["seg"]) == (1, 0.5, 0)


def test_more_matches_go_before_the_best_one():
    truth, found = [1] * 8 + [2] * 2, [3] * 2 + [4] * 8  # IoUs of 1/4, 6/10 and 1/4
    assert scored(found, truth, 0.25)["f1"] == 1 and scored(found, truth, 0.3)["f1"] == 0.5


@pytest.mark.parametrize(
    ("found", "truth", "score"), [([0, 0], [0, 1], 0), ([0, 1], [0, 0], 0), ([0, 0], [0, 0], 1)]
)
def test_empty_volumes_have_scores(found, truth, score):
    assert scored(found, truth) == dict.fromkeys(KEYS, score)
