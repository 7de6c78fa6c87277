"""A batch: which files it takes, what it calls their outputs, and how it goes on past a bad one."""

import functools
import json
import operator
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from inference_samples import interrupt_at_block, save_membrane_finder, tissue

import volnet
from volnet.inference import loaded
from volnet.inference.predict import Predictor
from volnet.jobs.batch_workers import on_workers
from volnet.jobs.patterns import expand, fields_of

NAMES = {"a b.tif": "a b", "c.1.ome.tif": "c.1", "{t} [2].TIF": "{t} [2]"}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_membrane_finder("model", threshold=0.85)
    for seed, name in enumerate(NAMES):
        volnet.write_volume(f"in/{name}", tissue((5 + seed, 14, 17), seed))


@pytest.fixture
def predict(cli):
    def run(*words, code=0):
        result = cli("predict", "model", *words, "--engine", "direct", "--json", code=code)
        inputs = json.loads(result.stdout)["inputs"] if result.stdout else []
        return {Path(each["input"]).name: each["status"] for each in inputs}, result.stderr

    return run


def listed(folder):
    return sorted(path.name for path in Path(folder).iterdir())


def check_outputs():
    assert listed("out") == sorted(f"{stem}.h5" for stem in NAMES.values())
    for name, stem in NAMES.items():
        volnet.predict("model", f"in/{name}", "alone.h5", engine="direct", overwrite=True)
        alone = volnet.read_volume("alone.h5")
        assert alone.max() > 2
        np.testing.assert_array_equal(volnet.read_volume(f"out/{stem}.h5"), alone)


@pytest.mark.parametrize("by_shell", [False, True])
def test_each_file_gets_its_labels_from_one_loaded_model(predict, monkeypatch, by_shell):
    Path("in/._a b.tif").write_bytes(b"\0\5\26\7")
    inputs = sorted(Path("in").iterdir()) if by_shell else ["in/*.tif"]
    reads, read = [], loaded.read_model
    monkeypatch.setattr(loaded, "read_model", lambda path, **how: reads.append(path) or read(path, **how))
    assert predict(*inputs, "out/{name}.h5")[0] == dict.fromkeys(NAMES, "done")
    assert reads == ["model"]
    check_outputs()
    monkeypatch.delattr(Predictor, "compute")
    assert predict(*inputs, "out/{name}.h5")[0] == dict.fromkeys(NAMES, "skipped")


def test_bad_files_are_named_at_the_end_and_the_others_are_done(predict):
    Path("in/0.tif").write_bytes(Path("in/a b.tif").read_bytes()[:300])
    Path("in/b.tif").touch()
    statuses, messages = predict("in/*.tif", "out/{name}.h5", code=2)
    assert statuses == dict.fromkeys(NAMES, "done") | {"0.tif": "failed", "b.tif": "failed"}
    assert [line.split()[0].rstrip(":") for line in messages.splitlines()[-2:]] == ["in/0.tif", "in/b.tif"]
    check_outputs()
    with pytest.raises(volnet.InputError, match="2 of 5") as failure:
        volnet.predict("model", "in/*.tif", "out/{name}.h5")
    assert not failure.value.report["finished"]


def test_an_interrupted_batch_keeps_what_is_done_and_leaves_nothing_else(predict, monkeypatch):
    interrupt_at_block(monkeypatch, 3)
    predict("in/*.tif", "out/{name}.h5", code=130)
    assert listed("out") == ["a b.h5", "c.1.h5"]
    assert list(predict("in/*.tif", "out/{name}.h5")[0].values()) == ["skipped", "skipped", "done"]


def test_shards_divide_the_files(predict):
    shares = [predict("in/*.tif", "out/{name}.h5", "--shard", f"{index}/4")[0] for index in range(4)]
    assert list(map(len, shares)) == [1, 1, 1, 0]
    check_outputs()


def test_workers_divide_the_files_and_report_a_bad_one(predict):
    Path("in/b.tif").touch()
    statuses, _ = predict("in/*.tif", "out/{name}.h5", "--workers", 2, code=2)
    assert statuses == dict.fromkeys(NAMES, "done") | {"b.tif": "failed"}
    check_outputs()


def test_a_worker_that_dies_costs_only_its_own_task():
    tasks = [functools.partial(abs, -1), functools.partial(os._exit, 1), functools.partial(abs, -2)]
    assert dict(on_workers(operator.call, tasks, 1)) == {0: 1, 1: None, 2: 2}


def test_a_dry_run_counts_what_is_left(cli, predict):
    predict("in/a b.tif", "out/{name}.h5")
    report = volnet.predict("model", "in/*.tif", "out/{name}.h5", engine="direct", dry_run=True)
    assert [each["status"] for each in report["inputs"]] == ["skipped", "waiting", "waiting"]
    assert report["disk"] == 4 * (6 + 7) * 14 * 17 and listed("out") == ["a b.h5"]


@pytest.mark.parametrize(
    ("pattern", "output"), [("in/*.tif", "in/{name}_labels.tif"), ("in/*", "in/out/{name}.npy")]
)
def test_outputs_are_not_taken_as_inputs_on_a_repeat(predict, pattern, output):
    saving = "--save-affinities", output.replace("{name}", "{name}_affinities")
    predict(pattern, output, *saving)
    Path("in/a b.tif").unlink()
    assert predict(pattern, output, *saving)[0] == dict.fromkeys(list(NAMES)[1:], "skipped")


@pytest.mark.parametrize("output", ["h/{name}.h5:/labels", "h/{name}_labels.h5", "h/all.h5:/{name}"])
def test_a_pattern_may_name_a_dataset_and_a_channel(predict, output):
    for name in "ab":
        volnet.write_volume(f"h/{name}.h5:/raw", np.stack([tissue((5, 14, 17), seed) for seed in (1, 0)]))
    for status in ("done", "skipped"):
        report = volnet.predict("model", "h/*.h5:/raw@c=1", output, engine="direct")
        assert [each["status"] for each in report["inputs"]] == [status] * 2
    predict("in/a b.tif", "{name}.h5")
    np.testing.assert_array_equal(*map(volnet.read_volume, [output.format(name="b"), "a b.h5"]))


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["in/*.tif", "in/{name}.tif", "--overwrite"], "is also an input"),
        (["in/*.tif", "in/{name}_x.tif", "--overwrite"], "is also an input"),
        (["in/*.tif", "other/*.tif", "out/{name}.h5"], "{folder}"),
        (["in/*.tif", "out/{name}.h5", "--save-affinities", "out/a.h5"], "would both be written"),
        (["in/*.tif", "out/{name}.h5", "--method", "components", "--quantile", "0.5"], "is an option of"),
        (["in/*.tif", "out/{name}.xyz"], "names no format"),
        (["in/*.tif", "out.h5"], "put {name}"),
        (["in", "out.h5"], "put {name}"),
        (["in/*.png", "out/{name}.h5"], "matches no file"),
    ],
)
def test_what_is_wrong_with_the_whole_batch_is_refused_before_any_work(predict, words, message):
    shutil.copytree("in", "other")
    volnet.write_volume("in/a b_x.tif", tissue((5, 14, 17)))
    before = listed("in")
    assert message in predict(*words, code=2)[1]
    assert listed(".") == ["in", "model", "other"] and listed("in") == before


def test_files_of_one_name_are_told_apart_by_their_folders_and_each_has_its_mask(predict):
    for folder in "xy":
        volnet.write_volume(f"{folder}/raw.tif", tissue((5, 14, 17)))
        volnet.write_volume(f"{folder}/mask.tif", np.indices((5, 14, 17))["zyx".index(folder)] > 6)
    predict("*/raw.tif", "out/{folder}.h5", "--mask", "{folder}/mask.tif")
    for folder in "xy":
        mask = volnet.read_volume(f"{folder}/mask.tif")
        np.testing.assert_array_equal(volnet.read_volume(f"out/{folder}.h5") > 0, mask)


def test_without_a_name_in_the_output_a_pattern_is_the_slices_of_one_volume(predict):
    volnet.convert("in/a b.tif", "slices/*.png")
    volnet.predict("model", "slices/*.png", "stacked.h5", engine="direct")
    predict("in/a b.tif", "{name}.h5")
    np.testing.assert_array_equal(*map(volnet.read_volume, ["stacked.h5", "a b.h5"]))


def test_a_folder_of_stacks_stands_for_them_and_a_folder_of_slices_for_one_volume(predict):
    Path("in/notes.txt").touch()
    predict("in/", "out/{name}.h5")
    check_outputs()
    volnet.convert("in/a b.tif", "slices/")
    assert predict("slices", "{name}.h5")[0] == {"slices": "done"}


def test_names_and_side_files():
    names = ["x/a.ome.zarr/0", "x/a.h5:/raw@t=1", "x/a.TIFF", "x/a/", "https://example.org/x/a.n5/raw"]
    assert [fields_of(name) for name in names] == [{"name": "a", "folder": "x"}] * len(names)
    volnet.write_volume("n/a.npy", np.ones((2, 2)), voxel_size=4)
    Path("n/Thumbs.db").touch()
    assert len(listed("n")) == 3 and expand(["n/*"]) == [str(Path("n/a.npy"))]
