"""Locks that keep two jobs off one output. The system lets go of them when a process dies."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from volnet.errors import InputError

_SECONDS_BEFORE_NOTICE = 10

log = logging.getLogger(__name__)


class BusyError(InputError):
    def __init__(self, name: object) -> None:
        super().__init__(f"{name} is being written by another job. Wait for it, or choose another name.")


@contextlib.contextmanager
def exclusive(path: Path, name: object, *, wait: bool = False) -> Iterator[None]:
    """Hold the lock file `path` for the output `name`, and leave no file behind."""
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=_SECONDS_BEFORE_NOTICE if wait else 0)
    except Timeout:
        if not wait:
            raise BusyError(name) from None
        log.info("Waiting for another process that is at work on %s.", name)
        lock.acquire(timeout=-1, poll_interval=1)
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows cannot delete an open file; filelock does on release
            path.unlink()
        lock.release()


def is_held(path: Path) -> bool:
    """Whether a living process holds this lock. A dead one's file is cleared away."""
    try:
        with exclusive(path, path):
            return False
    except BusyError:
        return True
