"""Workers, schedulers and commands in processes of their own, and what happens when one is killed."""

import contextlib
import json
import logging
import os
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import h5py
import numpy as np
import pytest
import zarr
from ports import assert_only_keys_admit, listening
from staged_job import (
    TWELVE,
    VOLUME,
    assert_finished,
    centre,
    computed,
    die,
    die_once,
    fail,
    pause,
    wait_until,
)

import volnet
from volnet import write_volume
from volnet.errors import InputError, VolnetError
from volnet.files.keys import ensure_key
from volnet.jobs.executors import dask
from volnet.machine import local_rank

distributed = pytest.importorskip("distributed")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")

ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1])}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    security = dask._security(key := tmp_path_factory.mktemp("key") / "key.pem")
    with (
        pytest.MonkeyPatch.context() as patch,
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=3,
            dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
            security=security,
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as cluster.watcher,
    ):
        patch.setenv("VOLNET_KEY", str(key))
        yield cluster


@pytest.fixture
def address(cluster):
    cluster.watcher.wait_for_workers(2, timeout=300)
    return cluster.scheduler_address


@contextlib.contextmanager
def started(*words):
    """A process, which is killed with all that it started."""
    with subprocess.Popen(
        [sys.executable, *words],
        env=os.environ | ENVIRONMENT,
        start_new_session=True,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def paused_command(arguments):
    script = f"from staged_job import *\ntry: centre({arguments}, at={{('subtract', 7): pause}})\n"
    return started("-c", script + "except KeyboardInterrupt as stop: exit(str(stop))")


@pytest.mark.parametrize("name", ["o.zarr", "o.tif"])
def test_workers_open_a_job_once_and_do_each_task_once(address, name):
    assert centre(name, scheduler=address)["finished"]
    assert computed("sum") == computed("subtract") == TWELVE
    opened = Path("opened").read_text().split()
    assert len(opened) == len(set(opened)) and str(os.getpid()) not in opened
    assert_finished(name)


def test_convert_and_evaluate_give_on_a_scheduler_what_they_give_alone(address):
    labels = np.indices((9, 22, 31)).sum(axis=0, dtype=np.uint32) // 7 + 1
    write_volume("truth.npy", labels)
    write_volume("shifted.npy", np.roll(labels, 2, 2))
    volnet.convert("shifted.npy", "o.zarr", chunks=4, pyramid=True, scheduler=address)
    np.testing.assert_array_equal(volnet.read_volume("o.zarr"), np.load("shifted.npy"))
    options = {"block": (5, 8, 16), "trust_labels": True}
    shared = volnet.evaluate("o.zarr", "truth.npy", out="scores.json", scheduler=address, **options)
    assert shared == json.loads(json.dumps(volnet.evaluate("o.zarr", "truth.npy", **options)))
    assert shared["voi"] > 0.5


def test_workers_let_go_of_an_input_whose_file_takes_the_output(address):
    write_volume("both.h5:/in", VOLUME)
    centre("both.h5:/out", input="both.h5:/in", scheduler=address, writing={"in_place": True})
    assert_finished("both.h5:/out")
    with h5py.File("both.h5") as file:
        assert set(file) == {"in", "out"}


def test_only_a_window_of_tasks_is_submitted(cluster, address, monkeypatch):
    submit, held = distributed.Client.submit, []

    def counted(client, *args, **options):
        held.append(sum(future.status == "pending" for future in client.futures.values()))
        return submit(client, *args, **options)

    monkeypatch.setattr(distributed.Client, "submit", counted)
    centre("o.npy", block=(1, 2, 3), scheduler=address)
    assert len(held) < 90 and max(held) < 6
    assert_finished("o.npy")


@pytest.mark.parametrize("runner", ["process", "scheduler", "shard"])
def test_a_corrupt_chunk_names_its_block_and_leaves_the_output_unfinished(address, describe, runner):
    # Large enough not to be read whole for its fingerprint, which would find the fault before any block.
    zarr.create_array("in.zarr", shape=(600, 500, 500), chunks=(50, 50, 50), dtype="uint8")[0, 0, 150] = 1
    Path("in.zarr/c/0/0/3").write_bytes(b"rot")
    who = {"process": {}, "scheduler": {"scheduler": address}, "shard": {"shard": "1/2"}}[runner]
    with pytest.raises(InputError, match=r"block 3 \(0:50,0:50,150:200\).*in.zarr"):
        centre("o.zarr", input="in.zarr", block=(50, 50, 50), **who)
    assert not describe("o.zarr")["finished"]


def test_a_failed_task_fails_the_run_and_the_others_are_kept(address, describe):
    with pytest.raises(VolnetError, match=r"Worker .* block 7 \(2:4,3:6,4:7\): No space left"):
        centre("o.zarr", scheduler=address, at={("subtract", 7): fail})
    assert describe("o.zarr")["stages"][2]["done"] == len(computed("subtract")) > 0
    centre("o.zarr", scheduler=address)
    assert computed("subtract") == TWELVE
    assert_finished("o.zarr")


def test_the_work_of_a_worker_that_dies_is_done_elsewhere(address):
    centre("o.zarr", scheduler=address, at={("subtract", 5): die_once})
    assert Path("died").exists()
    assert_finished("o.zarr")


def test_a_block_that_kills_every_worker_is_named(cluster, address, monkeypatch):
    monkeypatch.setattr(cluster.scheduler, "allowed_failures", 0)
    with pytest.raises(VolnetError, match=r"died at block 0 \(0:5,0:6,0:7\)"):
        centre("o.zarr", block=(5, 6, 7), scheduler=address, at={("sum", 0): die})


def test_a_worker_that_sees_other_files_does_nothing(address):
    def rewrite():
        np.save("in.npy", VOLUME + 1)

    centre("o.zarr", stage="sum")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(VolnetError, match="see the same files"):
        run = dask.DaskJob.run_tasks
        patch.setattr(dask.DaskJob, "run_tasks", lambda *args: (rewrite(), run(*args)))
        centre("o.zarr", scheduler=address)
    assert not computed("subtract")


def test_a_worker_that_outlives_its_command_cannot_write_into_the_next_job(cluster, address):
    with paused_command(f"'o.zarr', scheduler={address!r}") as command:
        wait_until(Path("paused").exists)
        command.kill()
        command.wait()
    np.save("other.npy", -VOLUME)

    def let_it_try():
        before = computed("subtract").count(7)
        Path("go").touch()
        wait_until(lambda: computed("subtract").count(7) > before)
        busy = lambda dask_worker: len(dask_worker.active_keys)  # noqa: E731
        wait_until(lambda: not any(cluster.watcher.run(busy).values()))

    Path("computed").unlink()
    at = {("subtract", 11): let_it_try}
    centre("o.zarr", input="other.npy", writing={"overwrite": True, "chunks": (2, 3, 4)}, at=at)
    assert_finished("o.zarr", -VOLUME - (-VOLUME).sum() // VOLUME.size)


def test_a_lost_scheduler_ends_the_run_with_a_message_and_any_runner_finishes_it(monkeypatch):
    monkeypatch.setenv("VOLNET_KEY", key := str(ensure_key(Path("key.pem").resolve())))
    quiet = [
        "--host=127.0.0.1",
        "--protocol=tls",
        "--no-dashboard",
        "--preload=volnet.jobs.executors.no_http",
    ]
    quiet += [f"--tls-{part}={key}" for part in ("ca-file", "cert", "key")]
    shared = ("--scheduler-file", "scheduler.json")
    with (
        started("-m", "dask", "scheduler", "--port", "0", *quiet, *shared) as scheduler,
        started("-m", "dask", "worker", "--no-nanny", "--nthreads", "1", *quiet, *shared),
        ThreadPoolExecutor(1) as thread,
    ):
        wait_until(lambda: Path("scheduler.json").exists() and Path("scheduler.json").stat().st_size)
        address = json.loads(Path("scheduler.json").read_text())["address"]
        running = thread.submit(centre, "o.h5", scheduler=address, at={("subtract", 7): pause})
        wait_until(lambda: Path("paused").exists() or running.done())
        scheduler.kill()
        with pytest.raises(VolnetError, match=r"scheduler .* was lost"):
            running.result()
    centre("o.h5")
    assert computed("sum") == TWELVE
    assert_finished("o.h5")


def test_local_workers_admit_nobody_and_end_quietly_on_ctrl_c():
    with paused_command("'o.h5', workers=2") as command:
        wait_until(lambda: Path("paused").exists() or command.poll() is not None)
        wait_until(lambda: len(listening(command.pid)) >= 5)  # one worker can begin before the other listens
        assert {host for host, _ in assert_only_keys_admit(command.pid, 5)} == {"127.0.0.1"}
        os.killpg(command.pid, signal.SIGINT)
        said = command.communicate()[1]  # which waits for the workers too, since they hold the pipe
    assert said.startswith("Interrupted.") and said.count("\n") == 1
    centre("o.h5")
    assert computed("sum") == TWELVE
    assert_finished("o.h5")


def test_local_workers_know_their_rank():
    with contextlib.ExitStack() as stack:
        client = dask.start_workers(2, stack)
        client.wait_for_workers(2, timeout=300)
        assert sorted(client.run(local_rank).values()) == [0, 1]


def test_a_scheduler_under_tls_is_joined_with_its_key_alone(monkeypatch, tmp_path):
    monkeypatch.setattr(dask, "SECONDS_TO_CONNECT", 5)
    with contextlib.ExitStack() as stack:
        cluster = dask.start_workers(0, stack).cluster
        shutil.copy(cluster.security.tls_ca_file, tmp_path / "right.pem")
        monkeypatch.setenv("VOLNET_KEY", "wrong.pem")
        with pytest.raises(InputError, match=r"wrong\.pem is missing\. Set VOLNET_KEY"):
            centre("o.zarr", scheduler=cluster.scheduler_address, stage="plan")
        ensure_key(Path("wrong.pem"))
        with pytest.raises(VolnetError, match="VOLNET_KEY is its key"):
            centre("o.zarr", scheduler=cluster.scheduler_address, stage="plan")
        monkeypatch.setenv("VOLNET_KEY", "right.pem")
        assert centre("o.zarr", scheduler=cluster.scheduler_address, stage="plan")["next_stage"] == "sum"


def test_an_address_where_no_scheduler_is(monkeypatch):
    monkeypatch.setattr(dask, "SECONDS_TO_CONNECT", 0.2)
    with socket.socket() as own:
        own.bind(("127.0.0.1", 0))
        with pytest.raises(VolnetError, match="No Dask scheduler answers"):
            centre("o.zarr", scheduler=f"127.0.0.1:{own.getsockname()[1]}")
    with pytest.raises(InputError, match="not the address"):
        centre("o.zarr", scheduler="nonsense://127.0.0.1")
    assert not list(Path().glob("o.zarr*"))
