"""Changes to files that a kill or a power cut leaves either made or not made."""

import contextlib
import errno
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

DRAFT = ".volnet-draft"


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    is_folder = path.is_dir()
    # Windows and some network file systems cannot sync a folder.
    with contextlib.suppress(OSError) if is_folder else contextlib.nullcontext():
        descriptor = os.open(path, os.O_RDONLY if is_folder else os.O_RDWR)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextlib.contextmanager
def naming(path: object) -> Iterator[None]:
    """Give a failed write its file and its cause. A full disk names no file, and NumPy drops the cause."""
    try:
        yield
    except OSError as error:
        if not error.errno and re.fullmatch(r"\d+ requested and \d+ written", str(error)):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path)) from error
        if error.errno and (error.filename is None or str(error.filename).endswith(DRAFT)):
            error.filename = str(path)
        raise


def keep_mode(old: Path, new: Path) -> None:
    """Give `new` the permissions of what it is to replace, so that what was private stays so."""
    with contextlib.suppress(OSError):  # nothing is replaced, or the file system has no permissions
        shutil.copymode(old, new)


@contextlib.contextmanager
def saving(path: Path) -> Iterator[BinaryIO]:
    """A file to fill, which then takes the place of `path` whole. Several machines may save one path."""
    _make_folder(path.parent)
    draft = path.with_name(f".{uuid.uuid4().hex[:16]}{DRAFT}")
    try:
        with naming(path):
            with draft.open("wb") as file:
                keep_mode(path, draft)
                yield file
                file.flush()
                os.fsync(file.fileno())
            draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise
    sync(path.parent)


def _make_folder(folder: Path) -> None:
    if not folder.is_dir():
        _make_folder(folder.parent)
        folder.mkdir(exist_ok=True)
        sync(folder.parent)


def write_json(path: Path, content: Any) -> None:
    with saving(path) as file:
        file.write(json.dumps(content, indent=2).encode() + b"\n")


def move_file(source: Path, target: Path, via: Path) -> None:
    """Replace `target` in one step. From another file system, the file goes through the folder `via`."""
    keep_mode(target, source)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy = shutil.copyfile(source, via / "arriving")
        sync(copy)
        keep_mode(target, copy)
        copy.replace(target)
        source.unlink()
    sync(target.parent)
