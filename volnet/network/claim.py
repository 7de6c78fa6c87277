"""Take a model's folder for writing."""

import contextlib
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path

import filelock

from volnet.errors import InputError
from volnet.network.manifest import SPEC, WEIGHTS, is_model

LOCK = ".lock"


@contextlib.contextmanager
def claim_folder(folder: Path, also_writes: Iterable[str] = ()) -> Iterator[None]:
    """Make and lock a model's folder. If it was new and no model came of it, it is removed again."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and a model is a folder. Choose another --out.")
    taken = [name for name in (SPEC, WEIGHTS, *also_writes) if (folder / name).exists()]
    if taken and not is_model(folder):
        raise InputError(f"{folder} is no model, yet its {taken[0]} would be replaced. Choose another --out.")
    new, lock = not folder.exists(), filelock.FileLock(folder / LOCK, timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        raise InputError(f"Another job is writing {folder}. Wait for it, or choose another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {folder}: {error.strerror}. Choose another --out.") from None
    try:
        yield
    finally:
        if new and not is_model(folder):
            shutil.rmtree(folder, ignore_errors=True)
        lock.release()
