import itertools

import numpy as np
import pytest
from affinity_samples import LONG, blurred, cells, edge_list, seeds, shapes
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from skimage.metrics import adapted_rand_error, variation_of_information

from volnet import InputError, affinities_from_labels, evaluate, segment, zalis
from volnet.kernels.graph import running
from volnet.metrics.options import ScoringOptions
from volnet.metrics.truth import Truth
from volnet.volumes import ArrayVolume


def random_pair(shape, seed):
    """A prediction and a truth in which at least two objects, and two voxels of one, are scored."""
    rng = np.random.default_rng(seed)
    prediction, truth = rng.integers(0, 5, (2, *shape[:2], shape[2] + 3))
    truth[0, 0, :3], prediction[0, 0, :2] = (1, 1, 2), 1
    return prediction, truth


@given(
    shapes, seeds, st.integers(1, 4), st.sampled_from([np.uint8, np.int16, np.uint32, np.int64, ">u8", float])
)
def test_scores_equal_scikit_images(shape, seed, threads, dtype):
    prediction, truth = random_pair(shape, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "PART_SIZE", 8)
        scores = evaluate(prediction.astype(dtype), np.asfortranarray(truth.astype(dtype)), threads=threads)
    split, merge = variation_of_information(truth, prediction, ignore_labels=[0])
    error, of_true, of_predicted = adapted_rand_error(truth, prediction, ignore_labels=[0])
    expected = {"voi_split": split, "voi_merge": merge, "adapted_rand_error": error}
    expected |= {"rand_split": 1 - of_true, "rand_merge": 1 - of_predicted}
    expected["cremi_score"] = np.sqrt((split + merge) * error)
    assert {name: scores[name] for name in expected} == pytest.approx(expected, abs=1e-9)


@given(seeds, st.booleans())
def test_the_rand_error_counts_every_pair(seed, per_section):
    prediction, truth = random_pair((2, 3, 2), seed)
    pairs = [
        (u, v)
        for u, v in itertools.combinations(zip(*truth.nonzero(), strict=True), 2)
        if u[0] == v[0] or not per_section
    ]
    wrong = sum((truth[u] == truth[v]) != (prediction[u] == prediction[v]) for u, v in pairs)
    assert evaluate(prediction, truth, per_section=per_section)["rand_error"] == pytest.approx(
        wrong / len(pairs)
    )


def test_a_worked_example():
    scores = evaluate(np.ones(4, int), np.array([1, 2, 3, 2]))
    assert (scores["voi_split"], scores["voi_merge"]) == (0, 1.5)


def test_a_prediction_of_zeros_never_scores_well():
    truth = cells()
    scores = evaluate(np.zeros_like(truth), truth)
    assert scores["voi_merge"] > 2 and scores["adapted_rand_error"] > 0.5 and scores["unlabelled"] == 1
    assert scores["missed"] == scores["objects"] == 9
    with pytest.raises(InputError, match="is 0 all over"):
        evaluate(np.zeros_like(truth), truth == 1)


def test_huge_and_negative_ids_stay_distinct():
    ids = np.array([2**24, 2**24 + 1, 2**32 + 1, 2**53, 2**53 + 1, 2**64 - 20], np.uint64).repeat(2)
    assert evaluate(ids, ids)["objects"] == 6
    assert evaluate(np.arange(12) // 2 - 9, ids)["voi"] == 0
    merged = evaluate(np.full(4, -5, np.int8), ids[-4:], worst=1)["worst_merges"][0]
    assert (merged["segment"], sorted(merged["objects"])) == (-5, [2**53 + 1, 2**64 - 20])


def test_sections_are_scored_apart():
    truth = cells((4, 20, 21))
    by_section = truth + 100 * np.arange(4, dtype=np.uint32)[:, None, None]
    assert evaluate(truth, by_section)["voi_merge"] > 1
    assert evaluate(truth, by_section, per_section=True)["voi"] == 0
    other = cells(truth.shape, seed=1)
    mean = np.mean([evaluate(a, b)["voi"] for a, b in zip(other, truth, strict=True)])
    assert evaluate(other, truth, per_section=True)["voi"] == pytest.approx(mean)


def test_a_mask_limits_what_is_scored():
    prediction, truth = cells(seed=1), cells()
    mask = np.zeros(truth.shape, np.uint8)
    mask[2:9, 5:] = 255
    masked, cropped = evaluate(prediction, truth, mask=mask), evaluate(prediction[2:9, 5:], truth[2:9, 5:])
    assert masked.pop("options") == cropped.pop("options") | {"mask": True}
    assert masked == cropped


def test_a_boundary_moved_within_the_tolerance_is_no_error():
    truth, prediction = np.ones((2, 3, 20, 40), np.uint8)
    truth[:, :, 20:], prediction[:, :, 22:] = 2, 2
    assert evaluate(prediction, truth)["voi"] > 0.1
    scores = evaluate(prediction, truth, tolerance=25, voxel_size=(40, 4, 4))
    assert (scores["voi"], scores["adapted_rand_error"], scores["voxels"]) == (0, 0, 3 * 20 * (40 - 12))
    with pytest.raises(InputError, match="--voxel-size"):
        evaluate(prediction, truth, tolerance=25)


@pytest.mark.parametrize("tolerance", [3, 5, 7.5, 10])
def test_the_tolerance_is_a_true_distance(tolerance):
    truth, size = cells((5, 12, 14), 4), (6, 3, 4)
    places, ids = np.argwhere(truth) * size, truth.ravel()
    near = (np.linalg.norm(places[:, None] - places, axis=-1) <= tolerance) & (ids[:, None] != ids)
    volume = ArrayVolume(truth, voxel_size=size)
    scored = Truth(volume.info, volume, None, False, ScoringOptions(tolerance)).scored(volume.info.box)
    np.testing.assert_array_equal(scored.ravel() == 0, near.any(axis=1))


def test_the_worst_errors_name_their_ids_shares_and_places():
    truth = np.arange(1, 6).repeat(10) * np.ones((3, 5, 1), int)
    prediction = np.array([11] * 6 + [12] * 4 + [13] * 9 + [14] + [15] * 20 + [16] * 10) * np.ones_like(truth)
    scores = evaluate(prediction, truth, worst=5)
    assert [(e["object"], e["segments"], e["position"]) for e in scores["worst_splits"]] == [
        (1, [11, 12], [1, 2, 6]),
        (2, [13, 14], [1, 2, 19]),
    ]
    bits = np.array([stats.entropy([6, 4], base=2), stats.entropy([9, 1], base=2)]) / 5
    assert [e["bits"] for e in scores["worst_splits"]] == pytest.approx(bits)
    assert [e["share"] for e in scores["worst_splits"]] == pytest.approx(bits / scores["voi_split"])
    assert [(e["segment"], e["objects"], e["position"]) for e in scores["worst_merges"]] == [
        (15, [3, 4], [1, 2, 30])
    ]


@pytest.mark.parametrize(
    ("prediction", "truth", "message"),
    [
        (np.ones((2, 3, 4), int), np.zeros((2, 3, 4), int), "nothing to score"),
        (np.ones((2, 3, 4), int), np.ones((4, 3, 2), int), "transposed"),
        (np.full((2, 3, 4), 0.5), np.ones((2, 3, 4), int), "whole numbers"),
        (np.full((2, 3, 4), np.nan), np.ones((2, 3, 4), int), "is 0 all over"),
    ],
)
def test_refusals_name_the_cause(prediction, truth, message):
    with pytest.raises(InputError, match=message):
        evaluate(prediction, truth)


@pytest.mark.parametrize(
    ("method", "per_section"), [("agglomerate", False), ("agglomerate", True), ("components", False)]
)
def test_each_row_of_a_sweep_is_the_score_of_that_threshold(method, per_section):
    truth = cells() - 1
    levels = blurred(affinities_from_labels(truth), noise=0.5)
    thresholds = np.array([0.9, 0.1, 0.7, 0.5])
    rows = evaluate(levels, truth, method=method, thresholds=thresholds, per_section=per_section)["sweep"]
    assert [row["threshold"] for row in rows] == [0.1, 0.5, 0.7, 0.9]
    for row in rows:
        scores = evaluate(
            segment(levels, method=method, threshold=row["threshold"]), truth, per_section=per_section
        )
        del scores["options"]
        assert {name: row[name] for name in scores} == pytest.approx(scores)
    assert [row["voi"] for row in rows if row["best"]] == [min(row["voi"] for row in rows)]


def test_affinities_get_scores_of_edges_and_zalis_errors():
    truth = cells((5, 9, 11), 5) - 1
    levels = blurred(affinities_from_labels(truth, offsets=LONG), noise=0.8)
    report = evaluate(levels, truth, offsets=LONG)
    assert report["voi"] == evaluate(segment(levels, offsets=LONG), truth)["voi"]
    for name in ("plain", "constrained"):
        assert report["zalis"][name]["rand_error"] == zalis(levels[:3], truth, name != "plain").rand_error > 0
    for channel, scores in enumerate(report["edges"]):
        edges = [
            (u, v) for c, u, v in edge_list(truth.shape, LONG) if c == channel and (truth[u] or truth[v])
        ]
        values, apart = (
            np.array([levels[channel][u] for u, _ in edges]),
            np.array([truth[u] != truth[v] for u, v in edges]),
        )
        called = values / 255 < 0.5
        assert scores["accuracy"] == pytest.approx(np.mean(called == apart))
        assert scores["boundary_precision"] == pytest.approx(apart[called].mean())
        assert scores["boundary_recall"] == pytest.approx(called[apart].mean())
        wins = stats.mannwhitneyu(values[~apart], values[apart]).statistic
        assert scores["auc"] == pytest.approx(wins / apart.sum() / (~apart).sum())
