"""What an unfinished job keeps on disk: its plan, and which tasks are durably done.

    plan.json          the stages and how they are cut; written once, by a rename, and followed by every run
    done-<run>.jsonl   a line for each group of finished tasks
    notes.json         what the first task was computed with, and the rest must be too

Each run appends to a file of its own. So a line torn by a kill is always the last of its file, and
nothing relies on atomic appends, which shared file systems lack.
"""

import contextlib
import itertools
import json
import os
import uuid
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from volnet.files.atomic import naming, write_json
from volnet.files.locks import exclusive
from volnet.files.recipe import plain
from volnet.files.records import DamagedError, RecordFormat
from volnet.jobs.stages import Stage
from volnet.jobs.task_sets import TaskSet

_FORMAT = RecordFormat(1, "Delete it.")
_TASKS_IN_A_LINE = 10_000


class Ledger:
    """The record of one job under one recipe, with a copy in the folder of each of its outputs.

    `plan` is None until one is stored. `counts` has each step's number of tasks, in order, `groups` the stage
    that it is or is part of, and `done` the tasks that are finished in every output. `begun` says whether any
    run has recorded anything.
    """

    def __init__(self, *folders: Path) -> None:
        self.folders = folders
        self._log = f"done-{uuid.uuid4().hex[:12]}.jsonl"
        copies = [_read_plan(folder / "plan.json") for folder in folders]
        # Without their plan, task numbers mean nothing.
        self._use(copies[0] if all(copy == copies[0] for copy in copies) else {})

    def _use(self, stored: Mapping[str, Any]) -> None:
        self.plan: dict[str, Any] | None = stored.get("plan")
        self.counts: dict[str, int] = dict(stored.get("stages", ()))
        self.groups: dict[str, str] = {step: step for step in self.counts} | stored.get("part_of", {})
        self.weights = _weights(self.counts, stored.get("seconds", {}))
        self.done: dict[str, TaskSet] = {}
        self.begun = False
        self._bytes_read: dict[str, int] = {}

    def read_done(self) -> "Ledger":
        """Take in what every run has recorded since this was last asked."""
        self.done = self.done or {step: TaskSet(count) for step, count in self.counts.items()}
        logs = [{path.name for path in folder.glob("done-*.jsonl")} for folder in self.folders]
        # A run makes all its outputs durable before it writes a line, so any copy of its log speaks for all.
        for name in set.intersection(*logs) if self.counts else ():
            for line in self._new_lines(name):
                # A full disk may have torn it, and one who only watches may see the lines of a newer plan.
                with contextlib.suppress(ValueError, LookupError):
                    entry = json.loads(line)
                    self.done[entry["stage"]].update(entry["tasks"])
                    self.begun = True
        return self

    def _new_lines(self, name: str) -> Iterator[bytes]:
        # The job may just have been finished. NFS shows new lines to one who opens the file anew.
        with contextlib.suppress(FileNotFoundError), (self.folders[0] / name).open("rb") as file:
            file.seek(self._bytes_read.setdefault(name, 0))
            for line in itertools.takewhile(lambda line: line.endswith(b"\n"), file):
                self._bytes_read[name] += len(line)
                yield line

    def store(self, plan: Mapping[str, Any], stages: Sequence[Stage]) -> None:
        """Start again with this plan."""
        for folder in self.folders:
            (folder / "notes.json").unlink(missing_ok=True)
        self._store(plain(plan), stages)

    def has_steps(self, stages: Sequence[Stage]) -> bool:
        return list(self.counts.items()) == [(stage.name, stage.count) for stage in stages]

    def change_steps(self, stages: Sequence[Stage]) -> None:
        """Keep the plan, and the work of the steps before the first that is new or has another count."""
        same = itertools.takewhile(lambda stage: self.counts.get(stage.name) == stage.count, stages)
        kept = {stage.name: self.done[stage.name] for stage in same}
        self._store(self.plan or {}, stages)
        for step, done in kept.items():
            tasks = iter(done)
            while some := list(itertools.islice(tasks, _TASKS_IN_A_LINE)):
                self.record(step, some)

    def _store(self, plan: Mapping[str, Any], stages: Sequence[Stage]) -> None:
        stored = {
            "version": _FORMAT.version,
            "id": uuid.uuid4().hex,
            "stages": [(stage.name, stage.count) for stage in stages],
            "part_of": {stage.name: stage.part_of for stage in stages if stage.part_of},
            "seconds": {stage.name: float(stage.seconds) for stage in stages if stage.seconds},
            "plan": plan,
        }
        for folder in self.folders:
            for stale in folder.glob("done-*.jsonl"):
                stale.unlink()
            write_json(folder / "plan.json", stored)
        self._use(stored)
        self.read_done()

    def record(self, step: str, tasks: Sequence[int]) -> None:
        """Mark tasks as finished. Their data must be durable already."""
        for path in (folder / self._log for folder in self.folders):
            with naming(path), path.open("a", encoding="utf-8") as file:
                file.write(json.dumps({"stage": step, "tasks": tasks}) + "\n")
                file.flush()
                os.fsync(file.fileno())
        self.done[step].update(tasks)
        self.begun = True

    def notes(self, offered: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """The job's notes. The first to offer any decides them."""
        path = self.folders[0] / "notes.json"
        with exclusive(path.with_suffix(".lock"), path, wait=True) if offered else contextlib.nullcontext():
            with contextlib.suppress(FileNotFoundError, ValueError):
                return json.loads(path.read_bytes())
            if offered:
                write_json(path, offered)
            return dict(offered or {})

    def left(self, step: str) -> int:
        return self.counts[step] - len(self.done[step])

    @property
    def next_step(self) -> str | None:
        return next(filter(self.left, self.counts), None)

    @property
    def next_stage(self) -> str | None:
        return self.groups.get(self.next_step or "")

    def share_done(self, step: str = "", more: int = 0) -> float:
        """From 0 to 1, by the time that tasks are likely to take, once `more` of that step are done."""
        done = sum(
            self.weights[each] * (len(self.done[each]) + more * (each == step)) for each in self.counts
        )
        return min(done / (sum(self.weights[each] * count for each, count in self.counts.items()) or 1), 1)

    def lacking(self) -> str:
        row = next(row for row in self.summary()["stages"] if row["name"] == self.next_stage)
        count = row["tasks"]
        return f'the stage "{row["name"]}" lacks {count - row["done"]} of its {count} task{"s" * (count > 1)}'

    def summary(self) -> dict[str, Any]:
        rows: dict[str, dict[str, Any]] = {}
        for step, stage in self.groups.items():
            row = rows.setdefault(stage, {"name": stage, "tasks": 0, "done": 0})
            row["tasks"] += self.counts[step]
            row["done"] += len(self.done[step])
        return {"next_stage": self.next_stage, "stages": list(rows.values())}


def _weights(counts: Mapping[str, int], seconds: Mapping[str, float]) -> dict[str, float]:
    """How long a task of each step takes beside the others. Where a step does not say, it is their mean."""
    mean = sum(seconds.values()) / max(sum(counts[step] for step in seconds), 1) or 1.0
    return {step: seconds.get(step, 0) / max(count, 1) or mean for step, count in counts.items()}


def _read_plan(path: Path) -> dict[str, Any]:
    def parse(stored: dict[str, Any]) -> dict[str, Any]:
        return stored | {"stages": dict(stored["stages"]), "plan": dict(stored["plan"])}

    try:
        return _FORMAT.read(path.read_bytes(), path, parse)
    except (FileNotFoundError, DamagedError):
        return {}  # a damaged plan costs only the work done so far
