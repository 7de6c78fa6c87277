"""Workers as processes: on this machine, and under torchrun on separate hosts."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
import torch
from hosts import NoNamespaces, separate_hosts
from ports import listening

from volnet.network.model import read_model

NET = {"unet": {"widths": [4, 6], "convs": 1, "padding": "same", "norm": "none"}}
ENDLESS = {"steps": 10**6, "validate_every": 10**6}
PATIENCE = 600  # only a hang gets this far


@pytest.fixture(autouse=True)
def key(tmp_path, monkeypatch):
    monkeypatch.setenv("VOLNET_KEY", str(tmp_path / "keys/key.pem"))


@pytest.fixture
def start(tmp_path, installed):
    """Start `volnet train`, in a process group of its own that does not outlive the test."""
    processes = []

    def run(spec, *options, launcher=(), out="run", **variables):
        command = [
            *launcher,
            installed,
            "train",
            spec,
            "--out",
            tmp_path / out,
            "--engine",
            "direct",
            *options,
        ]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        process = subprocess.Popen(command, env=os.environ | variables, start_new_session=True, **pipes)
        processes.append(process)
        return process

    yield run
    for process in processes:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.communicate()


@pytest.fixture
def hosts():
    try:
        with separate_hosts(2) as made:
            yield made
    except NoNamespaces as error:
        pytest.skip(str(error))


def takes_steps(process, folder):
    """Wait until it has logged a few, or has ended."""
    log = folder / "log.jsonl"
    while process.poll() is None and not (log.exists() and log.read_bytes().count(b"\n") > 2):
        time.sleep(0.01)
    return process.poll() is None


def running_command(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.cmdline()
    return []


def ending(process, code):
    """Its messages. They end only when every process that shares its stderr is gone."""
    messages = process.communicate(timeout=PATIENCE)[1]
    assert process.returncode == code, messages
    assert "Traceback" not in messages
    return messages


def test_two_processes_equal_one_with_the_doubled_batch(write_spec, cli, train, tmp_path):
    spec = write_spec(network=NET, train={"optimizer": {"type": "sgd", "rate": 0.1}})
    result = cli("train", spec, "--out", tmp_path / "two", "--engine", "direct", "--workers", 2, "--json")
    assert json.loads(result.stdout)["steps"] == 4
    train(spec, "one", overrides=["train.batch=2"])
    torch.testing.assert_close(read_model(tmp_path / "two").weights, read_model(tmp_path / "one").weights)


def test_a_finished_or_refused_run_starts_no_worker(write_spec, train, cli, tmp_path, monkeypatch):
    train(spec := write_spec())
    monkeypatch.setattr("volnet.training.job.local_group", lambda *_: pytest.fail("Workers were started."))
    cli("train", spec, "--out", tmp_path / "run", "--workers", 2)
    assert (
        "another train.seed"
        in cli("train", spec, "--out", tmp_path / "run", "--workers", 2, "--seed", 1, code=2).stderr
    )


def test_a_worker_that_cannot_start_ends_the_job(write_spec, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("volnet.training.distributed.launch._WORKER", "raise SystemExit(7)")
    failure = cli("train", write_spec(), "--out", tmp_path / "run", "--workers", 2, code=1)
    assert "Worker 1 ended with exit code 7" in failure.stderr
    assert not (tmp_path / "run").exists()


def test_a_killed_worker_ends_the_job_with_a_message(write_spec, start, tmp_path):
    first = start(write_spec(train=ENDLESS), "--workers", "2")
    assert takes_steps(first, tmp_path / "run"), first.stderr.read()
    children = psutil.Process(first.pid).children()  # another may be compiling kernels
    next(each for each in children if "local_worker" in " ".join(running_command(each))).kill()
    messages = ending(first, 1)
    assert "Error: Worker 1 was ended by signal 9" in messages
    assert "Repeat the command to resume" in messages


def test_workers_leave_no_port_open_and_ctrl_c_saves_every_ones_state(write_spec, start, read_log, tmp_path):
    first = start(write_spec(train=ENDLESS | {"exchange": "compress"}), "--workers", "2")
    assert takes_steps(first, tmp_path / "run"), first.stderr.read()
    assert not listening(first.pid)
    os.killpg(first.pid, signal.SIGINT)
    assert ending(first, 130).count("Interrupted. Saved") == 1
    record = json.loads((tmp_path / "run/training.json").read_text())
    assert (record["step"], record["workers"]) == (len(read_log()), 2)
    assert b"worker1/residual/" in (tmp_path / "run/training.safetensors").read_bytes()


def test_the_batch_script_trains_with_no_port_left_open(write_spec, installed, tmp_path):
    stand_ins = {
        "srun": 'for id in 0 1; do SLURM_PROCID=$id "$@" & done; wait -n',
        "hostname": "echo localhost",
    }
    for name, body in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        variables = {"PORT": str(free.getsockname()[1]), "SLURM_NTASKS": "2", "SLURM_CPUS_PER_TASK": "1"}
    variables["PATH"] = os.pathsep.join([str(tmp_path), str(Path(installed).parent), os.environ["PATH"]])
    command = ["bash", Path(__file__).parents[2] / "docs/slurm/train.sh", "train", write_spec(train=ENDLESS)]
    command += ["--out", tmp_path / "run", "--engine", "direct"]
    with subprocess.Popen(command, env=os.environ | variables, start_new_session=True) as script:
        try:
            assert takes_steps(script, tmp_path / "run")
            assert not listening(script.pid)
        finally:
            os.killpg(script.pid, signal.SIGKILL)
    assert json.loads((tmp_path / "run/training.json").read_text())["workers"] == 2


def test_torchrun_across_hosts_sends_fifteen_times_less_with_compression(write_spec, hosts, tmp_path):
    """One script trains twice, and each host counts what its interface sends from step 2 to step 6."""
    (script := tmp_path / "script.py").write_text(
        """import json, sys, psutil, volnet
from volnet.training.learner import Learner
from volnet.training.reporting.reporter import Reporter

Reporter.update = lambda *_: None
step, sent = Learner.step, []
def counted(learner, batch, number, rate):
    sent.append(psutil.net_io_counters(pernic=True)["eth0"].bytes_sent)
    return step(learner, batch, number, rate)
Learner.step = counted

for exchange in ("allreduce", "compress"):
    sent.clear()
    overrides = [f"train.exchange={exchange}"]
    result = volnet.train(sys.argv[1], out=exchange, engine="direct", overrides=overrides)
    print(json.dumps([result["steps"], sent[6] - sent[2]]))
"""
    )
    network = {"unet": {"widths": [32, 64], "padding": "same", "norm": "none"}}
    spec = write_spec(network=network, train={"patch": 4, "steps": 8, "validate_every": 100})
    torchrun = [Path(sys.executable).with_name("torchrun"), "--nnodes=2", f"--master-addr={hosts[0].address}"]
    workers = []
    for rank, host in enumerate(hosts):
        (own := tmp_path / f"host{rank}").mkdir()
        command = host.command(*torchrun, f"--node-rank={rank}", script, spec)
        workers.append(subprocess.Popen(command, cwd=own, stdout=subprocess.PIPE))
    try:
        outputs = [worker.communicate(timeout=PATIENCE)[0] for worker in workers]
    finally:
        for worker in workers:
            worker.terminate()
    assert [worker.returncode for worker in workers] == [0, 0]
    counts = torch.tensor([list(map(json.loads, output.splitlines())) for output in outputs])
    assert (counts[..., 0] == 8).all()
    exact, compressed = counts[..., 1].sum(0).tolist()
    assert exact > 15 * compressed > 0
    assert not any((tmp_path / "host1").iterdir())  # only the first worker needs the model's folder


def test_a_host_that_falls_silent_ends_the_job_on_both(write_spec, start, hosts, tmp_path):
    spec = write_spec(train=ENDLESS)
    variables = {"WORLD_SIZE": "2", "MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500"}
    for seconds in ("4", "60"):  # on a loaded machine, the short wait can run out before the plug is pulled
        variables["VOLNET_WORKER_TIMEOUT"] = seconds
        workers = [
            start(spec, launcher=host.command(), out=seconds, RANK=str(rank), **variables)
            for rank, host in enumerate(hosts)
        ]
        if takes_steps(workers[0], tmp_path / seconds):
            break
        early = [ending(worker, 1) for worker in workers]
    else:
        pytest.fail("".join(early))
    hosts[1].unplug()
    for worker in workers:
        assert "did not answer within VOLNET_WORKER_TIMEOUT" in ending(worker, 1)
