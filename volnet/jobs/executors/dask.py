"""Tasks on dask.distributed: a cluster started on this machine, or one that is running already.

Dask places the tasks, and repeats those of a worker that dies. Only task numbers travel: workers read and
write the volumes themselves, and the command alone writes the ledger.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import pickle
import queue
import time
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError

from distributed import Client, Future, KilledWorker

from volnet import __version__
from volnet.errors import VolnetError
from volnet.jobs import writers
from volnet.jobs.cluster import Cluster
from volnet.jobs.executors.dask_client import SECONDS_TO_CONNECT, joined_client, local_client, quiet_dask
from volnet.jobs.executors.dask_worker import TASKS_AT_ONCE, JobSpec, close_job, run_task
from volnet.jobs.job import Job, Opener
from volnet.jobs.recorder import Recorder
from volnet.jobs.stages import Stage

_POLL_SECONDS = 1.0

log = logging.getLogger(__name__)


class Pool(contextlib.ExitStack):
    """`size` counts the workers, and `memory` is the least one's. Local ones start when there is work."""

    def __init__(self, cluster: Cluster, opener: Opener) -> None:
        super().__init__()
        self.cluster, self.size = cluster, cluster.workers or 1
        self._opener = pickle.dumps(opener)
        self._client: Client | None = None
        self._waiting = False
        self.memory: int | None = None

    def connect(self) -> None:
        self.enter_context(quiet_dask())
        if self.cluster.scheduler:
            self._client = self.enter_context(joined_client(self.cluster.scheduler))
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            self.size = max(len(workers), 1)
            self.memory = min(filter(None, (worker["memory_limit"] for worker in workers)), default=None)

    @contextlib.contextmanager
    def working(self, job: Job) -> Iterator[None]:
        """Let workers write the outputs of `job`, and see that none does afterwards."""
        run, finished = uuid.uuid4().hex, [output.finished for output in job.outputs]
        self._spec = JobSpec(run, self._opener, self.cluster, self.size, os.getcwd(), finished, __version__)  # noqa: PTH109
        try:
            for output in job.pending:
                writers.admit_workers(output.folder, run)
            yield
        except BaseException:
            self._release(run, wait=False)
            raise
        else:
            self._release(run, wait=True)
        finally:
            for output in job.pending:
                writers.revoke_workers(output.folder)

    def _release(self, run: str, *, wait: bool) -> None:
        """Have the workers close the inputs, one of which may be the file that the output goes into."""

        async def close() -> None:
            await asyncio.to_thread(close_job, run)

        if self.cluster.scheduler and self._client and self._client.status == "running":
            with contextlib.suppress(Exception):  # a lost cluster takes nothing from the work that is done
                self._client.run(close, wait=wait, on_error="ignore", callback_timeout=SECONDS_TO_CONNECT)
        self.close()

    def run(self, stage: Stage, recorder: Recorder) -> None:
        """Do the recorder's tasks, with only a few for each worker submitted at a time."""
        recorder.show(0)
        if not recorder.todo:
            return
        client = self._client = self._client or self.enter_context(local_client(self.size))
        todo, running, count, polled = iter(recorder.todo), dict[Future, int](), 0, 0.0
        completed = queue.SimpleQueue[Future]()
        failure: VolnetError | None = None
        while count < len(recorder.todo) and (running or not failure):
            with self._noticing_loss():
                if time.monotonic() - polled >= _POLL_SECONDS:
                    polled = time.monotonic()
                    self._poll(client)
                free = 0 if failure else max((TASKS_AT_ONCE + 1) * self.size - len(running), 0)
                for index in itertools.islice(todo, free):
                    key = f"volnet-{stage.name}-{self._spec.run}{index:08x}"
                    future = client.submit(run_task, self._spec, stage.name, index, key=key)
                    running[future] = index
                    future.add_done_callback(completed.put)
                try:
                    future = completed.get(timeout=_POLL_SECONDS)
                except queue.Empty:
                    continue
                index = running.pop(future)
                error = self._error_of(future, stage, index)
            if error:
                failure = failure or error  # what is under way still ends, and is kept
                continue
            with stage.naming("record", index):
                recorder.add(index)
            recorder.show(count := count + 1)
        if failure:
            raise failure

    def _poll(self, client: Client) -> None:
        """Follow a cluster that grows and shrinks."""
        if client.status != "running":
            raise ConnectionError
        present = len(client.nthreads())
        if not present and not self._waiting and self.cluster.scheduler:
            log.info("The scheduler at %s has no worker. Waiting for one.", self.cluster.scheduler)
        self.size, self._waiting = max(present, 1), not present

    def _error_of(self, future: Future, stage: Stage, index: int) -> VolnetError | None:
        try:
            return future.result()
        except KilledWorker as error:
            return VolnetError(
                f"{error.allowed_failures + 1} workers died at {stage.task_name(index)}, perhaps for lack "
                "of memory. Give them more, or delete the unfinished output and give a smaller --memory."
            )
        except (ImportError, RuntimeError) as error:
            if not (isinstance(error, ImportError) or "deserializ" in str(error)):
                raise
            return VolnetError(
                f"The cluster at {self.cluster.scheduler} cannot load the job. "
                f"Install volnet {__version__} where its scheduler and its workers run."
            )

    @contextlib.contextmanager
    def _noticing_loss(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            connected = self._client and self._client.status == "running"
            if connected and not isinstance(error, OSError | CancelledError):
                raise
            raise VolnetError(
                f"The scheduler at {self.cluster.scheduler or 'this machine'} was lost. "
                "Repeat the command, which keeps the finished blocks."
            ) from error
