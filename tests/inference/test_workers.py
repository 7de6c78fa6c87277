"""Inference by several workers or shards gives what one process does."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import zarr
from inference_samples import NEAREST, chain, conv, ramp, save_model

import volnet
from volnet.inference.predict import Predictor

POOLING = chain(
    conv(3),
    {"type": "max_pool", "size": 2},
    conv(3),
    {"type": "conv_transpose", "size": 2, "stride": 2},
    conv(1),
)
COMMAND = ("infer", "model", "in.npy")
DIRECT = ("--engine", "direct")


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_model("model", POOLING, offsets=NEAREST, normalize="section")
    np.save("in.npy", ramp((13, 22, 27)))


def assert_as_alone(cli, name, *options):
    cli(*COMMAND, "alone.npy", *DIRECT, *options)
    np.testing.assert_allclose(volnet.read_volume(name), np.load("alone.npy"), atol=1e-6, rtol=0)


def test_three_workers_equal_one_process(cli):
    pytest.importorskip("distributed")
    report = volnet.infer("model", "in.npy", "out.h5", workers=3, engine="direct")
    assert report["finished"] and report["stages"][0]["done"] >= 3
    assert_as_alone(cli, "out.h5")


def test_workers_leave_the_caller_its_threads():
    pytest.importorskip("distributed")
    torch.set_num_threads(before := max(torch.get_num_threads(), 2))
    volnet.infer("model", "in.npy", "out.h5", workers=1000, engine="direct", stage="plan")
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(
    ("storage", "options"),
    [
        ("--chunks 4,5,6", ""),
        ("--chunks 4,5,6 --block 5", "--region 1:12,3:,5:26"),
        ("--block 5,7,9", "--edge valid"),
        ("--chunks 2 --zarr-shards 4,8,6", "--mask mask.npy"),
    ],
)
def test_shards_write_whole_chunks_and_equal_one_process(cli, storage, options):
    mask = np.zeros((13, 22, 27), np.uint8)
    mask[5:, 9:20, 7:] = 1
    np.save("mask.npy", mask)
    for index, memory in enumerate(["1G", "300M", "2G"]):
        assert not Path("out.zarr").exists() and not list(Path().glob("**/parcels"))
        words = f"{storage} {options} --shard {index}/3 --memory {memory}".split()
        cli(*COMMAND, "out.zarr", *DIRECT, *words)
    assert_as_alone(cli, "out.zarr", *options.split())


def test_outputs_on_two_grids_and_in_two_formats(cli):
    network = json.loads(json.dumps(POOLING))
    network["nodes"]["coarse"] = {"channels": 1}
    network["edges"]["side"] = {"from": "n3", "to": "coarse", **conv(1)}
    shutil.rmtree("model")
    save_model("model", network)
    for shard in ("0/2", "1/2"):
        assert not list(Path().glob("**/parcels"))
        outputs = ("--output", "output=a.n5/v", "--output", "coarse=b.zarr")
        cli(*COMMAND, *outputs, *DIRECT, "--chunks", 3, "--shard", shard)
    cli(*COMMAND, "--output", "output=a.npy", "--output", "coarse=b.npy", *DIRECT)
    for shared, alone in (("a.n5/v", "a.npy"), ("b.zarr", "b.npy")):
        np.testing.assert_allclose(volnet.read_volume(shared), np.load(alone), atol=1e-6, rtol=0)


def test_a_shard_that_timed_its_engines_differently_takes_those_of_the_first(cli, monkeypatch):
    compute, used = Predictor.compute, []

    def choosing(predictor, box, context):
        choices = predictor.network.choices
        choices.setdefault("layer", f"chosen at {box}")
        used.append(choices["layer"])
        if len(used) == 1:  # the other shard overtakes this one
            volnet.infer("model", "in.npy", "out.h5", engine="direct", shard="1/2")
        return compute(predictor, box, context)

    monkeypatch.setattr(Predictor, "compute", choosing)
    cli(*COMMAND, "out.h5", *DIRECT, "--block", "14,22,14", "--shard", "0/2")
    assert used[0] != used[1] and used[1:] == [used[1]] * 2


def test_a_dry_run_foretells_the_blocks_and_files(cli):
    words = (*COMMAND, "out.zarr", *DIRECT, "--chunks", 8, "--shard", "0/4")
    foretold = json.loads(cli(*words, "--dry-run", "--json").stdout)
    shown = cli(*words, "--dry-run").stdout
    assert all(word in shown for word in ("blocks", "disk", "files", "memory", "hours"))
    assert sorted(path.name for path in Path().iterdir()) == ["in.npy", "model"]
    assert foretold["hours"] > foretold["hours_to_plan"] > 0 and foretold["memory"] > 0
    assert json.loads(cli(*words, "--json").stdout)["stages"][0]["tasks"] == foretold["stages"][0]["tasks"]
    cli(*words[:-2])
    assert foretold["files"] == sum(path.is_file() for path in Path("out.zarr/0/c").rglob("*"))
    assert foretold["disk"] == volnet.read_volume("out.zarr").nbytes


def test_a_million_blocks_are_planned_without_reading_them(cli):
    zarr.create_array("vast.zarr", shape=(6400,) * 3, chunks=(64,) * 3, dtype="uint8")
    words = ("infer", "model", "vast.zarr", "out.zarr", *DIRECT, "--block", 64, "--normalize", "none")
    report = json.loads(cli(*words, "--shard", "999999/1000000", "--json").stdout)
    assert report["stages"] == [{"name": "predict", "tasks": 10**6, "done": 1}]
