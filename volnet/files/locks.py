"""Locks that keep two jobs off one output.

The system lets go of a lock when its process dies. Where a file system has no locks, the lock is a file that
only one process can make. It names its holder, so a dead one's is cleared away on the machine that it ran on.
"""

import contextlib
import errno
import logging
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, SoftFileLock, Timeout

from volnet.errors import InputError

NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)
"""How a file system says that it has no locks. 524 is Linux's ENOTSUPP."""

_SECONDS_BEFORE_NOTICE = 10
_has_locks_by_device: dict[int, bool] = {}

log = logging.getLogger(__name__)


class BusyError(InputError):
    def __init__(self, name: object, lock: Path | None = None) -> None:
        stale = _if_stale(lock) if lock else ""
        super().__init__(
            f"{name} is being written by another job. Wait for it, or choose another name.{stale}"
        )


def _if_stale(lock: Path) -> str:
    return "" if _has_locks(lock.parent) else f" If it was killed on another machine, delete {lock}."


def _has_locks(folder: Path) -> bool:
    if sys.platform == "win32":
        return True
    import fcntl

    try:
        if (device := folder.stat().st_dev) not in _has_locks_by_device:
            with tempfile.TemporaryFile(dir=folder) as probe:
                fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
            _has_locks_by_device[device] = True
    except OSError as error:
        if error.errno not in NO_LOCKS:
            return True  # taking the lock will say what is wrong
        _has_locks_by_device[device] = False
    return _has_locks_by_device[device]


def lock_beside(path: Path, purpose: str = "lock") -> Path:
    """A name that no file of the user's has, not even their own lock for `path`."""
    return path.with_name(f".{path.name}.volnet-{purpose}")


@contextlib.contextmanager
def exclusive(path: Path, name: object, *, wait: bool = False) -> Iterator[None]:
    """Hold the lock file `path` for the output `name`, and leave no file behind."""
    native = _has_locks(path.parent)
    lock = (FileLock if native else SoftFileLock)(path, thread_local=False)
    try:
        # A dead holder's file is cleared away by one try, and taken by the next.
        lock.acquire(timeout=_SECONDS_BEFORE_NOTICE if wait else 0 if native else 0.2)
    except Timeout:
        if not wait:
            raise BusyError(name, path) from None
        log.info("Waiting for another process that is at work on %s.%s", name, _if_stale(path))
        lock.acquire(timeout=-1, poll_interval=1)
    try:
        yield
    finally:
        if native:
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


def is_locked(path: Path) -> bool:
    """As `is_held`, for those who watch or wait: many may ask at once, with no right to write."""
    if sys.platform == "win32" or not _has_locks(path.parent):
        return path.exists() and is_held(path)
    import fcntl

    try:
        with path.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
