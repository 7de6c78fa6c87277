"""Shards, stages and dry runs, which need no scheduler."""

import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import zarr
from staged_job import TWELVE, VOLUME, assert_finished, centre, computed, fail, paused

from volnet import write_volume
from volnet.errors import InputError, VolnetError
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.progress import silent

STAGES = ("sum", "mean", "subtract")


@pytest.mark.parametrize(
    "name", ["o.zarr", "o.n5/v", "o.precomputed", "o.h5", "o.tif", "o.npy", "o.raw", "o.mrc", "slices/"]
)
def test_the_output_is_finished_when_every_share_of_every_stage_is(name, describe):
    for stage in STAGES:
        for index in (2, 0, 1):
            report = centre(name, shard=(index, 3), stage=stage)
            assert report["finished"] == describe(name)["finished"] == ((stage, index) == ("subtract", 1))
            assert report["next_stage"] == describe(name)["next_stage"]
        assert report["next_stage"] == {"sum": "mean", "mean": "subtract", "subtract": None}[stage]
    assert [computed(stage) for stage in STAGES] == [TWELVE, [0], TWELVE]
    assert_finished(name)
    assert centre(name, shard=(0, 3), stage="sum")["finished"]


def test_later_shards_follow_the_first_plan_with_any_block_and_any_count(describe, cli):
    centre("o.zarr", shard="20/50")  # an empty share
    centre("o.zarr", shard="0/2", block=(1, 1, 1))
    assert describe("o.zarr")["stages"][0] == {"name": "sum", "tasks": 12, "done": 6}
    assert "6 of 12 done, next" in cli("describe", "o.zarr").stdout
    for index in range(5):
        centre("o.zarr", shard=(index, 5), stage="sum", block=(5, 6, 7))
    assert centre("o.zarr", block=(9, 9, 9))["finished"]
    assert computed("sum") == computed("subtract") == TWELVE
    assert_finished("o.zarr")


def test_a_plan_binds_once_a_task_is_done_or_it_was_asked_for():
    with pytest.raises(VolnetError, match="block 0"):
        centre("o.h5", block=(5, 6, 7), at={("sum", 0): fail})
    assert not list(Path().glob("o.h5*"))
    assert centre("o.h5", stage="plan")["next_stage"] == "sum"
    assert not computed("sum")
    centre("o.h5", block=(5, 6, 7))
    assert computed("sum") == TWELVE


@pytest.mark.parametrize("seed", range(4))
def test_shards_of_mixed_counts_side_by_side_finish_the_output_once(seed):
    name, shards = ("o.zarr", "o.h5")[seed % 2], [(i, count) for count in (3, 4) for i in range(count)]
    random.Random(seed).shuffle(shards)
    with ThreadPoolExecutor(len(shards)) as pool:
        for stage in STAGES:
            list(pool.map(lambda shard: centre(name, shard=shard, stage=stage), shards))  # noqa: B023
    assert_finished(name)


def test_a_running_shard_keeps_other_jobs_out_and_is_left_to_commit(describe):
    centre("o.zarr", stage="sum")
    centre("o.zarr", stage="mean")
    np.save("other.npy", VOLUME + 1)
    with paused("o.zarr", ("subtract", 0), shard="0/2") as last:
        for other in ({}, {"writing": {"overwrite": True}}, {"shard": "1/2", "input": "other.npy"}):
            with pytest.raises(InputError, match="another job"):
                centre("o.zarr", **other)
        assert not centre("o.zarr", shard="0/1")["finished"]
        assert (describe("o.zarr")["finished"], describe("o.zarr")["done"]) == (False, 1)
    assert last.result()["finished"]
    assert_finished("o.zarr")


def test_a_whole_job_clears_away_the_lock_of_a_killed_shard():
    Path(".o.zarr.volnet-turn").touch()
    centre("o.zarr")
    assert not list(Path().glob(".*"))


def test_a_whole_job_keeps_shards_out():
    with paused("o.zarr", ("sum", 0)), pytest.raises(InputError, match="another job"):
        centre("o.zarr", shard="0/2")
    assert_finished("o.zarr")


def test_a_shard_that_fails_clears_nothing_away_under_another():
    with (
        paused("o.h5", ("sum", 0), shard="0/2"),
        pytest.raises(VolnetError, match=r"block 1 \(0:2,0:3,4:7\)"),
    ):
        centre("o.h5", shard="1/2", at={("sum", 1): fail})
    with pytest.raises(InputError, match=r'"sum" lacks 6 of its 12 tasks\. Run --stage sum first'):
        centre("o.h5", shard="0/2", stage="mean")
    centre("o.h5")
    assert computed("sum") == TWELVE
    assert_finished("o.h5")


@pytest.mark.parametrize(("chunks", "waiting"), [(None, 0), ((1, 3, 2), 0), ((2, 4, 4), 6)])
def test_machines_write_a_store_themselves_but_never_share_a_chunk(chunks, waiting):
    for stage in STAGES:
        centre("o.zarr", shard="0/2" if stage == "subtract" else "0/1", writing={"chunks": chunks})
    assert len(list(Path("o.zarr.partial").glob("**/parcels/*/*"))) == waiting
    assert any(Path("o.zarr.partial/store/0").glob("c/*")) == (not waiting)
    centre("o.zarr", shard="1/2", writing={"chunks": chunks})
    assert_finished("o.zarr")


def test_zarr_shards_hold_the_chunks_at_every_level(cli):
    cli("convert", "in.npy", "o.zarr", "--chunks", 2, "--zarr-shards", "4,6,8", "--pyramid")
    group = zarr.open_group("o.zarr", mode="r")
    assert (group["0"].chunks, group["0"].shards) == ((2, 2, 2), (4, 6, 8))
    np.testing.assert_array_equal(group["0"], VOLUME)
    assert group["1"][:].shape == (3, 3, 4)
    assert sum(path.is_file() for path in Path("o.zarr/0/c").rglob("*")) == 2
    for words, message in {
        "p.zarr --chunks 3": "multiple of --chunks",
        "p.zarr --zarr-format 2": "no shards",
        "p.h5": "does not apply",
    }.items():
        assert message in cli("convert", "in.npy", *words.split(), "--zarr-shards", 4, code=2).stderr


def test_what_shards_refuse_has_a_remedy_that_they_accept():
    with pytest.raises(InputError, match="--overwrite is refused with --shard"):
        centre("o.zarr", shard="0/2", writing={"overwrite": True})
    with pytest.raises(InputError, match='Did you mean "mean"'):
        centre("o.zarr", shard="0/2", stage="means")
    assert not list(Path().glob("o.zarr*"))
    write_volume("old.zarr", VOLUME)
    with pytest.raises(InputError, match="Delete it"):
        centre("old.zarr", shard="0/2")
    centre("o.zarr", shard="0/2")
    np.save("in.npy", VOLUME + 1)
    with pytest.raises(InputError, match=r"delete .*o\.zarr\.partial"):
        centre("o.zarr", shard="1/2")


def test_a_scratch_folder_that_this_machine_lacks_is_not_started_again(describe):
    centre("o.zarr", shard="0/2", writing={"scratch": "local"})
    shutil.rmtree("local")
    with pytest.raises(InputError, match="--scratch that every machine shares"):
        centre("o.zarr", shard="1/2", writing={"scratch": "local"})
    assert describe("o.zarr")["stages"][0]["done"] == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"shard": "4/4"}, "the last is 3/4"),
        *(({"shard": text}, "Write I/N") for text in ("1", "/4", "-1/4", "0/0", "a/b", (1, 2, 3))),
        ({"workers": 0}, "1 or more"),
        ({"scheduler": ""}, "is empty"),
        ({"workers": 2, "shard": "0/2"}, "only one"),
    ],
)
def test_choices_that_make_no_sense(options, message):
    with pytest.raises(InputError, match=message):
        Cluster(**options)


def test_only_a_schedulers_workers_may_have_more_memory_than_this_machine(monkeypatch):
    monkeypatch.setattr("volnet.jobs.job.usable_memory", lambda: 4)
    local, distant = Job(Cluster(workers=2), silent), Job(Cluster(scheduler="head:8786"), silent)
    distant.worker_memory = 64
    assert [local.memory_limit(given) for given in (None, 2, 32)] == [4, 2, 4]
    assert [distant.memory_limit(given) for given in (None, 2, 32)] == [64, 2, 32]


def test_a_dry_run_writes_nothing_and_counts_what_is_left():
    report = centre("new/o.zarr", shard="0/4", dry_run=True)
    assert [path.name for path in Path().iterdir()] == ["in.npy"]
    assert json.loads(json.dumps(report))["stages"][0] == {
        **{"name": "sum", "tasks": 12, "done": 0},
        **{"block": [2, 3, 4], "memory": 100, "hours": 3},
    }
    assert (report["disk"], report["files"], report["finished"]) == (1000 + VOLUME.nbytes, 24, False)
    centre("new/o.zarr", shard="0/4")
    assert centre("new/o.zarr", block=(1, 1, 1), dry_run=True)["hours"] == 9
    centre("new/o.zarr")
    assert sum(path.is_file() for path in Path("new/o.zarr/0/c").rglob("*")) == 12
    assert centre("new/o.zarr", dry_run=True)["finished"]
    np.save("in.npy", VOLUME + 1)
    with pytest.raises(InputError, match="--overwrite"):
        centre("new/o.zarr", dry_run=True)


def test_shards_replace_an_output_once_a_plan_with_overwrite_is_stored():
    centre("o.zarr")
    for old in ("made by this job", "another"):
        Path("computed").unlink()
        if old == "another":
            write_volume("o.zarr", VOLUME, overwrite=True)
        centre("o.zarr", stage="plan", writing={"overwrite": True})
        for _ in range(3):
            reports = [centre("o.zarr", shard=f"{index}/2") for index in range(2)]
        assert reports[-1]["finished"] and len(Path("computed").read_text().splitlines()) == 12 + 1 + 12
        assert_finished("o.zarr")


def test_stages_that_all_carry_overwrite_compute_anew_once():
    stages = [stage["name"] for stage in centre("o.zarr")["stages"]]
    Path("computed").unlink()
    for stage in ("plan", *stages):
        report = centre("o.zarr", stage=stage, writing={"overwrite": True})
    assert report["finished"] and len(Path("computed").read_text().splitlines()) == 12 + 1 + 12
    assert_finished("o.zarr")
