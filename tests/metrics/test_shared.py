"""`evaluate` gives the same scores on workers and as shards."""

import json
from pathlib import Path

import numpy as np
import pytest
from scipy import ndimage

import volnet
from volnet.metrics.truth import Truth

SHAPE, BLOCK = (9, 22, 31), (5, 8, 16)


@pytest.fixture(autouse=True)
def volumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)
    monkeypatch.setattr("volnet.metrics.job._DISTANT_TASKS", 4)
    random = np.random.default_rng(0)
    seeds = np.zeros(SHAPE, np.uint32)
    seeds.flat[random.choice(seeds.size, 20, replace=False)] = np.arange(1, 21)
    truth = seeds[*ndimage.distance_transform_edt(seeds == 0, return_indices=True)[1]]
    volnet.write_volume("truth.npy", truth, voxel_size=10)
    volnet.write_volume("labels.npy", np.roll(truth, 2, 2) % 17 + 1, voxel_size=10)
    same = np.stack([truth == np.roll(truth, 1, axis) for axis in range(3)])
    affinities = (0.4 * same + 0.6 * random.random(same.shape)).astype(np.float32)
    volnet.write_volume("affinities.h5", affinities, voxel_size=10, offsets=-np.eye(3, dtype=int))
    Path("traced.swc").write_text("".join(f"{x + 1} 0 {10 * x + 5} 105 45 1 {x or -1}\n" for x in range(30)))


@pytest.mark.parametrize("prediction", ["labels.npy", "affinities.h5"])
def test_shards_read_each_block_once_and_give_the_scores_of_one_process(monkeypatch, prediction):
    options = {"skeletons": "traced.swc", "tolerance": 10}
    alone = json.loads(json.dumps(volnet.evaluate(prediction, "truth.npy", **options)))
    counted, count = [], Truth._table
    monkeypatch.setattr(Truth, "_table", lambda *args: counted.append(args[2]) or count(*args))
    options |= {"block": BLOCK, "out": "scores.json"}
    assert not volnet.evaluate(prediction, "truth.npy", shard="1/2", **options)["finished"]
    by_first = len(counted)
    assert volnet.evaluate(prediction, "truth.npy", shard="0/2", memory="1G", **options) == alone
    assert volnet.evaluate(prediction, "truth.npy", **options) == alone
    assert len(counted) == by_first >= 12 and alone["worst_merges"] + alone["worst_splits"]


def test_workers_give_the_scores_and_the_page_of_one_process_and_leave_nothing(cli):
    command = ("evaluate", "labels.npy", "truth.npy", "--json")
    shared = cli(*command, "--workers", 2, "--block", "5,8,16", "--scratch", "scratch", "--report", "a.html")
    assert shared.stdout == cli(*command, "--report", "b.html").stdout
    assert Path("a.html").read_text() == Path("b.html").read_text()
    assert not list(Path("scratch").iterdir())


def test_saved_scores_are_never_those_of_other_inputs_and_replace_nothing_unasked(cli):
    command = ("evaluate", "labels.npy", "truth.npy", "--skeletons", "traced.swc")
    assert "Give --out" in cli(*command, "--shard", "0/2", code=2).stderr
    assert "hours" in cli(*command, "--out", "scores.json", "--dry-run").stdout
    cli(*command, "--out", "scores.json")
    assert "another --tolerance" in cli(*command, "--out", "scores.json", "--tolerance", 10, code=2).stderr
    Path("traced.swc").write_text("1 0 5 105 45 1 -1\n2 0 205 105 45 1 1\n")
    assert "another skeletons" in cli(*command, "--out", "scores.json", code=2).stderr
    Path("mine.json").write_text("[1]")
    assert "--overwrite" in cli(*command, "--out", "mine.json", code=2).stderr
    cli(*command, "--out", "traced.swc", "--overwrite", code=2)
