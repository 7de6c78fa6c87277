"""Let a job's processes share passes over a volume, where it is not known beforehand which passes there are.

A survey may stop early, or read again once it has found something, so it cannot be laid out as stages.
Instead every process that needs its result runs the same code, within `together`. Each pass goes through
`shared`, where a process takes the next part that nobody holds, and reads what the others found:

    <name>/<pass>/<part>.npz    what a part gave. Whoever computes it holds its lock
    <name>.json                 the result, which a process that comes later only reads

Outside `together` one process does every part, and gets the same result. A kill loses only the parts at hand.
"""

import contextlib
import functools
import itertools
import json
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from volnet.files.locks import BusyError, exclusive
from volnet.files.recipe import plain
from volnet.jobs.executors.local import run_tasks
from volnet.jobs.job import Job
from volnet.jobs.stages import Stage
from volnet.progress import Progress

T = TypeVar("T")
Arrays = Mapping[str, np.ndarray]

PART_VOXELS = 1 << 27
_MOST_PARTS = 1000

_passes = ContextVar[tuple[Job, Iterator[str]] | None]("passes", default=None)


def parts_of(count: int, voxels: int | None = None) -> list[range]:
    """Runs of `count` things. If it is said that they cover so many `voxels`, each run is worth a worker."""
    parts = max(min(count, _MOST_PARTS, count if voxels is None else voxels // PART_VOXELS), 1)
    return [range(count * part // parts, count * (part + 1) // parts) for part in range(parts)]


def once(compute: Callable[[], T]) -> Callable[[], T]:
    """As `functools.cache`, but a second thread waits for the first."""
    lock, cached = threading.Lock(), functools.cache(compute)

    def locked() -> T:
        with lock:
            return cached()

    return locked


def deferred(stage: Stage, twin: Callable[[], Stage]) -> Stage:
    """`stage` with the tasks of its `twin`, which can be made only when their turn has come."""
    made = once(twin)
    return replace(
        stage,
        read=lambda index: made().read(index),
        compute=lambda index, data: made().compute(index, data),
        write=lambda index, result: made().write(index, result),
    )


def together(job: Job, name: str, compute: Callable[[], Any]) -> Any:
    """What `compute` gives, after JSON. It must make the same calls of `shared` in every process."""
    with contextlib.suppress(FileNotFoundError):
        return json.loads((job.folder / f"{name}.json").read_bytes())
    with sharing(job, name):
        result = plain(compute())
    with job.saving(f"{name}.json") as file:
        file.write(json.dumps(result).encode())
    return result


@contextlib.contextmanager
def sharing(job: Job | None, name: str = "") -> Iterator[None]:
    """As `together`, for a result that each process works out from the parts. None turns sharing off."""
    token = _passes.set((job, (f"{name}/{number}" for number in itertools.count())) if job else None)
    try:
        yield
    finally:
        _passes.reset(token)


def shared(parts: Sequence[T], work: Callable[[T], Arrays]) -> Iterator[Arrays]:
    """What `work` gives for each part, in order. Few parts are done beyond the last that is asked for."""
    if len(parts) < 2 or not (passes := _passes.get()):
        return map(work, parts)
    return _claimed(passes[0], next(passes[1]), parts, work)


def run_shared(stage: Stage, progress: Progress) -> None:
    """Return once every task is done. Each leaves its result in the job's folder."""

    def run(part: range) -> Arrays:
        run_tasks(stage, part, lambda done: stage.show(progress, part.start + done, stage.count))
        return {}

    list(shared(parts_of(stage.count) if _passes.get() else [range(stage.count)], run))


def _claimed(job: Job, folder: str, parts: Sequence[T], work: Callable[[T], Arrays]) -> Iterator[Arrays]:
    def do(index: int, *, wait: bool = False) -> None:
        path = job.folder / folder / f"{index}.npz"
        with contextlib.suppress(BusyError), contextlib.ExitStack() as holding:
            with job.pending[0].guard():
                path.parent.mkdir(parents=True, exist_ok=True)
                holding.enter_context(exclusive(path.with_suffix(".lock"), job.pending[0].name, wait=wait))
            if not path.exists():
                with sharing(None):
                    arrays: dict[str, Any] = dict(work(parts[index]))
                with job.saving(f"{folder}/{path.name}") as file:
                    np.savez_compressed(file, **arrays)

    untried = iter(range(len(parts)))
    for index in range(len(parts)):
        while not (path := job.folder / folder / f"{index}.npz").exists():
            # While another process is at this part, a later one is taken.
            if (other := next((each for each in untried if each >= index), None)) is None:
                do(index, wait=True)
            else:
                do(other)
        with np.load(path) as stored:
            yield dict(stored)
