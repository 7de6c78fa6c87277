"""The graph in cells against one block, and against the slow twin."""

import json
import os
import re
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from affinity_samples import LONG, NEAREST, blurred, cells, seeds, slow_merge
from hypothesis import given, settings

from volnet import affinities_from_labels, open_graph, predict, read_volume, segment, write_volume
from volnet.jobs.copying import copy_volume
from volnet.jobs.tiling import Tiling
from volnet.segmentation.budget import swept_bytes
from volnet.segmentation.learned.model import FEATURES, MergingModel
from volnet.segmentation.sharded import merging, planning
from volnet.volumes import ArrayVolume, WriteOptions


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


def in_cells(rng, contacts=None, most_cells=8):
    """Plan a random tree. With `contacts`, each of three sweeps but the last has room for only so many."""

    def plan(job, source, block, *_):
        counts, levels = Tiling(source.box, block).counts, [np.ones(3, int)]
        while tuple(levels[0]) != counts and levels[0].prod() < most_cells:
            finer = np.minimum(levels[0] * rng.integers(1, 3, 3), counts)
            levels[:0] = [finer] * int((finer != levels[0]).any())
        memory = 2**40 if contacts is None else contacts * swept_bytes(source.method.scoring.histograms)
        return {"levels": levels, "sweeps": 1 if contacts is None else 3, "memory": memory}

    return mock.patch.object(planning, "plan_graph", plan)


def written(affinities, **options):
    """The labels of `segment` with every array in a file."""
    arrays = {"affinities": affinities} | {
        key: options[key] for key in options.keys() & {"mask", "fragments"}
    }
    for key, array in arrays.items():
        write_volume(f"{key}.npy", array, overwrite=True)
    segment(**options | {key: f"{key}.npy" for key in arrays}, output="l.npy", overwrite=True)
    return np.load("l.npy")


@settings(max_examples=16)
@given(seeds)
def test_ties_merge_as_in_the_slow_twin_in_blocks_one_voxel_thick(seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([2, 4, 7])
    fragments = cells(shape, 40, seed).astype(np.uint64) * (rng.random(shape) < 0.95) * np.uint64(2**57 + 1)
    levels = rng.choice([0, 153, 204, 255], (6, *shape)).astype(np.uint8)
    quantile, favour = [None, 0.0, 0.5][rng.integers(3)], int(rng.choice([0, 0, 2]))
    offsets, block = [NEAREST, LONG][rng.integers(2)], np.where(shape == 7, 1, rng.integers(2, 5, 3))
    options = {"quantile": quantile, "favour_small": favour, "long_range": offsets == LONG, "block": block}
    with in_cells(rng, [None, 12][rng.integers(2)], 4):
        labels = written(levels, offsets=LONG, fragments=fragments, threshold=0.65, **options)
    expected = slow_merge(fragments, levels, offsets, floor=0.65, quantile=quantile, favour=favour)
    np.testing.assert_array_equal(labels, expected)


@settings(max_examples=16)
@given(seeds)
def test_thousands_of_tied_contacts_merge_as_in_one_block(seed):
    """Each voxel is a fragment, so that most lie far from any face."""
    rng = np.random.default_rng(seed)
    shape = rng.permutation([3, 14, 24])
    levels = rng.choice([0, 51, 102, 153, 204, 255][rng.integers(3) :], (6, *shape)).astype(np.uint8)
    options = {
        "fragments": np.arange(1, shape.prod() + 1).reshape(shape),
        "offsets": LONG,
        "threshold": rng.choice([0.3, 0.6, 0.75]).item(),
        "quantile": [None, None, 0.3, 0.7][rng.integers(4)],
        "favour_small": int(rng.choice([0, 0, 1])),
        "long_range": bool(rng.integers(2)),
        "min_size": int(rng.choice([0, 0, 6])),
    }
    with in_cells(rng, [None, 300][rng.integers(2)], 4):
        labels = written(levels, block=np.minimum(shape, 7), **options)
    np.testing.assert_array_equal(labels, segment(levels, **options))


@settings(max_examples=12)
@given(seeds)
def test_any_tree_gives_the_labels_of_one_block_with_any_options(seed):
    rng = np.random.default_rng(seed)
    shape = rng.permutation([rng.integers(1, 8), rng.integers(8, 24), rng.integers(45, 70)])
    block = [-(-size // rng.integers(1, 3)) for size in shape]
    block[shape.argmax()] = rng.integers(12, 30)
    levels = blurred(affinities_from_labels(cells(shape, 12, seed), offsets=LONG), noise=0.5)
    method = rng.choice(["agglomerate", "agglomerate", "watershed", "components"]).item()
    options = {"offsets": LONG, "method": method, "threshold": rng.choice([0.6, 0.8, 0.9]).item()}
    extras = {"mask": cells(shape, 5, seed // 2) > 2, "min_size": 25, "singletons": "background"}
    extras |= {"background": 0.7, "drop_smaller": 40, "drop_side": True}
    if method == "agglomerate":
        extras |= {"quantile": 0.4, "long_range": True, "favour_small": 5}
    options |= {key: value for key, value in extras.items() if rng.random() < 0.3}
    with in_cells(rng, [None, 200][rng.integers(2)], 4):
        labels = written(levels, block=block, **options)
    np.testing.assert_array_equal(labels, segment(levels, **options))


@pytest.mark.parametrize("method", ["agglomerate", "watershed", "components"])
def test_one_object_spans_every_block_of_one_voxel(method):
    truth = np.ones((2, 3, 3), np.uint8)
    truth[0, 1] = truth[1, 1, 1:] = 2
    levels = affinities_from_labels(truth)
    with in_cells(np.random.default_rng(0), most_cells=18):
        np.testing.assert_array_equal(written(levels, method=method, block=1), truth)


def test_the_approximate_mutex_depends_on_its_blocks_alone():
    levels = blurred(affinities_from_labels(cells((6, 30, 34)), offsets=LONG), noise=0.5)
    options = {"offsets": LONG, "method": "mutex", "block": (6, 15, 12), "min_size": 9}
    in_one_task = written(levels, **options)
    with in_cells(np.random.default_rng(0)):
        np.testing.assert_array_equal(written(levels, **options), in_one_task)


@pytest.fixture
def levels():
    """Faint affinities, saved as a.h5 with a merging model in which every feature counts."""
    rng = np.random.default_rng(0)
    levels = blurred(0.1 + 0.45 * affinities_from_labels(cells((9, 30, 50), 12)), noise=0.3)
    weights = dict(zip(FEATURES, rng.normal(0, 0.08, len(FEATURES)), strict=True)) | {"mean_odds": 2.5}
    model = MergingModel(0.3, tuple((weights[name], -9.0, 9.0) for name in FEATURES))
    attrs = {"offsets": NEAREST, "merging": model.record(), "favour_small": 2, "background": 0.0}
    copy_volume(
        ArrayVolume(levels, voxel_size=(12, 5, 4), attrs=attrs), "a.h5", WriteOptions(), command="array"
    )
    return levels


def at_thresholds(thresholds, *inputs, **options):
    segment(*inputs or ["a.h5"], "l{threshold}.npy", threshold=thresholds, overwrite=True, **options)
    return np.array([np.load(f"l{each}.npy") for each in thresholds])


@pytest.mark.parametrize("thresholds", [[0.45], [0.97, 0.85, 0.6, 0.3]])
def test_learned_merging_is_that_of_one_block(levels, thresholds):
    whole = at_thresholds(thresholds, learned=True)
    counts = whole.max(axis=(1, 2, 3)).astype(int)
    assert counts[-1] > 3 and (np.diff(counts) < 0).all()
    with in_cells(np.random.default_rng(1), 400 if len(thresholds) == 1 else None, 4):
        np.testing.assert_array_equal(at_thresholds(thresholds, learned=True, block=(9, 15, 13)), whole)


def test_memory_alone_brings_cells_and_the_same_labels(cli, levels):
    write_volume("f.npy", np.arange(levels[0].size).reshape(levels.shape[1:]) + 1)
    command = "segment", "a.h5", "--fragments", "f.npy"
    said = cli(*command, "l.npy", "--memory", "600K", code=2).stderr
    assert "largest part of the graph" in said and "Segmenting" not in said
    report = json.loads(cli(*command, "l.npy", "--memory", "4M", "--json").stdout)
    assert report["stages"][1]["tasks"] > 20
    cli(*command, "whole.npy")
    np.testing.assert_array_equal(np.load("l.npy"), np.load("whole.npy"))


def test_a_part_that_cannot_hold_all_stops_early_and_the_next_sweep_goes_on(levels):
    floors, floor = [], merging.Merging._floor

    def noting(*arguments, **keywords):
        floors.append(floor(*arguments, **keywords))
        return floors[-1]

    with in_cells(np.random.default_rng(1), 900, 2), mock.patch.object(merging.Merging, "_floor", noting):
        labels = at_thresholds([0.3], block=(9, 30, 25))
    assert floors[0] > floors[1] >= floors[-1] == 0.3
    np.testing.assert_array_equal(labels, at_thresholds([0.3]))


def test_a_last_sweep_that_does_not_fit_is_refused_and_goes_on_with_more(cli, levels):
    write_volume("f.npy", np.arange(levels[0].size).reshape(levels.shape[1:]) + 1)
    command = "segment", "a.h5", "l.npy", "--fragments", "f.npy", "--block", "3,8,9", "--memory"
    plan = {"levels": [(3, 2, 2), (1, 1, 1)], "sweeps": 1, "memory": 0}
    with mock.patch.object(planning, "plan_graph", lambda *_: plan):
        said = cli(*command, "3M", code=2).stderr
    assert "contacts at once" in said
    assert "Making fragments" not in cli(*command, re.search(r"--memory (\w+)", said)[1]).stderr
    np.testing.assert_array_equal(np.load("l.npy"), at_thresholds([0.5], fragments="f.npy")[0])


def test_shards_take_the_stages_of_version_1(cli, levels):
    with in_cells(np.random.default_rng(0)):
        for stage in ("fragments", "graph", "labels"):
            for shard in (1, 0):
                cli(
                    "segment",
                    "a.h5",
                    "l.zarr",
                    "--block",
                    "5,15,17",
                    "--shard",
                    f"{shard}/2",
                    "--stage",
                    stage,
                )
    np.testing.assert_array_equal(read_volume("l.zarr"), at_thresholds([0.5])[0])


def test_a_job_is_resumed_for_fewer_outputs(levels):
    with in_cells(np.random.default_rng(0), most_cells=2):
        for stage in ("fragments", "graph"):
            segment("a.h5", "m{threshold}.npy", threshold=[0.5, 0.3], block=(9, 15, 25), stage=stage)
        segment("a.h5", "m0.5.npy", threshold=0.5, block=(9, 15, 25))
    np.testing.assert_array_equal(np.load("m0.5.npy"), at_thresholds([0.5])[0])


def test_predict_drops_objects_on_the_images_grid_in_cells():
    from inference_samples import save_membrane_finder, tissue

    save_membrane_finder("model", voxel_size=(20, 10, 10))
    write_volume("in.h5", tissue((11, 40, 50)), voxel_size=(20, 6, 6))
    options = {"engine": "direct", "drop_smaller": 900}
    predict("model", "in.h5", "whole.h5", **options)
    with in_cells(np.random.default_rng(0), most_cells=4):
        report = predict("model", "in.h5", "l.h5", block=(6, 12, 16), **options)
    np.testing.assert_array_equal(read_volume("l.h5"), read_volume("whole.h5"))
    assert read_volume("l.h5").any() and report["stages"][-2]["tasks"] > 20


def rows_of(columns, names=("a", "b", "z", "y", "x", "edges")):
    return sorted(zip(*(columns[name].tolist() for name in names), strict=True))


@pytest.mark.parametrize("options", [{}, {"learned": True}, {"quantile": 0.6}])
def test_a_graph_folder_is_the_csv_file_and_is_cut_in_other_cells(levels, options):
    rng, thresholds = np.random.default_rng(2), [0.8, 0.45]
    whole = at_thresholds(thresholds, save_graph="g.csv", save_fragments="f.npy", **options)
    with in_cells(rng, most_cells=4):
        labels = at_thresholds([0.45], save_graph="g.graph", block=(5, 15, 17), **options)
    np.testing.assert_array_equal(labels[0], whole[1])
    table, contacts = np.genfromtxt("g.csv", delimiter=",", names=True), open_graph("g.graph").contacts()
    assert rows_of(contacts) == rows_of(table)
    np.testing.assert_allclose(np.sort(contacts["merge_score"]), np.sort(table["merge_score"]), rtol=1e-14)
    for tidying in ({}, {"min_size": 60})[: 1 if options else 2]:
        expected = at_thresholds(thresholds, None, fragments="f.npy", graph="g.csv", **tidying)
        with in_cells(rng, most_cells=2):
            cut = at_thresholds(
                thresholds, None, fragments="f.npy", graph="g.graph", block=(9, 11, 30), **tidying
            )
        np.testing.assert_array_equal(cut, expected)


def test_a_csv_file_of_any_name_is_cut_and_a_folder_is_saved_late(levels, tmp_path):
    whole = at_thresholds([0.45], save_graph="g.csv", save_fragments="f.npy")
    (tmp_path / "g.csv").rename("old.graph")
    segment("a.h5", "l0.45.npy", threshold=0.45, save_graph="new.graph")
    for graph in ("old.graph", "new.graph"):
        np.testing.assert_array_equal(at_thresholds([0.45], None, fragments="f.npy", graph=graph), whole)


def test_a_graph_folder_is_described(levels, cli):
    with in_cells(np.random.default_rng(0)):
        at_thresholds([0.45], save_graph="g.graph", block=(5, 15, 13))
    facts, count = (
        json.loads(cli("describe", "g.graph", "--json").stdout),
        len(open_graph("g.graph").contacts()["a"]),
    )
    assert (facts["kind"], facts["contacts"]) == ("graph", count)
    assert facts["shards"] == len(list(Path("g.graph").glob("*.safetensors"))) > 1
    assert f"{count:,}" in cli("describe", "g.graph").stdout
    Path("g.graph/1.safetensors").unlink()
    assert "1.safetensors is missing" in cli("describe", "g.graph", code=2).stderr


def test_a_graph_folder_is_read_by_region_and_by_segment(levels):
    fragments = at_thresholds([1], method="watershed")[0] * np.uint64(0x9E3779B97F4A7C15)
    write_volume("f.npy", fragments)
    with in_cells(np.random.default_rng(0)):
        labels = at_thresholds([0.45], fragments="f.npy", save_graph="g.graph", block=(5, 15, 13))[0]
    graph = open_graph("g.graph")
    every, sizes = graph.contacts(), []
    for label in range(1, labels.max() + 1, 3):
        members = np.unique(fragments[labels == label])
        np.testing.assert_array_equal(graph.segment(int(members[-1]), 0.45), members)
        own = np.isin(every["a"], members) | np.isin(every["b"], members)
        assert rows_of(graph.contacts_of(members)) == rows_of({name: every[name][own] for name in every})
        sizes.append(len(members))
    assert len(sizes) > 3 and max(sizes) > 8
    inside = (every["y"] >= 20) & (every["x"] < 9)
    os.remove("g.graph/1.safetensors")  # noqa: PTH107
    assert rows_of(graph.contacts(":,20:,:9")) == rows_of({name: every[name][inside] for name in every})


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: np.save("f.npy", np.load("f.npy")[::-1]), "other fragments"),
        (lambda path: write_volume("f.npy", np.load("f.npy")[1:], overwrite=True), "same --region"),
        (lambda path: (path / "0.safetensors").write_bytes(b"12345"), "missing or damaged"),
        (lambda path: (path / "graph.json").write_text('{"version": 3}'), "Upgrade volnet"),
        (lambda path: (path / "graph.json").unlink(), "not the folder of a graph"),
    ],
)
def test_a_wrong_graph_folder_is_refused(cli, levels, tmp_path, spoil, message):
    saving = "segment", "a.h5", "l.npy", "--save-fragments", "f.npy", "--save-graph", "g.graph"
    cli(*saving)
    assert "Segmenting" not in cli(*saving).stderr
    spoil(tmp_path / "g.graph")
    assert message in cli("segment", "--fragments", "f.npy", "--graph", "g.graph", "r.npy", code=2).stderr
    assert "damaged" in message or not list(tmp_path.glob("r.npy*"))  # which would block another graph
