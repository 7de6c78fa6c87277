"""What an unfinished job keeps on disk: its plan, and which tasks are durably done.

    plan.json          the stages and how they are cut; written once, by a rename, and followed by every run
    done-<run>.jsonl   a line for each group of finished tasks
    notes.json         what the first task was computed with, and the rest must be too

Each run appends to a file of its own. So a line torn by a kill is always the last of its file, and
nothing relies on atomic appends, which shared file systems lack.
"""

import collections
import contextlib
import json
import os
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from volnet.files.atomic import write_json
from volnet.files.locks import exclusive
from volnet.files.recipe import plain
from volnet.files.records import DamagedError, RecordFormat

_FORMAT = RecordFormat(1, "Delete it.")
_KEYS = ("id", "stages", "plan")


class Ledger:
    """The record of one job under one recipe, with a copy in the folder of each of its outputs.

    `plan` is None until one is stored. `counts` has each stage's number of tasks, in order, and `done` those
    that are finished in every output. `begun` says whether any run has recorded anything.
    """

    def __init__(self, *folders: Path) -> None:
        self.folders = folders
        self._log = f"done-{uuid.uuid4().hex[:12]}.jsonl"
        copies = [_read_plan(folder / "plan.json") for folder in folders]
        # Without their plan, task numbers mean nothing.
        stored = copies[0] if all(copy == copies[0] for copy in copies) else None
        self.plan: dict[str, Any] | None = stored["plan"] if stored else None
        self.counts: dict[str, int] = dict(stored["stages"]) if stored else {}
        self.done: dict[str, set[int]] = {}
        self.begun = False

    def read_done(self) -> "Ledger":
        """Take in what every run has recorded by now."""
        copies = [_read_done(folder) for folder in self.folders if self.counts]
        self.begun = bool(copies) and all(copies)
        self.done = {stage: set.intersection(*(copy[stage] for copy in copies)) for stage in self.counts}
        return self

    def store(self, plan: Mapping[str, Any], counts: Mapping[str, int]) -> None:
        """Start again with this plan."""
        self.plan, self.counts = plain(plan), dict(counts)
        stored = {"id": uuid.uuid4().hex, "stages": list(counts.items()), "plan": self.plan}
        for folder in self.folders:
            for stale in [*folder.glob("done-*.jsonl"), *folder.glob("notes.json")]:
                stale.unlink()
            write_json(folder / "plan.json", {"version": _FORMAT.version, **stored})
        self.read_done()

    def record(self, stage: str, tasks: Sequence[int]) -> None:
        """Mark tasks as finished. Their data must be durable already."""
        for folder in self.folders:
            with (folder / self._log).open("a", encoding="utf-8") as file:
                file.write(json.dumps({"stage": stage, "tasks": tasks}) + "\n")
                file.flush()
                os.fsync(file.fileno())
        self.done[stage].update(tasks)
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

    @property
    def next_stage(self) -> str | None:
        return next((stage for stage, count in self.counts.items() if len(self.done[stage]) < count), None)

    def share_done(self, more: int = 0) -> float:
        """From 0 to 1, once so many `more` tasks are done."""
        return (sum(map(len, self.done.values())) + more) / max(sum(self.counts.values()), 1)

    def lacking(self) -> str:
        stage = self.next_stage or ""
        count, done = self.counts[stage], len(self.done[stage])
        return f'the stage "{stage}" lacks {count - done} of its {count} task{"s" * (count > 1)}'

    def summary(self) -> dict[str, Any]:
        stages = [
            {"name": stage, "tasks": count, "done": len(self.done[stage])}
            for stage, count in self.counts.items()
        ]
        return {"next_stage": self.next_stage, "stages": stages}


def _read_plan(path: Path) -> dict[str, Any] | None:
    try:
        return _FORMAT.read(path.read_bytes(), path, lambda stored: {key: stored[key] for key in _KEYS})
    except (FileNotFoundError, DamagedError):
        return None  # a damaged plan costs only the work done so far


def _read_done(folder: Path) -> dict[str, set[int]]:
    done = collections.defaultdict[str, set[int]](set)
    for path in folder.glob("done-*.jsonl"):
        with contextlib.suppress(ValueError, FileNotFoundError):  # a torn last line, or a job just finished
            for entry in map(json.loads, path.read_bytes().splitlines()):
                done[entry["stage"]].update(entry["tasks"])
    return done
