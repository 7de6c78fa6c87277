"""What jobs themselves cost, with tasks that do nothing: for each step, and for each of very many tasks.

python benchmarks/overhead.py    a minute
"""

import contextlib
import functools
import resource
import tempfile
import time
from pathlib import Path

import numpy as np

from volnet.files.recipe import Recipe
from volnet.jobs.cluster import Cluster
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage
from volnet.volumes import ArrayVolume

STEPS = 100
RUNS = {
    "one process": (Cluster(), 50_000),
    "a stealing shard": (Cluster(shard=(0, 1), steal=True), 50_000),
    "two Dask workers": (Cluster(workers=2), 50_000),
}


def open_job(tasks, job):
    job.output("out.npy", ArrayVolume(np.zeros((1, 1, 1))).info, recipe=Recipe("overhead", 1, {}))
    steps = [Stage(f"step {number}", f"step {number}", 4, part_of="steps") for number in range(STEPS + 1)]
    return [*steps, Stage("tasks", "tasks", tasks), Stage("end", "end", 2)]


def measure(cluster, tasks):
    began, files = {}, []

    def progress(update):
        if update.task not in began:
            began[update.task] = time.perf_counter()
            if update.task == "end":
                files.extend(path for path in Path().rglob("*") if path.is_file())

    started = time.perf_counter()
    run_job(functools.partial(open_job, tasks), cluster, progress)
    step, task = (began["tasks"] - began["step 1"]) / STEPS, (began["end"] - began["tasks"]) / tasks
    around = began["step 1"] - started + time.perf_counter() - began["end"]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    return (
        f"{around:.2f} s to start and end, {step * 1e3:.1f} ms a step of four tasks, "
        f"{task * 1e6:.0f} µs each of {tasks:,} tasks; {len(files)} files; a peak so far of {peak} MB"
    )


if __name__ == "__main__":
    for who, run in RUNS.items():
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            print(f"{who}: {measure(*run)}", flush=True)
