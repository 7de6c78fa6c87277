"""Files that the first release wrote are read, and its unfinished runs finished, by every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import volnet

PLAIN = {"engine": "direct", "threads": 1}


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("version_1"), tmp_path / "files"))


def assert_stored_affinities(name):
    np.testing.assert_allclose(volnet.read_volume(name), volnet.read_volume("affinities.h5"), atol=1e-4)


def done_in(updates, unit):
    return [update.done for update in updates if update.unit == unit]


def test_the_spec_gives_the_models_net(cli):
    spec, model = (json.loads(cli("describe", name, "--json").stdout) for name in ("spec.yaml", "model"))
    assert spec["nodes"] == model["nodes"]
    assert (spec["field_of_view"], spec["parameters"]) == ([3, 6, 6], 184)


@pytest.mark.parametrize("engine", ["direct", "auto"])
def test_the_model_predicts_what_it_did(engine):
    volnet.infer("model", "raw.npy", "again.h5", engine=engine)
    assert_stored_affinities("again.h5")


def test_the_affinities_keep_their_meaning(cli):
    chosen = json.loads(Path("model/model.json").read_text())["outputs"]["output"]
    notices = cli("segment", "affinities.h5", "as_trained.h5").stderr
    assert f"{chosen['method']} at threshold {chosen['threshold']:g}" in notices

    cli("segment", "affinities.h5", "found.h5", "--threshold", 0.97)  # so tiny a net parts nothing at its own
    expected = volnet.segment(
        volnet.read_volume("affinities.h5"),
        threshold=0.97,
        offsets=[(-1, 0, 0), (0, -1, 0), (0, 0, -1), (0, 0, -3)],
        voxel_size=(20, 10, 10),
    )
    assert expected.max() > 1
    np.testing.assert_array_equal(volnet.read_volume("found.h5"), expected)
    assert json.loads(cli("describe", "found.h5", "--json").stdout)["voxel_size"] == [20, 10, 10]


def test_the_graph_is_cut_as_it_was(cli):
    cli("segment", "--fragments", "fragments.npy", "--graph", "graph.csv", "--threshold", 0.97, "cut.npy")
    np.testing.assert_array_equal(np.load("cut.npy"), np.load("segments.npy"))
    assert 1 < np.load("cut.npy").max() < np.load("fragments.npy").max()


def test_finished_work_is_not_done_again():
    updates = []
    volnet.train("spec.yaml", out="model", progress=updates.append, **PLAIN)
    volnet.infer("model", "raw.npy", "affinities.h5", progress=updates.append, **PLAIN)
    assert [update for update in updates if update.task in ("Training", "Predicting")] == []


def test_unfinished_training_is_finished():
    """It goes on from the stored weights and optimiser, on whichever patches are drawn today."""
    stored, logged = (
        load_file("half_trained/training.safetensors"),
        Path("half_trained/log.jsonl").read_text(),
    )
    updates = []
    volnet.train("spec.yaml", out="half_trained", progress=updates.append, **PLAIN)
    assert done_in(updates, "steps") == [4, 5, 6]
    assert Path("half_trained/log.jsonl").read_text().startswith(logged)
    found = load_file("half_trained/training.safetensors")
    for name in ("conv1/weight", "conv2/weight", "output/bias"):
        assert found[f"optimizer/step/{name}"] == 6
        # A step of Adam is about as long as its rate at most, and those of the three add up to 0.03.
        assert 0 < np.abs(found[f"weights/{name}"] - stored[f"weights/{name}"]).max() < 0.035


def test_an_unfinished_prediction_is_finished():
    with pytest.raises(volnet.InputError, match="unfinished"):
        volnet.read_volume("half_predicted.h5")
    updates = []
    volnet.infer("model", "raw.npy", "half_predicted.h5", block=(2, 14, 20), progress=updates.append, **PLAIN)
    assert min(update.done for update in updates if update.task == "Predicting") >= 1
    assert_stored_affinities("half_predicted.h5")


def test_an_unfinished_segmentation_is_finished(cli):
    assert json.loads(cli("describe", "half_segmented.zarr", "--json").stdout)["next_stage"] == "fragments"
    cli("segment", "affinities.h5", "half_segmented.zarr", "--threshold", 0.97, "--block", "4,14,20")
    np.testing.assert_array_equal(volnet.read_volume("half_segmented.zarr"), np.load("segments.npy"))
