"""Join a Dask scheduler, or start one with its workers on this machine."""

import asyncio
import contextlib
import logging
import signal
from collections.abc import Iterator
from multiprocessing import resource_tracker

import dask
from distributed import Client, LocalCluster

from volnet.blocks.worker import TASKS_AT_ONCE
from volnet.errors import InputError, VolnetError

SECONDS_TO_CONNECT = 30

# Dask would give each worker one thread of OpenMP, and have malloc hand back every buffer that it frees.
_LOCAL = {"distributed.nanny.pre-spawn-environ": {}, "distributed.worker.profile.enabled": False}

log = logging.getLogger(__name__)


@contextlib.contextmanager
def joined_client(address: str) -> Iterator[Client]:
    try:
        client = Client(address, timeout=SECONDS_TO_CONNECT, set_as_default=False)
    except (ValueError, TypeError) as error:
        raise InputError(
            f'"{address}" is not the address of a scheduler ({error}). Write it like tcp://head:8786.'
        ) from error
    except (OSError, RuntimeError, ImportError) as error:
        raise VolnetError(
            f"No Dask scheduler answers at {address}. Check the address, or run `dask scheduler` there."
        ) from error
    try:
        yield client
    finally:
        _close(client)


@contextlib.contextmanager
def local_client(workers: int) -> Iterator[Client]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(dask.config.set(_LOCAL))
        with _deaf_to_ctrl_c():
            local = _start(workers)
            stack.callback(_stop, local)
        client = Client(local, set_as_default=False)
        stack.callback(_close, client)
        yield client


def _start(workers: int) -> LocalCluster:
    try:
        return LocalCluster(
            n_workers=workers,
            threads_per_worker=TASKS_AT_ONCE,
            host="127.0.0.1",
            security=True,  # or any user of the machine could run code in the workers
            dashboard_address="127.0.0.1:0",
            scheduler_kwargs={"dashboard": False},
            memory_limit=0,  # blocks are planned to fit, and Dask's limit would only pause them
            silence_logs=logging.CRITICAL,
        )
    except RuntimeError as error:
        raise VolnetError(
            f"The workers did not start ({error}). A Python script must ask for them under "
            '`if __name__ == "__main__":`.'
        ) from error


def _close(client: Client) -> None:
    with contextlib.suppress(OSError):
        client.close(timeout=5)


def _stop(local: LocalCluster) -> None:
    """End the workers now: Dask would wait for blocks that nobody wants any more."""
    with contextlib.suppress(OSError):
        local.sync(_kill_workers, local)
        local.close()


async def _kill_workers(local: LocalCluster) -> None:
    await asyncio.gather(
        *(nanny.close(timeout=0.2) for nanny in local.workers.values()), return_exceptions=True
    )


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
def _deaf_to_ctrl_c() -> Iterator[None]:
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
