"""`describe` of a job that runs, waits, has failed or was killed."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from staged_job import VOLUME, centre, fail, paused, wait_until

import volnet
from volnet.errors import VolnetError
from volnet.jobs import runner, watching
from volnet.jobs.ledger import Ledger
from volnet.jobs.stages import Stage
from volnet.jobs.status import Run


@pytest.fixture(autouse=True)
def each_task_is_recorded(monkeypatch):
    monkeypatch.setattr(runner, "SECONDS_BETWEEN_RECORDS", 0)


@pytest.mark.parametrize("who", [{}, {"shard": "0/1", "steal": True}])
def test_a_running_job_gives_its_stage_its_share_and_the_time_left(who, cli, describe):
    with paused("o.h5", ("subtract", 3), **who):
        wait_until(lambda: describe("o.h5")["stages"][2]["done"] == 3)
        facts, said = describe("o.h5"), cli("describe", "o.h5").stdout
    assert (facts["state"], facts["next_stage"], facts["done"]) == ("running", "subtract", 16 / 25)
    assert [(run["pid"], run["shard"]) for run in facts["running"]] == [(os.getpid(), who.get("shard"))]
    assert facts["seconds_left"] > 0 and not facts["failures"] and "Subtracting" in facts["activity"]
    assert "64% is done. It is running." in said and "3 of 12 done, under way" in said and "about 0" in said
    assert describe("o.h5")["state"] == "finished"


def test_a_failure_stands_until_its_own_share_is_repeated(cli, describe):
    with pytest.raises(VolnetError):
        centre("o.zarr", shard="1/2", at={("sum", 3): fail})
    centre("o.zarr", shard="0/2")
    facts = describe("o.zarr")
    (failure,) = facts["failures"]
    assert (facts["state"], facts["running"], facts["seconds_left"]) == ("failed", [], None)
    assert (failure["shard"], failure["stage"], failure["repeated"]) == ("1/2", "sum", False)
    assert "block 3" in failure["message"] and "No space left" in cli("describe", "o.zarr").stdout
    centre("o.zarr", shard="1/2")
    facts = describe("o.zarr")
    assert (facts["state"], facts["failures"][0]["repeated"]) == ("waiting", True)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_killed_job_is_told_from_a_running_one(cli, describe):
    script = "from staged_job import *; centre('o.zarr', at={('mean', 0): pause})"
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    with subprocess.Popen([sys.executable, "-c", script], env=environment) as command:
        try:
            wait_until(lambda: Path("paused").exists() or command.poll() is not None)
            assert describe("o.zarr")["state"] == "running"
        finally:
            command.kill()
    files = sorted(Path().rglob("*"))
    facts = describe("o.zarr")
    assert (facts["state"], facts["failures"][0]["stage"]) == ("killed", "mean")
    assert "It was killed. Repeat" in cli("describe", "o.zarr").stdout
    assert sorted(Path().rglob("*")) == files


def test_a_job_that_replaces_an_output_shows_beside_it(cli, describe):
    volnet.write_volume("o.zarr", VOLUME)
    assert describe("o.zarr")["replacement"] is None
    with paused("o.zarr", ("mean", 0), writing={"overwrite": True}, part_of={"mean": "sum"}):
        facts = describe("o.zarr")
        assert "12 of 13 done, under way, at step 2 of 2" in cli("describe", "o.zarr").stdout
    assert facts["finished"] and facts["replacement"]["state"] == "running"


@pytest.mark.parametrize(("command", "name"), [("measure", "table.csv"), ("mesh", "meshes")])
def test_an_output_that_is_no_volume(command, name, cli, describe):
    volnet.write_volume("labels.npy", (VOLUME // 42).astype("uint32"), voxel_size=1)
    cli(command, "labels.npy", name, "--stage=plan")
    assert (describe(name)["state"], describe(name)["done"]) == ("waiting", 0)
    assert "Nothing is running" in cli("describe", name).stdout


def test_the_time_left_is_at_the_pace_of_all_that_run(tmp_path):
    ledger = Ledger(tmp_path)
    ledger.store(
        {}, [Stage("a", "", 2, seconds=2), Stage("b", "", 10, seconds=20), Stage("c", "", 3, seconds=30)]
    )
    ledger.record("a", [0, 1])
    ledger.record("b", [0, 1, 2, 3])
    timed, new = Run(step="b", step_work=8, step_seconds=16, work=10, seconds=40), Run(step="b")
    assert watching._seconds_left([timed], ledger) == 12 / 0.5 + 30 / 0.25
    assert watching._seconds_left([timed, new], ledger) == 72
    assert watching._seconds_left([new], ledger) is None
