"""A job of three stages that needs no PyTorch: subtract a volume's mean, rounded down, from each voxel.

`part_of` makes some of them steps of a named stage.
`at` maps `(stage, task)` to something that happens there. Each computed task leaves a line in `computed`.
"""

import contextlib
import functools
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import numpy as np

from volnet import read_volume
from volnet.files.recipe import Recipe
from volnet.jobs.cluster import Cluster
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Cost, Stage
from volnet.jobs.tiling import Tiling
from volnet.volumes import WriteOptions, open_volume

VOLUME = np.arange(5 * 6 * 7).reshape(5, 6, 7).astype(np.int16)
CENTRED = VOLUME - VOLUME.sum() // VOLUME.size
TWELVE = list(range(12))


def centre(
    output, *, input="in.npy", block=(2, 3, 4), at=None, writing=None, revision=1, part_of=None, **cluster
):
    opener = functools.partial(
        _open, input, output, block, at or {}, WriteOptions(**(writing or {})), revision
    )
    return run_job(functools.partial(_grouped, opener, part_of or {}), Cluster(**cluster))


def _grouped(opener, part_of, job):
    return [replace(stage, part_of=part_of.get(stage.name)) for stage in opener(job)]


def _open(input, name, block, at, options, revision, job):
    volume = job.enter(open_volume(input, output=name))
    recipe = Recipe("centre", revision, {"input": volume})
    output = job.output(name, volume.info, recipe=recipe, options=options, block=block)
    if job.finished:
        return []
    tiling = Tiling(volume.info.box, tuple(job.plan(lambda: {"block": block})["block"]))
    if job.is_worker:
        with Path("opened").open("a") as file:
            file.write(f"{os.getpid()}\n")

    def noted(stage, compute):
        def run(index, data):
            at.get((stage, index), lambda: None)()
            with Path("computed").open("a") as file:
                file.write(f"{stage} {index} {os.getpid()}\n")
            return compute(data)

        return run

    def save(name, value):
        with job.saving(f"{name}.npy") as file:
            np.save(file, value)

    def load(name):
        return np.load(job.folder / f"{name}.npy")

    blocks = {"read": lambda index: volume.read(tiling[index]), "box": tiling.__getitem__}
    return [
        Stage(
            "sum",
            "Summing",
            len(tiling),
            noted("sum", np.sum),
            write=lambda index, total: save(f"sums/{index}", total),
            cost=lambda: Cost(seconds=3600 * len(tiling), memory=100, disk=1000, files=len(tiling)),
            **blocks,
        ),
        Stage(
            "mean",
            "Averaging",
            1,
            noted("mean", lambda _: sum(load(f"sums/{i}") for i in range(len(tiling))) // tiling.box.size),
            write=lambda _, mean: save("mean", mean),
        ),
        Stage(
            "subtract",
            "Subtracting",
            len(tiling),
            noted("subtract", lambda values: (values - load("mean")).astype(values.dtype)),
            write=lambda index, values: output.write(tiling[index], values),
            **blocks,
        ),
    ]


def computed(stage):
    """The tasks of a stage that were computed, as often as they were."""
    lines = map(str.split, Path("computed").read_text().splitlines() if Path("computed").exists() else [])
    return sorted(int(index) for name, index, _ in lines if name == stage)


def wait_until(holds):
    deadline = time.monotonic() + 300
    while not holds():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_once():
    if not Path("died").exists():
        Path("died").write_text(str(os.getpid()))
        die()


def pause():
    """Make the file `paused`, and wait for the file `go`."""
    go = Path("go").resolve()
    Path("paused").touch()
    wait_until(go.exists)


def fail():
    raise OSError(28, "full")


def assert_finished(name, expected=CENTRED):
    np.testing.assert_array_equal(read_volume(name), expected)
    assert not list(Path().glob("*.partial*"))


@contextlib.contextmanager
def paused(name, task, **options):
    """A run that stands at a task until the block ends."""
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(centre, name, at={task: pause}, **options)
        try:
            wait_until(lambda: Path("paused").exists() or running.done())
            yield running
        finally:
            Path("go").touch()
        running.result()
