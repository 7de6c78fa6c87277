"""What each run of an unfinished output says of itself, for those who watch it from another shell.

    <id>.status   rewritten in place, so that a run can still say that the disk is full
    <id>.alive    locked while it runs. The system frees the lock of a killed process, so no clock is needed.

It is only ever shown: no job depends on it, and a failure to write it stops none.
"""

import contextlib
import json
import os
import socket
import time
import uuid
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from volnet.errors import VolnetError, cause_of
from volnet.files.locks import exclusive, is_locked
from volnet.files.records import DamagedError, RecordFormat
from volnet.jobs.cluster import Cluster
from volnet.jobs.writers import LOCKS

SECONDS_BETWEEN_WRITES = 1.0
_BYTES = 4096
_FORMAT = RecordFormat(1, "Delete it.")

State = Literal["running", "ended", "interrupted", "failed", "killed"]


@dataclass(frozen=True)
class Run:
    """One command. Its pace is `work` in `seconds`, and within `step` it is `step_work` in `step_seconds`.

    Work is in the ledger's weights. `started` and `updated` are seconds since 1970, by its own clock.
    """

    host: str = field(default_factory=socket.gethostname)
    pid: int = field(default_factory=os.getpid)
    shard: str | None = None
    steals: bool = False
    started: float = field(default_factory=time.time)
    updated: float = 0.0
    state: State = "running"
    message: str = ""
    activity: str = "Planning"
    count: str = ""
    workers: int = 1
    lost_workers: int = 0
    step: str | None = None
    step_work: float = 0.0
    step_seconds: float = 0.0
    work: float = 0.0
    seconds: float = 0.0


class Pace:
    """Times the steps of a run."""

    def __init__(self) -> None:
        self._began: dict[str, float] = {}
        self._work: dict[str, float] = {}

    def at(self, step: str, work: float) -> dict[str, Any]:
        """The fields of a `Run` that has by now done so much of this step."""
        now, self._work[step] = time.monotonic(), work
        in_step = now - self._began.setdefault(step, now)
        overall = {"work": sum(self._work.values()), "seconds": now - min(self._began.values())}
        return {"step": step, "step_work": work, "step_seconds": in_step, **overall}


class Status:
    """The files of this run in an output's `folder`, from `begin` to `end`."""

    def __init__(self, folder: Path, cluster: Cluster) -> None:
        self._path = folder / LOCKS / f"{uuid.uuid4().hex}.status"
        self._run = Run(shard=cluster.shard and "{}/{}".format(*cluster.shard), steals=cluster.steal)
        self._alive: contextlib.ExitStack | None = None

    def begin(self) -> None:
        if self._alive is None:
            self._alive = contextlib.ExitStack()
            with contextlib.suppress(OSError):
                self._path.parent.mkdir(exist_ok=True)
                self._alive.enter_context(exclusive(self._path.with_suffix(".alive"), self._path, wait=True))
                self._path.touch()
            self._write(replace(self._run, state="running"))

    def note(self, **changes: Any) -> None:
        """Figures are written now and then, and anything else at once."""
        if self._alive is not None:
            before, run = self._run, replace(self._run, **changes)
            keys = ("activity", "step", "workers", "lost_workers")
            is_news = any(getattr(before, key) != getattr(run, key) for key in keys)
            is_first_pace = run.step_work and not before.step_work
            self._run = run
            if is_news or is_first_pace or abs(time.time() - before.updated) >= SECONDS_BETWEEN_WRITES:
                self._write(run)

    def end(self, error: BaseException | None = None) -> None:
        if self._alive is not None:
            with self._alive:
                self._alive = None
                self._write(replace(self._run, **_ending(error)))

    def _write(self, run: Run) -> None:
        self._run = replace(run, updated=time.time())
        text = json.dumps({"version": _FORMAT.version, **asdict(self._run)})
        with contextlib.suppress(OSError), self._path.open("r+b") as file:
            file.write(text.encode().ljust(_BYTES))


def _ending(error: BaseException | None) -> dict[str, Any]:
    if error is None:
        return {"state": "ended"}
    if isinstance(error, KeyboardInterrupt):
        return {"state": "interrupted", "message": "It was told to stop."}
    said = cause_of(error) if isinstance(error, OSError) else str(error)
    known = isinstance(error, OSError | VolnetError)
    return {"state": "failed", "message": (said if known else f"{type(error).__name__}: {said}")[:1000]}


def read_runs(folder: Path) -> list[Run]:
    """Every run so far, the oldest first. It needs no right to write."""
    runs = filter(None, map(_read_run, folder.glob(f"{LOCKS}/*.status")))
    return sorted(runs, key=lambda run: run.started)


def _read_run(path: Path) -> Run | None:
    def parse(fields: dict[str, Any]) -> Run:
        del fields["version"]
        return Run(**fields)

    alive = is_locked(path.with_suffix(".alive"))  # asked first, since a run says that it ends before it does
    for _ in range(3):  # it may just be being written
        with contextlib.suppress(FileNotFoundError, DamagedError):
            run = _FORMAT.read(path.read_bytes(), path, parse)
            if run.state == "running" and not alive:
                return replace(run, state="killed", message="It was killed, or its machine went down.")
            return run
    return None
