"""Join a Dask scheduler, or start one with its workers on this machine."""

import asyncio
import contextlib
import logging
import os
import signal
import tempfile
from collections.abc import Iterator
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import dask
from distributed import Client, Nanny, Scheduler, Security, SpecCluster

from volnet.errors import InputError, VolnetError
from volnet.files.keys import ensure_key, key_path
from volnet.jobs.executors.dask_worker import TASKS_AT_ONCE

SECONDS_TO_CONNECT = 30

# Dask would give each worker one thread of OpenMP, and have malloc hand back every buffer that it frees.
_LOCAL = {"distributed.nanny.pre-spawn-environ": {}, "distributed.worker.profile.enabled": False}

log = logging.getLogger(__name__)


@contextlib.contextmanager
def joined_client(address: str) -> Iterator[Client]:
    """Under TLS, with volnet's key, unless only Dask's own settings name one."""
    secure = address.startswith("tls://")
    ours = secure and (os.environ.get("VOLNET_KEY") or not dask.config.get("distributed.comm.tls.ca-file"))
    if ours and not key_path().exists():
        raise InputError(
            f"{key_path()} is missing. Set VOLNET_KEY to the key that {address} was started with."
        )
    security = _security(key_path()) if ours else None
    try:
        client = Client(address, timeout=SECONDS_TO_CONNECT, set_as_default=False, security=security)
    except (ValueError, TypeError) as error:
        raise InputError(
            f'"{address}" is not the address of a scheduler ({error}). Write it like tls://head:8786.'
        ) from error
    except (OSError, RuntimeError, ImportError) as error:
        raise VolnetError(
            f"No Dask scheduler answers at {address}. Check the address"
            f"{' and that VOLNET_KEY is its key' * secure}, or run `dask scheduler` there."
        ) from error
    try:
        yield client
    finally:
        _close(client)


@contextlib.contextmanager
def local_client(workers: int) -> Iterator[Client]:
    with contextlib.ExitStack() as stack:
        # Workers import from their temporary folder, and Dask's usual one is shared by all users.
        private = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="volnet-", ignore_cleanup_errors=True)
        )
        stack.enter_context(dask.config.set({**_LOCAL, "temporary-directory": private}))
        with _blocking_sigint():
            local = _start(workers, _security(Path(private, "key.pem")))
            stack.callback(_stop, local)
        client = Client(local, set_as_default=False)
        stack.callback(_close, client)
        yield client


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
def quiet_dask() -> Iterator[None]:
    """Dask logs a traceback for every lost connection, which a job reports in its own words."""
    loggers = [
        logging.getLogger(name) for name in ("distributed", "distributed.client", "tornado", "asyncio")
    ]
    levels = [logger.level for logger in loggers]
    for logger in () if log.isEnabledFor(logging.DEBUG) else loggers:
        logger.setLevel(logging.CRITICAL + 1)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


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
