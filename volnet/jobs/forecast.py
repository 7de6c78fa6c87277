"""What a dry run says of a job."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from volnet.jobs.job import Job
from volnet.jobs.stages import Cost, Stage


def forecast(job: Job, stages: Sequence[Stage]) -> dict[str, Any]:
    """Sizes are in bytes, before compression. `hours` is for the tasks that are left, on `workers`."""
    costed = [(stage, stage.cost()) for stage in stages]
    rows = [_row(job, list(steps)) for _, steps in itertools.groupby(costed, lambda pair: pair[0].group)]
    blocks = next((stage.count for stage in reversed(stages) if stage.box), 1)
    scratch, waiting = peak([cost for _, cost in costed])
    sizes = [output.size(blocks) for output in job.pending] + [(scratch, waiting)]
    return {
        "next_stage": next((row["name"] for row in rows if row["done"] < row["tasks"]), None),
        "stages": rows,
        "workers": job.workers,
        "memory": max((row["memory"] for row in rows), default=0),
        "hours": job.seconds_to_plan / 3600 + sum(row["hours"] for row in rows),
        "hours_to_plan": job.seconds_to_plan / 3600,
        "disk": int(sum(size for size, _ in sizes)),
        "scratch": scratch,
        "files": int(sum(count for _, count in sizes)),
    }


def peak(costs: Sequence[Cost]) -> tuple[int, int]:
    """The most bytes and files that stages of these costs keep at once."""
    disk = itertools.accumulate((int(cost.disk) for cost in costs), initial=0)
    return max(disk), max(itertools.accumulate((int(cost.files) for cost in costs), initial=0))


def _row(job: Job, steps: Sequence[tuple[Stage, Cost]]) -> dict[str, Any]:
    """A stage's steps taken together."""
    name = steps[0][0].group
    row: dict[str, Any] = {"name": name, "tasks": 0, "done": 0, "block": None, "memory": 0, "hours": 0.0}
    for step, cost in steps:
        done = 0 if job.planned_here else min(len(job.ledger.done.get(step.name, ())), step.count)
        rounds = math.ceil((step.count - done) / job.workers)
        row["tasks"] += step.count
        row["done"] += done
        row["memory"] = max(row["memory"], int(cost.memory))
        row["hours"] += float(cost.seconds) * rounds / max(step.count, 1) / 3600
        if step.box and step.count and (step.name == name or not row["block"]):
            row["block"] = list(step.box(0).shape)
    return row
