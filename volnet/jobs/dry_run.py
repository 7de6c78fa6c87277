"""A dry run: what a job would take, with nothing written."""

import math
from collections.abc import Sequence
from typing import Any

from volnet.jobs.job import Job
from volnet.jobs.staged_output import StagedOutput
from volnet.jobs.stages import Stage


class DryRun(Job):
    _resumes = True

    def _open(self, output: StagedOutput) -> None:
        if output.preview():
            self._resumes = False

    def _follows(self) -> bool:
        return self._resumes and super()._follows()

    def forecast(self, stages: Sequence[Stage]) -> dict[str, Any]:
        """Sizes are in bytes, before compression. `hours` is for the tasks that are left, on `workers`."""
        rows: list[dict[str, Any]] = []
        disk, files = 0, 0
        for stage in stages:
            cost = stage.cost()
            done = 0 if self.planned_here else len(self.ledger.done.get(stage.name, ()))
            rounds = math.ceil((stage.count - done) / self.workers)
            rows.append(
                {
                    "name": stage.name,
                    "tasks": stage.count,
                    "done": done,
                    "block": list(stage.box(0).shape) if stage.box and stage.count else None,
                    "memory": int(cost.memory),
                    "hours": float(cost.seconds) * rounds / max(stage.count, 1) / 3600,
                }
            )
            disk, files = disk + cost.disk, files + cost.files
        sizes = [output.size(stages[-1].count) for output in self.pending]
        return {
            "next_stage": next((row["name"] for row in rows if row["done"] < row["tasks"]), None),
            "stages": rows,
            "workers": self.workers,
            "memory": max((row["memory"] for row in rows), default=0),
            "hours": self.seconds_to_plan / 3600 + sum(row["hours"] for row in rows),
            "hours_to_plan": self.seconds_to_plan / 3600,
            "disk": int(disk + sum(size for size, _ in sizes)),
            "files": int(files + sum(count for _, count in sizes)),
        }
