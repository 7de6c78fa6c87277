"""What runs in a Dask worker: open the job once, and then do tasks of it.

A net's buffers and numba's threads serve one caller, so everything that computes does so in one thread of
this module's. Dask's own threads read and write, two at a time, which overlaps the disk with the work.
"""

import asyncio
import contextlib
import functools
import logging
import pickle
import socket
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from distributed import get_worker

from volnet import __version__
from volnet.errors import InputError, VolnetError, cause_of
from volnet.jobs import writers
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.jobs.output import StagedOutput
from volnet.machine import usable_cores

TASKS_AT_ONCE = 2
SECONDS_FOR_A_BATCH = 1.0
"""A worker gives back what it has not begun by then, since quick tasks may be followed by slow ones."""

_computing = ThreadPoolExecutor(1, "volnet-compute")
_opening, _slots = threading.RLock(), threading.Semaphore(TASKS_AT_ONCE)
_open_jobs: dict[str, "_WorkerJob"] = {}
"""At most one, under its run."""


@dataclass(frozen=True)
class JobSpec:
    """A job, as the command has it. The opener stays pickled, so that a scheduler need not import it."""

    run: str
    opener: bytes
    cluster: Cluster
    workers: int
    directory: Path
    finished: Sequence[bool]
    version: str


@dataclass
class Outcome:
    """The first `done` tasks of a batch are durable. An `error` is returned, or it would reach every log."""

    done: int = 0
    seconds: float = 0.0
    error: VolnetError | None = None


class _WorkerJob(Job):
    is_worker = True

    def __init__(self, spec: JobSpec, cores: int) -> None:
        if spec.version != __version__:
            raise VolnetError(
                f"It has volnet {__version__}, and the command {spec.version}. Install one on both."
            )
        super().__init__(spec.cluster)
        self.spec, self.cores, self.workers = spec, cores, spec.workers
        log = logging.getLogger("volnet")
        level = log.level
        try:
            log.setLevel(logging.ERROR)  # the command has given the same notices
            self.enter(contextlib.chdir(spec.directory))
            self.stages = {stage.name: stage for stage in pickle.loads(spec.opener)(self)}
        except BaseException:
            self.close()
            raise
        finally:
            log.setLevel(level)

    def _open(self, output: StagedOutput) -> None:
        output.finished = self.spec.finished[len(self.outputs)]
        if output.finished:
            return
        if not (writers.is_admitted(output.folder, self.spec.run) and output.attach()):
            raise VolnetError(
                f"{output.folder} is missing here, or the model or an input is not what the command saw. "
                "Every machine must see the same files, at the same paths and unchanged while the job runs."
            )
        self.callback(output.writer.close)
        output.guard = functools.partial(writers.writing_for, output.folder, self.spec.run)

    def _follows(self) -> bool:
        return True

    def threads(self, given: int | None) -> int:
        return super().threads(given) or min(self.cores, usable_cores())


def _do(spec: JobSpec, name: str, batch: Sequence[int], cores: int, outcome: Outcome) -> None:
    with _opening:
        if spec.run not in _open_jobs:
            for run in list(_open_jobs):
                _close(run)
            _open_jobs[spec.run] = _computing.submit(_WorkerJob, spec, cores).result()
        job = _open_jobs[spec.run]
        _slots.acquire()
    started, written = time.monotonic(), 0
    try:
        stage = job.stages[name]
        try:
            for index in batch:
                result = _computing.submit(stage.call, "compute", index, stage.call("read", index)).result()
                stage.call("write", index, result)
                del result
                written += 1
                if time.monotonic() - started > SECONDS_FOR_A_BATCH:
                    break
        finally:
            if written:
                with stage.naming("write", batch[written - 1]):
                    for output in job.pending:
                        output.sync()
                outcome.done, outcome.seconds = written, time.monotonic() - started
    finally:
        _slots.release()


def _close(run: str) -> None:
    """Let go of a job's files and memory, once its tasks here have ended."""
    with _opening:
        if job := _open_jobs.pop(run, None):
            for _ in range(TASKS_AT_ONCE):
                _slots.acquire()
            _slots.release(TASKS_AT_ONCE)
            job.stages.clear()  # they refer to the job, and would wait for the garbage collector
            _computing.submit(job.close).result()


def run_batch(spec: JobSpec, stage: str, batch: Sequence[int]) -> Outcome:
    worker, outcome = get_worker(), Outcome()
    where = "" if spec.cluster.workers else f"Worker {worker.address} on {socket.gethostname()}: "
    try:
        _do(spec, stage, batch, worker.state.nthreads, outcome)
    except VolnetError as error:
        outcome.error = (InputError if isinstance(error, InputError) else VolnetError)(f"{where}{error}")
    except MemoryError:
        outcome.error = VolnetError(f"{where}out of memory. Start again with a smaller --memory or --block.")
    except OSError as error:  # while opening, since a task's own failures are named
        outcome.error = VolnetError(f"{where}{cause_of(error)}. Every machine must see the same files.")
    return outcome


async def close_job(run: str) -> None:
    await asyncio.to_thread(_close, run)
