"""Who else is writing an unfinished output. It rests on file locks, which end with their process.

    <id>.shard    locked by a shard while it runs
    <id>.run      says whose workers may write
    <id>.write    locked by a worker while it writes
    <id>.claim    locked by the shard that does some tasks, which the id names

A worker may outlive the command that it works for. It locks its `.write` and then looks for the `.run`,
while the next command deletes the `.run` and then waits for every `.write`. So a late block never lands
in another job's output, or in a finished one.
"""

import contextlib
import uuid
from collections.abc import Iterator
from pathlib import Path

from volnet.errors import VolnetError
from volnet.files.locks import exclusive, is_held

LOCKS = "crew"  # as in version 1, so that a shard of it that is still running is seen


def _new(folder: Path, kind: str) -> Path:
    return folder / LOCKS / f"{uuid.uuid4().hex}.{kind}"


def shard_lock(folder: Path) -> contextlib.AbstractContextManager[None]:
    """Count this process among the running shards of the job in `folder`."""
    (folder / LOCKS).mkdir(exist_ok=True)
    return exclusive(_new(folder, "shard"), folder, wait=True)


def claim_lock(folder: Path, step: int, portion: int) -> Path:
    return folder / LOCKS / f"{step}-{portion}.claim"


def running_shard(folder: Path) -> Path | None:
    """The lock of a shard that is running. Ask under the output's lock, without which none can start."""
    return next(filter(is_held, folder.glob(f"{LOCKS}/*.shard")), None)


def admit_workers(folder: Path, run: str) -> None:
    (folder / LOCKS).mkdir(exist_ok=True)
    (folder / LOCKS / f"{run}.run").touch()


def is_admitted(folder: Path, run: str) -> bool:
    try:
        (folder / LOCKS / f"{run}.run").read_bytes()  # NFS may answer a mere stat from its cache
    except OSError:
        return False
    return True


def revoke_workers(folder: Path) -> None:
    """Return once no worker is writing, and none will."""
    for path in folder.glob(f"{LOCKS}/*.run"):
        path.unlink(missing_ok=True)
    for path in folder.glob(f"{LOCKS}/*.write"):
        with exclusive(path, folder, wait=True):
            pass


@contextlib.contextmanager
def writing_for(folder: Path, run: str) -> Iterator[None]:
    """Let a worker of `run` write, unless that run is over."""
    if is_admitted(folder, run):  # asked first too, or the lock would bring back a deleted folder
        with exclusive(_new(folder, "write"), folder, wait=True):
            if is_admitted(folder, run):
                yield
                return
    raise VolnetError(f"{folder} no longer belongs to this job. Repeat the command.")
