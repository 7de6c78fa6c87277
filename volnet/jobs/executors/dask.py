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
import signal
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Future, KilledWorker, Nanny, Scheduler, Security, SpecCluster

from volnet import __version__
from volnet.errors import InputError, VolnetError
from volnet.files.keys import ensure_key, key_path
from volnet.jobs import writers
from volnet.jobs.cluster import Cluster
from volnet.jobs.executors.dask_worker import TASKS_AT_ONCE, JobSpec, close_job, run_task
from volnet.jobs.job import Job, Opener
from volnet.jobs.stages import Stage

SECONDS_TO_CONNECT = 30
_POLL_SECONDS = 1.0

# Dask would give each worker one thread of OpenMP, and have malloc hand back every buffer that it frees.
_LOCAL = {"distributed.nanny.pre-spawn-environ": {}, "distributed.worker.profile.enabled": False}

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
        # Dask logs a traceback for every lost connection, which a job reports in its own words.
        if not log.isEnabledFor(logging.DEBUG):
            for logger in map(logging.getLogger, ("distributed", "distributed.client", "tornado", "asyncio")):
                self.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL + 1)
        if self.cluster.scheduler:
            self._client = _join(self.cluster.scheduler)
            self.callback(_close, self._client)
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            self.size = max(len(workers), 1)
            self.memory = min(filter(None, (worker["memory_limit"] for worker in workers)), default=None)

    def start_workers(self) -> Client:
        # Workers import from their temporary folder, and Dask's usual one is shared by all users.
        private = self.enter_context(
            tempfile.TemporaryDirectory(prefix="volnet-", ignore_cleanup_errors=True)
        )
        self.enter_context(dask.config.set({**_LOCAL, "temporary-directory": private}))
        with _blocking_sigint():
            local = _start(self.size, _security(Path(private, "key.pem")))
            self.callback(_stop, local)
        client = Client(local, set_as_default=False)
        self.callback(_close, client)
        return client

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

    def run(
        self,
        stage: Stage,
        todo: Sequence[int],
        computed: Callable[[int], None],
        written: Callable[[int], None],
    ) -> None:
        """As `run_tasks`, with only a few tasks for each worker submitted at a time."""
        computed(0)
        if not todo:
            return
        client = self._client = self._client or self.start_workers()
        waiting, running, count, polled = iter(todo), dict[Future, int](), 0, 0.0
        completed = queue.SimpleQueue[Future]()
        failure: VolnetError | None = None
        while count < len(todo) and (running or not failure):
            with self._noticing_loss():
                if time.monotonic() - polled >= _POLL_SECONDS:
                    polled = time.monotonic()
                    self._poll(client)
                free = 0 if failure else max((TASKS_AT_ONCE + 1) * self.size - len(running), 0)
                for index in itertools.islice(waiting, free):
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
                written(index)
            computed(count := count + 1)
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


def _join(address: str) -> Client:
    """Under TLS, with volnet's key, unless only Dask's own settings name one."""
    secure = address.startswith("tls://")
    ours = secure and (os.environ.get("VOLNET_KEY") or not dask.config.get("distributed.comm.tls.ca-file"))
    if ours and not key_path().exists():
        raise InputError(
            f"{key_path()} is missing. Set VOLNET_KEY to the key that {address} was started with."
        )
    security = _security(key_path()) if ours else None
    try:
        return Client(address, timeout=SECONDS_TO_CONNECT, set_as_default=False, security=security)
    except (ValueError, TypeError) as error:
        raise InputError(
            f'"{address}" is not the address of a scheduler ({error}). Write it like tls://head:8786.'
        ) from error
    except (OSError, RuntimeError, ImportError) as error:
        raise VolnetError(
            f"No Dask scheduler answers at {address}. Check the address"
            f"{' and that VOLNET_KEY is its key' * secure}, or run `dask scheduler` there."
        ) from error


def _security(key: Path) -> Security:
    roles = [f"tls_{role}_{part}" for role in ("client", "scheduler", "worker") for part in ("cert", "key")]
    return Security(require_encryption=True, **dict.fromkeys(["tls_ca_file", *roles], str(ensure_key(key))))


class _Scheduler(Scheduler):
    def start_http_server(self, *_: Any, **__: Any) -> None:
        """As `no_http`, but without changing the other schedulers of the caller's process."""


def _start(workers: int, security: Security) -> SpecCluster:
    place = {"host": "127.0.0.1", "protocol": "tls", "security": security, "dashboard": False}
    worker = place | {
        "nthreads": TASKS_AT_ONCE,
        "memory_limit": 0,  # blocks are planned to fit, and Dask's limit would only pause them
        "silence_logs": logging.CRITICAL,
        "preload": ["volnet.jobs.executors.no_http"],
    }
    scheduler = {"cls": _Scheduler, "options": place | {"port": 0}}
    nannies = {
        rank: {"cls": Nanny, "options": worker | {"env": {"LOCAL_RANK": str(rank)}}}
        for rank in range(workers)
    }
    try:
        return SpecCluster(nannies, scheduler, security=security, silence_logs=logging.CRITICAL)
    except RuntimeError as error:
        raise VolnetError(
            f"The workers did not start ({error}). A Python script must ask for them under "
            '`if __name__ == "__main__":`.'
        ) from error


def _close(client: Client) -> None:
    try:
        client.close(timeout=5)
    except Exception:  # a client that was reconnecting raises whatever that did
        client.status = "closed"  # or it would try again as Python exits, for a minute


def _stop(local: SpecCluster) -> None:
    """End the workers now: Dask would wait for blocks that nobody wants any more."""

    async def kill() -> None:
        closing = [nanny.close(timeout=0.2) for nanny in local.workers.values()]
        await asyncio.gather(*closing, return_exceptions=True)

    with contextlib.suppress(OSError):
        local.sync(kill)
        local.close()


@contextlib.contextmanager
def _blocking_sigint() -> Iterator[None]:
    """Processes started within ignore the terminal's Ctrl-C, and are ended by the command, which hears it."""
    if not hasattr(signal, "pthread_sigmask"):
        yield
        return
    resource_tracker.ensure_running()  # which would lift the mask as it starts
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
