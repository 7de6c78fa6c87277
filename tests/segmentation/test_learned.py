"""Merging by a stored model."""

import csv
import itertools
import json

import numpy as np
import pytest
from affinity_samples import NEAREST, blurred, cells, in_scan_order
from scipy.special import expit

from volnet import affinities_from_labels, evaluate, read_volume, segment, write_volume
from volnet.geometry import Box
from volnet.jobs.copying import copy_volume
from volnet.kernels.graph import pairs
from volnet.metrics.scores import count_overlap, score
from volnet.segmentation.learned.features import Segments
from volnet.segmentation.learned.fitting import fit_model
from volnet.segmentation.learned.model import FEATURES, MergingModel, log
from volnet.training.merging import LabelledGraph, examples, learn_merging
from volnet.volumes import ArrayVolume, WriteOptions

SIZE, FAVOUR = (12.0, 5.0, 4.0), 2


def faint(shape, count, seed):
    """Cells, and affinities so low that their mean leaves most contacts in doubt."""
    truth = cells(shape, count, seed)
    return truth, blurred(0.1 + 0.45 * affinities_from_labels(truth), seed, noise=0.3)


def graph_of(truth, levels):
    fragments = segment(levels, method="watershed", threshold=1, voxel_size=SIZE, background=0).view(np.int32)
    rows, sizes = pairs.contacts(fragments, levels, np.array(NEAREST)), np.bincount(fragments.ravel())
    return LabelledGraph(Box.of(truth.shape), sizes, rows, SIZE, count_overlap(fragments, truth)), fragments


def segments_of(graph, ids=None):
    ids = np.arange(len(graph.sizes)) if ids is None else ids
    return Segments.of(ids, graph.sizes, graph.rows, graph.box.shape, SIZE)


@pytest.fixture(scope="module")
def model():
    return learn_merging([graph_of(*faint((14, 36, 40), 16, 0))[0]], FAVOUR)


def store(levels, merging, name="a.h5"):
    stamp = {"favour_small": FAVOUR, "background": 0.0, "threshold": 0.4}
    attrs = {"offsets": NEAREST, "merging": merging, **stamp}
    copy_volume(
        ArrayVolume(levels, voxel_size=SIZE, attrs=attrs), name, WriteOptions(overwrite=True), command="array"
    )


@pytest.fixture
def other(tmp_path, monkeypatch, model):
    """Other cells than the model's, also saved as a.h5 with the model."""
    monkeypatch.chdir(tmp_path)
    truth, levels = faint((9, 23, 50), 12, 1)
    store(levels, model.record())
    return truth, levels


def labels(name="l.h5", learned=True, **options):
    segment("a.h5", name, overwrite=True, learned=learned, **options)
    return read_volume(name)


def test_the_logarithm_is_close():
    values = np.geomspace(1e-9, 1e15, 1001)
    np.testing.assert_allclose(log(values), np.log(values), atol=2e-4)


def test_it_merges_what_the_mean_leaves_apart_and_evaluate_says_so(other):
    learned, plain = (evaluate("a.h5", other[0], learned=each, zalis=False) for each in (True, False))
    assert (learned["threshold"], plain["threshold"]) == (0.45, 0.4)
    assert learned["options"]["learned"] and "learned" not in plain["options"]
    assert learned["voi"] == pytest.approx(evaluate(labels(), other[0])["voi"])
    assert learned["voi"] < 0.5 * next(row["voi"] for row in plain["sweep"] if row["threshold"] == 0.5)


@pytest.mark.parametrize("threshold", [0.3, 0.6, 0.85])
def test_each_phase_merges_the_best_mean_of_the_scores_in_turn(tmp_path, monkeypatch, model, threshold):
    monkeypatch.chdir(tmp_path)
    truth, levels = faint((5, 13, 21), 5, 2)
    store(levels, model.record())
    graph, fragments = graph_of(truth, levels)
    ids = np.zeros(len(graph.sizes), int)
    ids[fragments] = segment(levels, threshold=0.7, favour_small=FAVOUR, voxel_size=SIZE, background=0)
    for highest, lowest in itertools.pairwise((1, 0.9, 0.8, 0.7, 0.6, 0.5, 0)):
        segments = segments_of(graph, ids)
        scores, joined = segments.levels(model), np.arange(len(segments.sizes))
        while highest > threshold:
            sums = {}
            for (a, b, count, *_), level in zip(segments.rows, scores, strict=True):
                if (pair := tuple(sorted(joined[[a, b]])))[0] != pair[1]:
                    sums[pair] = np.add(sums.get(pair, 0), (level * count, 255 * count))
            a, b = max(sums, key=lambda pair: np.divide(*sums[pair]))
            if np.divide(*sums[a, b]) <= max(lowest, threshold):
                break
            joined[joined == b] = a
        ids = in_scan_order(joined[ids])
    assert 1 < ids.max() < fragments.max()
    np.testing.assert_array_equal(labels(threshold=threshold), ids[fragments])


@pytest.mark.parametrize("options", [{}, {"min_size": 40, "threshold": 0.8}, {"fragments_per_section": True}])
@pytest.mark.parametrize("block", [(4, 9, 17), (1, 23, 50)])
def test_any_blocks_give_the_labels_of_the_whole(other, block, options):
    whole = labels(**options)
    assert whole.max() > 5
    np.testing.assert_array_equal(labels(block=block, threads=2, **options), whole)


def test_a_saved_graph_gives_each_threshold_and_holds_probabilities(other):
    labels(save_fragments="f.h5", save_graph="g.csv", block=(5, 12, 20))
    for threshold in (0.2, 0.5, 0.6, 0.73, 0.9, 0.95, 0.97):
        segment(None, "cut.h5", fragments="f.h5", graph="g.csv", threshold=threshold, overwrite=True)
        np.testing.assert_array_equal(read_volume("cut.h5"), labels("m.h5", threshold=threshold))
    labels(save_graph="whole.csv")
    with open("g.csv") as one, open("whole.csv") as whole:  # noqa: PTH123
        rows = list(csv.reader(one))[1:]
        assert rows == list(csv.reader(whole))[1:]
    table = count_overlap(read_volume("f.h5"), other[0])
    true = {table.prediction[i]: table.truth[i] for i in np.argsort(table.voxels)}
    same, scores = np.array([(true[int(row[0])] == true[int(row[1])], float(row[2])) for row in rows]).T
    assert same[scores > 0.7].mean() > 0.8 and same[scores < 0.3].mean() < 0.3


def test_shapes_equal_a_loop_over_contacts_and_survive_overflow():
    graph = graph_of(*faint((5, 13, 21), 5, 2))[0]
    ids = np.r_[0, np.arange(len(graph.sizes) - 1) // 3 + 1]
    found = segments_of(graph).merged(np.stack([ids * 3 - 2, np.arange(len(ids))], axis=1)[1:])
    features = found.features(found.rows)
    places = np.array(np.unravel_index(pairs.marked_position(graph.rows[:, pairs.MARK]), graph.box.shape)).T
    for index, (a, b, *_) in enumerate(found.rows):
        small, large = (a, b) if found.sizes[a] <= found.sizes[b] else (b, a)
        weights = graph.rows[:, pairs.COUNT] * (ids[graph.rows[:, :2]] == small).sum(axis=1)
        spread = (np.cov(places.T, fweights=weights, ddof=0) + np.eye(3) / 2) * np.outer(SIZE, SIZE)
        assert features["elongation"][index] == pytest.approx(np.sum(spread**2) / np.trace(spread) ** 2)
        others = found.rows[
            (found.rows[:, :2] == large).any(axis=1) & (found.rows[:, :2] != small).all(axis=1)
        ]
        rival = (others[:, pairs.TOTAL] / others[:, pairs.COUNT]).max(initial=0) / 255
        assert expit(features["large_rival"][index]) == pytest.approx(rival, abs=0.005)

    rows, shape = graph.rows.copy(), (8, 16, 2**33)
    far = np.ravel_multi_index((places + np.array([2, 3, 3 * 10**9])).T, shape)
    rows[:, pairs.MARK] = pairs.remarked(rows[:, pairs.MARK], far)
    moved = Segments.of(ids, graph.sizes, rows, shape, SIZE)
    assert moved.moments.min() < 0
    for name, values in moved.features(moved.rows).items():
        np.testing.assert_allclose(values, features[name], atol=1e-4, err_msg=name)


def test_an_example_is_the_same_object_where_merging_lowers_voi():
    graph = graph_of(*faint((5, 13, 21), 5, 2))[0]
    before, found = score(graph.overlap), examples(segments_of(graph), graph.overlap)
    for (a, b, *_), same in list(zip(graph.rows, found.same, strict=True))[::7]:
        ids = np.arange(len(graph.sizes))
        after = score(graph.overlap.merged(np.where(ids == b, a, ids)))
        gain, loss = before["voi_split"] - after["voi_split"], after["voi_merge"] - before["voi_merge"]
        assert same == pytest.approx(gain / (gain + loss), abs=1e-6)


def test_a_fit_is_calibrated_and_does_not_extrapolate():
    rng = np.random.default_rng(0)
    features = {name: rng.normal(5, 2, 8000) for name in FEATURES}
    true = expit(0.5 * features["mean"] - 0.25 * features["edges"] - 2)
    model = fit_model(features, rng.random(8000) < true, np.ones(8000))
    assert np.abs(model.levels(features) / 255 - true).mean() < 0.03
    assert MergingModel.read(json.dumps(model.record()), "") == model
    edge, beyond = (
        features | {"edges": np.full(8000, each)} for each in (features["edges"].max() + 1e-3, 99)
    )
    np.testing.assert_array_equal(model.levels(edge), model.levels(beyond))


def test_few_contacts_give_no_model():
    assert learn_merging([graph_of(*faint((5, 9, 11), 4, 0))[0]], FAVOUR) is None


def test_the_model_is_used_only_when_asked_for(cli, other):
    plain = segment(other[1], threshold=0.4, favour_small=FAVOUR, voxel_size=SIZE, background=0)
    assert (labels() != plain).any()
    np.testing.assert_array_equal(labels(learned=False), plain)
    np.testing.assert_array_equal(labels(learned=False, favour_small=FAVOUR), plain)
    assert "Give --threshold" in cli("segment", "a.h5", "m.h5", "--quantile", 0.5, code=2).stderr
    assert (
        "Leave out --learned" in cli("segment", "a.h5", "m.h5", "--quantile=0.5", "--learned", code=2).stderr
    )
    write_volume("b.h5", other[1])
    assert "no merging model" in cli("segment", "b.h5", "m.h5", "--learned", code=2).stderr


def test_it_is_described_converted_and_part_of_the_recipe(cli, other, model):
    assert "a learned model" in cli("describe", "a.h5").stdout
    cli("convert", "a.h5", "a.zarr")
    cli("segment", "a.zarr", "m.h5", "--learned")
    np.testing.assert_array_equal(read_volume("m.h5"), labels())
    store(other[1], model.record() | {"bias": 0})
    assert "--overwrite" in cli("segment", "a.h5", "l.h5", "--learned", code=2).stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade volnet"),
        ({"terms": {}}, "leave out --learned"),
        ({"bias": "nan"}, "leave out --learned"),
        ({"terms": dict.fromkeys(FEATURES, (1, 2))}, "leave out --learned"),
    ],
)
def test_a_newer_or_damaged_model_is_refused(cli, other, model, change, message):
    store(other[1], model.record() | change)
    assert message in cli("segment", "a.h5", "l.h5", "--learned", code=2).stderr
    assert "threshold 0.4" in cli("segment", "a.h5", "l.h5").stderr
