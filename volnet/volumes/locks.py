"""Locks that keep two jobs off one output. The system lets go of them when a process dies."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from volnet.errors import InputError


@contextlib.contextmanager
def exclusive(path: Path, name: object, *, wait: bool = False) -> Iterator[None]:
    """Hold the lock file `path` for the output `name`, and leave no file behind."""
    lock = FileLock(path, timeout=-1 if wait else 0, thread_local=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(
            f"{name} is being written by another job. Wait for it, or choose another name."
        ) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):  # Windows cannot delete an open file; filelock does on release
            path.unlink()
        lock.release()
