"""What runs in a Dask worker: open the job once, and then do tasks of it.

A net's buffers and numba's threads serve one caller, so everything that computes does so in one thread of
this module's. Dask's own threads read and write, two at a time, which overlaps the disk with the work.
"""

import contextlib
import functools
import logging
import pickle
import socket
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from distributed import get_worker

from volnet import __version__
from volnet.errors import InputError, VolnetError, cause_of
from volnet.jobs import writers
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.jobs.staged_output import StagedOutput
from volnet.machine import usable_cores
from volnet.progress import silent

TASKS_AT_ONCE = 2


@dataclass(frozen=True)
class JobSpec:
    """A job, as the command has it. The opener stays pickled, so that a scheduler need not import it."""

    run: str
    opener: bytes
    cluster: Cluster
    workers: int
    directory: str
    finished: Sequence[bool]
    version: str


class _WorkerJob(Job):
    is_worker = True

    def __init__(self, spec: JobSpec, cores: int) -> None:
        super().__init__(spec.cluster, silent, spec.workers)
        self.spec, self.cores = spec, cores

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


class _Executor:
    """The one job that this process has open."""

    def __init__(self) -> None:
        self.computing = ThreadPoolExecutor(1, "volnet-compute")
        self.opening, self.slots = threading.Lock(), threading.Semaphore(TASKS_AT_ONCE)
        self.job: _WorkerJob | None = None

    def do(self, spec: JobSpec, name: str, index: int, cores: int) -> None:
        with self.opening:
            if self.job is None or self.job.spec.run != spec.run:
                self.clear()
                self.computing.submit(self._open, spec, cores).result()
            self.slots.acquire()
        try:
            assert self.job
            stage = self.stages[name]
            result = self.computing.submit(stage.call, "compute", index, stage.call("read", index)).result()
            with stage.naming("write", index):
                stage.write(index, result)
                for output in self.job.pending:
                    output.sync()
        finally:
            self.slots.release()

    def _open(self, spec: JobSpec, cores: int) -> None:
        if spec.version != __version__:
            raise VolnetError(
                f"It has volnet {__version__}, and the command {spec.version}. Install one on both."
            )
        log = logging.getLogger("volnet")
        with contextlib.ExitStack() as undoing:
            job = undoing.enter_context(_WorkerJob(spec, cores))
            job.enter(contextlib.chdir(spec.directory))
            level = log.level
            try:
                log.setLevel(logging.ERROR)  # the command has given the same notices
                self.stages = {stage.name: stage for stage in pickle.loads(spec.opener)(job)}
            finally:
                log.setLevel(level)
            self.job = job
            undoing.pop_all()

    def clear(self) -> None:
        """Close the job, once its tasks here have ended. `opening` is held."""
        for _ in range(TASKS_AT_ONCE):
            self.slots.acquire()
        job, self.job, self.stages = self.job, None, {}
        self.slots.release(TASKS_AT_ONCE)
        if job:
            self.computing.submit(job.close).result()


_executor = _Executor()


def run_task(spec: JobSpec, stage: str, index: int) -> VolnetError | None:
    """An error with a message for the user is returned. Raised, it would reach every log with a traceback."""
    worker = get_worker()
    where = "" if spec.cluster.workers else f"Worker {worker.address} on {socket.gethostname()}: "
    try:
        _executor.do(spec, stage, index, worker.state.nthreads)
    except VolnetError as error:
        return (InputError if isinstance(error, InputError) else VolnetError)(f"{where}{error}")
    except MemoryError:
        return VolnetError(f"{where}out of memory. Start again with a smaller --memory or --block.")
    except OSError as error:  # while opening, since a task's own failures are named
        return VolnetError(f"{where}{cause_of(error)}. Every machine must see the same files.")
    return None


def close_job(run: str) -> None:
    """Let go of a job's files and memory."""
    with _executor.opening:
        if _executor.job and _executor.job.spec.run == run:
            _executor.clear()
