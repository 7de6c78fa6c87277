"""What .ci/slurm submits: each script of docs/slurm, unchanged, with tasks cancelled or requeued at work.

Every output must be that of one process. Without --full, `sbatch` is told to start fewer tasks.
"""

import argparse
import contextlib
import itertools
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import psutil

import volnet

sys.path.insert(0, str(Path(__file__).parents[1] / "benchmarks"))
from cluster import INFER, SEGMENT, check, make_small_jobs

IN_STEPS = (*SEGMENT, "--save-graph=out.graph")  # for which the stage "graph" has many steps
_caught = set()


def say(*words):
    return subprocess.run(words, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def wait_for(find, seconds=0.1):
    for tries in itertools.count(1):
        if found := find():
            return found
        assert tries * seconds < 600 and (tries % 50 or say("squeue", "-h") or find()), f"in vain: {find}"
        time.sleep(seconds)
    return None


def submit(*words):
    return say("sbatch", "--parsable", *words)


def ended(job):
    """The state of the job, or of each of its tasks, once the queue is empty."""
    wait_for(lambda: not say("squeue", "-h"), 0.5)
    return say("squeue", "-hr", "--states=all", "--sort=i", f"--jobs={job}", "-o%T").split()


def caught(name, stage, signal=signal.SIGSTOP):
    """Stop a process that is at work on this stage, so that it cannot end first, and give its Slurm job."""

    def find():
        with contextlib.suppress(volnet.InputError):  # no task has started yet
            facts = volnet.describe(name)
            assert not facts["finished"], f"{name} was finished before a task was caught in {stage}"
            if facts["next_stage"] == stage and facts["done"] and facts["activity"] != "Planning":
                return next((run for run in facts["running"] if run["pid"] not in _caught), None)
        return None

    process = psutil.Process(wait_for(find)["pid"])
    variables = process.environ()
    process.send_signal(signal)
    _caught.add(process.pid)
    parts = [variables.get(f"SLURM_ARRAY_{part}_ID") for part in ("JOB", "TASK")]
    return "_".join(parts) if all(parts) else variables["SLURM_JOB_ID"]


def shard(full):
    """One task is requeued, and one cancelled, so the array is submitted again."""
    count = 16 if full else 3
    command = [*["--array=0-2"] * (not full), "shard.sh", *INFER, "out.zarr"]
    job = submit(*command)
    say("scancel", cancelled := caught("out.zarr", "predict"))
    say("scontrol", "requeue", caught("out.zarr", "predict"))
    states = ended(job)
    assert sorted(states) == ["CANCELLED", *["COMPLETED"] * (count - 1)], states
    facts = volnet.describe("out.zarr")
    (left,) = (each["shard"] for each in facts["failures"] if not each["repeated"])
    assert (facts["state"], left) == ("interrupted", f"{cancelled.split('_')[1]}/{count}"), facts
    assert ended(submit(*command)) == ["COMPLETED"] * count
    return check("out.zarr", INFER)


def steal(full):
    """One array does all stages, though one task is killed outright and one requeued."""
    job = submit(*["--array=0-2"] * (not full), "shard.sh", *IN_STEPS, "out.zarr", "--steal")
    caught("out.zarr", "fragments", signal.SIGKILL)
    assert volnet.describe("out.zarr")["stages"][1]["tasks"] > 10
    say("scontrol", "requeue", caught("out.zarr", "graph"))
    states = ended(job)
    assert states.count("COMPLETED") == len(states) - 1, states
    return check("out.zarr", SEGMENT)


def stages(full):
    """A requeued task is waited for. One that is cancelled while it waits fails the script."""
    os.environ |= {} if full else {"SHARDS": "2"}
    command = ["stages.sh", *IN_STEPS, "out.zarr"]
    job = submit(*command)
    say("scontrol", "requeue", caught("out.zarr", "graph"))
    say("scontrol", "requeuehold", task := caught("out.zarr", "labels"))
    wait_for(lambda: say("squeue", "-h", "--states=PENDING"), 0.5)
    say("scancel", task)
    assert (states := ended(job)) == ["FAILED"], states
    assert volnet.describe("out.zarr")["next_stage"] == "labels"
    assert ended(submit(*command)) == ["COMPLETED"]
    return check("out.zarr", SEGMENT)


def dask(full):
    """The whole job is requeued, and leaves no key behind."""
    job = submit(*["--ntasks=2"] * (not full), "dask.sh", *IN_STEPS, "out.zarr")
    say("scontrol", "requeue", caught("out.zarr", "fragments"))
    assert (states := ended(job)) == ["COMPLETED"], states
    assert not list(Path().glob(".volnet-job-*"))
    return check("out.zarr", SEGMENT)


def train(full):
    """It is requeued, and resumes. There is one node, whatever the script asks for."""
    volnet.write_volume("labels.npy", np.load("segment.npy"))
    words = ["train", "model/spec.yaml", "--raw=raw.zarr", "--labels=labels.npy", "--out=run", "--steps=60"]
    words += ["--threads=1", "--engine=direct", "--set=train.patch=16", "--trust-labels"]
    job = submit("--nodes=1", *["--ntasks-per-node=2"] * (not full), "train.sh", *words)
    wait_for(lambda: (log := Path("run/log.jsonl")).exists() and log.stat().st_size)
    say("scontrol", "requeue", job)
    assert (states := ended(job)) == ["COMPLETED"], states
    said = Path(f"slurm-{job}.out").read_text()
    assert "Resuming after step" in said and "run: 60 steps" in said, said
    return "resumed"


def main():
    parts = {part.__name__: part for part in (shard, steal, stages, dask, train)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts), help=f"some of: {', '.join(parts)}")
    parser.add_argument("--full", action="store_true", help="16 tasks at once, which need about 8 GB")
    parser.add_argument("--side", type=int, default=128, help="enough voxels to catch a task at work")
    args = parser.parse_args()
    make_small_jobs(args.side, [SEGMENT, *[INFER] * ("shard" in args.parts)])
    for name in args.parts:
        print(f"{name}: {parts[name](args.full)}", flush=True)
        shutil.rmtree("out.graph", ignore_errors=True)


if __name__ == "__main__":
    main()
