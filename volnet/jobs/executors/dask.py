"""Tasks on dask.distributed: a cluster started on this machine, or one that is running already.

Dask places the tasks, and repeats those of a worker that dies. Only task numbers travel: workers read and
write the volumes themselves, and the command alone writes the ledger.
"""

import asyncio
import contextlib
import logging
import os
import pickle
import queue
import signal
import sys
import tempfile
import time
import uuid
from collections.abc import Collection, Iterator, Sequence, Set
from concurrent.futures import CancelledError
from multiprocessing import forkserver, resource_tracker
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Future, KilledWorker, Nanny, Scheduler, Security, SpecCluster

from volnet import __version__
from volnet.errors import InputError, VolnetError
from volnet.files.keys import ensure_key, key_path
from volnet.jobs import writers
from volnet.jobs.cluster import PLAN
from volnet.jobs.executors.batches import Batches
from volnet.jobs.executors.dask_worker import TASKS_AT_ONCE, JobSpec, Outcome, close_job, run_batch
from volnet.jobs.executors.local import Tell
from volnet.jobs.job import Job, Opener
from volnet.jobs.stages import Stage

SECONDS_TO_CONNECT = 30
_POLL_SECONDS = 1.0
# Workers that are forked from one server share its imports. macOS's libraries do not survive a fork, and the
# path of the server's socket may have only about a hundred bytes. Python 3.11.0 opens it to every user.
_MAY_FORK = sys.platform == "linux" and len(tempfile.gettempdirb()) < 70 and sys.version_info >= (3, 11, 1)
_START_METHOD = "forkserver" if _MAY_FORK else "spawn"

# Dask would give each worker one thread of OpenMP, and have malloc hand back every buffer that it frees.
_LOCAL = {
    "distributed.nanny.pre-spawn-environ": {},
    "distributed.worker.profile.enabled": False,
    "distributed.worker.multiprocessing-method": _START_METHOD,
}
_WORKER = {
    "nthreads": TASKS_AT_ONCE,
    "memory_limit": 0,  # blocks are planned to fit, and Dask's limit would only pause them
    "silence_logs": logging.CRITICAL,
    "preload": ["volnet.jobs.executors.no_http"],
}

log = logging.getLogger(__name__)


class DaskJob(Job):
    """A job whose tasks go to workers. Local ones start when there is work, and end with it."""

    _client: Client | None = None
    _present: Set[str] | None = None
    _lost = 0

    def open(self, opener: Opener) -> Sequence[Stage]:
        self._opener = pickle.dumps(opener)
        # Dask logs a traceback for every lost connection, which a job reports in its own words.
        if not log.isEnabledFor(logging.DEBUG):
            for logger in map(logging.getLogger, ("distributed", "distributed.client", "tornado", "asyncio")):
                self.callback(logger.setLevel, logger.level)
                logger.setLevel(logging.CRITICAL + 1)
        if self.cluster.scheduler:
            self._client = _join(self.cluster.scheduler)
            self.callback(_close, self._client)
            workers = self._client.scheduler_info(n_workers=-1)["workers"].values()
            self.workers = max(len(workers), 1)
            self.worker_memory = min(filter(None, (each["memory_limit"] for each in workers)), default=None)
        return opener(self)

    def preload(self, *modules: str) -> None:
        starts_workers = self.cluster.workers and not self.dry_run and self.cluster.stage != PLAN
        if starts_workers and _START_METHOD == "forkserver":
            # It takes most of the time of importing TensorStore, which itself must not be forked.
            slow = sys.modules.keys() & {"ml_dtypes"}
            forkserver.set_forkserver_preload([run_batch.__module__, *modules, *slow])
            with _blocking_sigint():
                forkserver.ensure_running()  # which does not wait for it

    @contextlib.contextmanager
    def working(self) -> Iterator[None]:
        """Let workers write the outputs, and see that none does afterwards."""
        run, finished = uuid.uuid4().hex, [output.finished for output in self.outputs]
        self._spec = JobSpec(run, self._opener, self.cluster, self.workers, Path.cwd(), finished, __version__)
        with contextlib.ExitStack() as self._run:
            for output in self.pending:
                self._run.callback(writers.revoke_workers, output.folder)
                writers.admit_workers(output.folder, run)
            self._run.push(self._release)
            yield

    def _release(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Have the workers close the inputs, one of which may be the file that the output goes into."""
        if self.cluster.scheduler and (client := self._client) and client.status == "running":
            with contextlib.suppress(Exception):  # a lost cluster takes nothing from the work that is done
                run, limit = self._spec.run, SECONDS_TO_CONNECT
                client.run(close_job, run, wait=not error, on_error="ignore", callback_timeout=limit)

    def run_tasks(self, stage: Stage, todo: Collection[int], computed: Tell, written: Tell) -> None:
        if stage.is_reduce or not todo:
            return super().run_tasks(stage, todo, computed, written)
        computed(0)
        self._client = self._client or start_workers(self.workers, self._run)
        for count, index in enumerate(self._completed(self._client, stage, Batches(todo)), 1):
            with stage.naming("record", index):
                written(index)
            computed(count)

    def _completed(self, client: Client, stage: Stage, waiting: Batches) -> Iterator[int]:
        """Each task as it ends. Only a few batches for each worker are submitted at a time."""
        running: dict[Future, list[int]] = {}
        ended, failure, polled = queue.SimpleQueue[Future](), None, -_POLL_SECONDS
        try:
            while running or (
                waiting and not failure
            ):  # what is under way at a failure still ends, and is kept
                if time.monotonic() - polled >= _POLL_SECONDS:
                    workers, polled = self._count_workers(client), time.monotonic()
                while not failure and (batch := waiting.take(workers, len(running))):
                    key = f"volnet-{stage.name}-{uuid.uuid4().hex}"
                    future = client.submit(run_batch, self._spec, stage.name, batch, key=key)
                    running[future] = batch
                    future.add_done_callback(ended.put)
                with contextlib.suppress(queue.Empty):
                    batch = running.pop(future := ended.get(timeout=_POLL_SECONDS))
                    outcome = self._outcome(future, stage, batch)
                    failure = failure or outcome.error
                    waiting.ended(batch, outcome.done, outcome.seconds)
                    yield from batch[: outcome.done]
        except Exception as lost:
            if client.status == "running" and not isinstance(lost, OSError | CancelledError):
                raise
            raise VolnetError(
                f"The scheduler at {self.cluster.scheduler or 'this machine'} was lost. "
                "Repeat the command, which keeps the finished blocks."
            ) from lost
        if failure:
            raise failure

    def _count_workers(self, client: Client) -> int:
        """Follow a cluster that grows and shrinks."""
        if client.status != "running":
            raise ConnectionError
        present = set(client.nthreads())
        if not present and present != self._present and self.cluster.scheduler:
            log.info("The scheduler at %s has no worker. Waiting for one.", self.cluster.scheduler)
        self._lost += len((self._present or present) - present)
        self._present = present
        self.note(workers=len(present), lost_workers=self._lost)
        return max(len(present), 1)

    def _outcome(self, future: Future, stage: Stage, batch: Sequence[int]) -> Outcome:
        try:
            return future.result()
        except KilledWorker as error:
            later = f" or one of the {len(batch) - 1} after it" * (len(batch) > 1)
            message = (
                f"{error.allowed_failures + 1} workers died at {stage.task_name(batch[0])}{later}, "
                "perhaps for lack of memory. Give them more, or delete the unfinished output and give a "
                "smaller --memory."
            )
        except (ImportError, RuntimeError) as error:
            if not (isinstance(error, ImportError) or "deserializ" in str(error)):
                raise
            message = (
                f"The cluster at {self.cluster.scheduler} cannot load the job. "
                f"Install volnet {__version__} where its scheduler and its workers run."
            )
        return Outcome(error=VolnetError(message))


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


def start_workers(count: int, stack: contextlib.ExitStack) -> Client:
    """A cluster on this machine, which ends with `stack`."""
    # Workers import from their temporary folder, and Dask's usual one is shared by all users.
    private = stack.enter_context(tempfile.TemporaryDirectory(prefix="volnet-", ignore_cleanup_errors=True))
    stack.enter_context(dask.config.set({**_LOCAL, "temporary-directory": private}))
    security = _security(Path(private, "key.pem"))
    place = {"host": "127.0.0.1", "protocol": "tls", "security": security, "dashboard": False}
    scheduler = {"cls": _Scheduler, "options": place | {"port": 0}}
    nannies = {  # the environment of a server that an earlier job started may be out of date
        rank: {"cls": Nanny, "options": place | _WORKER | {"env": {**os.environ, "LOCAL_RANK": str(rank)}}}
        for rank in range(count)
    }
    try:
        with _blocking_sigint():
            local = SpecCluster(nannies, scheduler, security=security, silence_logs=logging.CRITICAL)
            stack.callback(_stop, local)
    except RuntimeError as error:
        raise VolnetError(
            f"The workers did not start ({error}). A Python script must ask for them under "
            '`if __name__ == "__main__":`.'
        ) from error
    client = Client(local, set_as_default=False)
    stack.callback(_close, client)
    return client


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
