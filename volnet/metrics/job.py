"""The job of an `evaluate` that saves its scores, which workers may share and a repeated command resumes.

In its first step every process goes through the scoring, and takes the blocks that no other has (see
`jobs/sharing.py`). In the second, one goes through it again with all blocks at hand, and saves the scores.
"""

import json
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from volnet.files.recipe import Recipe, Stamp
from volnet.geometry import Box
from volnet.jobs.file_output import FileOutput
from volnet.jobs.job import Job
from volnet.jobs.output import FOREIGN
from volnet.jobs.sharing import sharing, together
from volnet.jobs.stages import Cost, Stage
from volnet.metrics.titles import Report
from volnet.volumes import Name, Volume

_SAVED_AS = "scores.json"
# Any one task goes on until all blocks are done. There are many, so that each worker gets one.
_TASKS_PER_WORKER, _DISTANT_TASKS = 3, 1024
_SAMPLE = (64, 256, 256)
_SECONDS_PER_VOXEL = 2e-8


def add_scores(job: Job, path: Path, recipe: Recipe, read: Sequence[Name], *, overwrite: bool) -> FileOutput:
    output = FileOutput(
        job, path, recipe=recipe, saved_as=_SAVED_AS, stamp_of=_stamp_of, protected=read, overwrite=overwrite
    )
    return job.add(output)


def _stamp_of(path: Path) -> Stamp:
    try:
        return Stamp(**json.loads(path.read_bytes())["volnet"])
    except (ValueError, LookupError, TypeError):
        return FOREIGN


def read_scores(path: Path) -> Report:
    return {key: value for key, value in json.loads(path.read_bytes()).items() if key != "volnet"}


def count_tasks(job: Job) -> int:
    if job.cluster.distant or job.cluster.stage:
        return _DISTANT_TASKS
    return _TASKS_PER_WORKER * job.workers * job.parallel


def scoring_steps(
    job: Job,
    output: FileOutput,
    tasks: int,
    score: Callable[[bool], Report],
    volumes: Sequence[Volume],
    memory: int,
) -> list[Stage]:
    """`score` is told whether its result will be kept. `volumes` are those that it reads whole."""

    def share(index: int, _: None) -> None:
        together(job, "blocks", lambda: bool(score(False)))

    def save(index: int, _: None) -> None:
        with sharing(job, "blocks"):
            scores = score(True) | {"volnet": vars(output.partial.stamp)}
        with job.saving(_SAVED_AS) as file:
            file.write(json.dumps(scores, indent=2, allow_nan=False).encode() + b"\n")

    def cost() -> Cost:
        """That of reading, from a sample in the middle of each volume."""
        seconds = 0.0
        for volume in volumes:
            shape, started = np.minimum(_SAMPLE, volume.info.shape), time.perf_counter()
            volume.read(box := Box.of(shape, (volume.info.shape - shape) // 2))
            seconds += (time.perf_counter() - started) * volume.info.box.size / box.size
        return Cost(seconds, memory)

    seconds = volumes[0].info.box.size * _SECONDS_PER_VOXEL
    shared = Stage("score", "Scoring", tasks, share, cost=cost, unit="task", seconds=seconds)
    return [shared, Stage("save", "Summing", 1, save, cost=Cost if tasks else cost, part_of="score")]
