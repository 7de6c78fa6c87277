"""The scores that count the background, against their definitions and worked examples."""

import csv
import json

import h5py
import numpy as np
import pytest
from affinity_samples import blurred, cells, seeds
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment

from volnet import InputError, affinities_from_labels, evaluate, read_volume, segment, write_volume
from volnet.metrics.objects import Matching, object_scores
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


@given(seeds, st.sampled_from([0.2, 0.5, 0.8]))
def test_each_true_object_without_a_match_is_in_some_error(seed, iou):
    rng = np.random.default_rng(seed)
    table = count_overlap(runs(rng, 12) * (runs(rng, 3) > 0), runs(rng, 9))
    matching = Matching(table, iou)
    errors = matching.errors()
    merging = np.isin(table.prediction, table.prediction[errors["merged"]])
    named = {*table.truth[merging], *table.truth[matching.matches], 0}
    named |= {each for kind in ("missed", "split", "misshapen") for each in table.truth[errors[kind][:, 0]]}
    assert named >= set(table.truth)
    assert not set(table.prediction[errors["false"][:, 0]]) & set(table.prediction[matching.matches])
    assert not set(table.truth[errors["misshapen"][:, 0]]) & set(table.truth[matching.matches])


@pytest.fixture
def pair(tmp_path, monkeypatch):
    """One error of each kind, and a true object that is right. The two that are merged do not touch."""
    monkeypatch.chdir(tmp_path)
    found, truth = np.zeros((2, 7, 24, 60), np.uint32)
    for label, x in enumerate((2, 10, 20, 27, 38, 50), 1):
        truth[2:5, 3:8, x : x + 5] = label
    found[2:5, 3:8, 10:12], found[2:5, 3:8, 12:15], found[2:5, 3:8, 20:32] = 21, 22, 34
    found[1:6, 1:10, 36:45], found[2:5, 3:8, 50:55], found[2:5, 15:18, 30:33] = 55, 66, 77
    write_volume("found.h5", found), write_volume("truth.h5", truth)
    return found, truth


def test_each_kind_of_error_is_counted_and_placed(pair):
    report = evaluate(*pair, worst=5)
    assert {key: report[key] for key in KEYS} == pytest.approx(by_definition(*pair, 0.5))
    assert (report["objects"], report["predicted"], report["matched"]) == (6, 6, 2)
    for kind, whole, label, size, position in [
        ("missed", "object", 1, 75, [3, 5, 4]),
        ("false", "segment", 77, 27, [3, 16, 31]),
        ("split", "object", 2, 75, [3, 5, 11]),
        ("merged", "segment", 34, 180, [3, 5, 29]),
        ("misshapen", "object", 5, 75, [3, 5, 40]),
    ]:
        (error,) = report[f"{kind}_objects"]
        assert (report[kind], error[whole], error["size"], error["position"]) == (1, label, size, position)


def test_the_summary_and_the_page_lead_with_them_and_show_no_voi(cli, pair, tmp_path):
    printed = cli("evaluate", "found.h5", "truth.h5", "--report", "a.html").stdout
    page = (tmp_path / "a.html").read_text(encoding="utf-8")
    assert printed.split()[:2] == ["F1", "0.3333"] and page.split("<dt>")[1].startswith("F1</dt><dd>0.333")
    assert "VOI split" not in printed + page and page.count("<img") == 5 * 6
    assert "3,16,31" in printed and "<td>3,16,31</td>" in page
    (row,) = csv.DictReader(
        cli("evaluate", "found.h5", "truth.h5", "--csv", "--iou", 0.4).stdout.splitlines()
    )
    assert {key: float(row[key]) for key in KEYS} == pytest.approx(by_definition(*pair, 0.4))
    assert cli("evaluate", "found.h5", "truth.h5", "--zero", "unlabelled").stdout.startswith("VOI split")


def test_dense_tissue_with_gaps_keeps_voi_and_gains_the_keys(cli, pair):
    truth = cells((12, 60, 60), 6)
    truth[:, 1:][truth[:, 1:] != truth[:, :-1]] = 0
    write_volume("dense.h5", truth)
    printed, asked = (cli("evaluate", "dense.h5", "dense.h5", *more).stdout for more in ([], ["--iou", 0.5]))
    assert printed.startswith("VOI split") and "F1" not in printed and "F1" in asked
    assert [evaluate(truth, truth)[key] for key in KEYS] == [1] * 6


@pytest.mark.parametrize(
    "name", ["snemi3d.h5:/test/labels", "isbi2012.h5:/labels", "nuclei.h5:/plant_a/labels"]
)
def test_only_real_backgrounds_are_taken_for_one(shared, name):
    truth = read_volume(f"{shared}/data/{name}")
    assert ("zero" in evaluate(truth, truth)["options"]) == name.startswith("nuclei")


@pytest.mark.parametrize("more", [{}, {"per_section": True}, {"tolerance": 1, "voxel_size": (2, 1, 1)}])
def test_blocks_change_nothing(pair, more):
    assert evaluate("found.h5", "truth.h5", block=(3, 5, 11), **more) == evaluate(
        "found.h5", "truth.h5", **more
    )


def test_what_is_unknown_masked_or_outside_the_region_is_no_background(pair):
    found, truth = pair
    inside = np.broadcast_to(np.arange(24)[:, None] < 9, truth.shape)
    expected = by_definition(found[:, :9], truth[:, :9], 0.5)
    for report in (
        evaluate(found, truth, mask=inside, worst=1),
        evaluate(found, truth, region=":,:9,:", worst=1),
        evaluate(found, np.where(inside, truth.astype(int), -1), worst=1),
        evaluate(found, np.where(inside, truth, 99), ignore_ids=[99], block=(4, 7, 60), worst=1),
    ):
        assert {key: report[key] for key in KEYS} == pytest.approx(expected) and not report["false_objects"]
    report = evaluate(found, truth, zero="unlabelled")
    assert {key: report[key] for key in KEYS} == pytest.approx(by_definition(found * (truth > 0), truth, 0.5))


def test_a_mask_is_scored_by_its_pieces_and_sections_apart(pair):
    found, truth = pair
    assert (
        evaluate(found, np.uint8(255) * (truth > 0))["panoptic_quality"] == scored(*pair)["panoptic_quality"]
    )
    sections = np.arange(7)[:, None, None] * 100
    expected = by_definition((found + sections) * (found > 0), (truth + sections) * (truth > 0), 0.5)
    assert {key: evaluate(*pair, per_section=True)[key] for key in KEYS} == pytest.approx(expected)


def test_an_empty_prediction_and_one_beside_the_only_object_score_0(pair):
    found, truth = pair
    for report in (evaluate(0 * found, truth), evaluate(found, truth * (truth == 1))):
        assert [report[key] for key in KEYS] == [0] * 6


@pytest.mark.parametrize("layout", ["volnet", "objects"])
def test_a_sweep_scores_each_cut_and_chooses_by_panoptic_quality(cli, pair, layout):
    truth = pair[1]
    levels = blurred(affinities_from_labels(truth), noise=0.3)
    levels[..., 52] //= 3  # a valley, which parts the last object at high thresholds
    if layout == "objects":
        levels = np.stack([np.uint8(255) * (truth > 0), levels[0]])
    with h5py.File("levels.h5", "w") as file:
        stamp = {"version": 1, "attrs": {"layout": layout}}
        file.create_dataset("main", data=levels).attrs["volnet"] = json.dumps(stamp)
    given = "levels.h5", "truth.h5", "--background", 0.4, "--threshold", "0.02,0.5,0.95"
    report = json.loads(cli("evaluate", *given, "--json", "--report", "a.html").stdout)
    for row in report["sweep"]:
        labels = segment(levels, layout=layout, background=0.4, threshold=row["threshold"])
        assert {key: row[key] for key in KEYS} == pytest.approx(by_definition(labels, truth, 0.5))
    qualities = [row["panoptic_quality"] for row in report["sweep"]]
    assert [row["panoptic_quality"] for row in report["sweep"] if row["best"]] == [max(qualities)]
    assert max(qualities) > min(qualities)
    assert bool(report["edges"]) == ("zalis" in report) == (layout != "objects")
    assert cli("evaluate", *given).stdout.split()[:2] == ["Threshold", "F1"]
    if layout == "objects":
        assert "Leave out --zalis" in cli("evaluate", *given, "--zalis", code=2).stderr
        assert "levels.h5: probabilities" in cli("view", "levels.h5", "--png", "a.png").stderr


@pytest.mark.parametrize("iou", [0, 50, -1, "nan"])
def test_an_impossible_iou_is_refused(pair, iou):
    with pytest.raises(InputError, match="--iou"):
        evaluate(*pair, iou=iou)
