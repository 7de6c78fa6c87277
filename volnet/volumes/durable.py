"""Changes to files that a kill or a power cut leaves either made or not made."""

import contextlib
import errno
import json
import os
import shutil
from pathlib import Path
from typing import Any


def sync(path: Path) -> None:
    """Wait until a file's contents, or a folder's entries, are on the disk."""
    if path.is_dir():
        with contextlib.suppress(OSError):  # Windows and some network file systems cannot sync a folder
            _sync(path, os.O_RDONLY)
    else:
        _sync(path, os.O_RDWR)


def _sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_json(path: Path, content: Any) -> None:
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    draft.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
    sync(draft)
    draft.replace(path)


def move_file(source: Path, target: Path, via: Path) -> None:
    """Replace `target` in one step. From another file system, the file goes through the folder `via`."""
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy = shutil.copyfile(source, via / "arriving")
        sync(copy)
        copy.replace(target)
        source.unlink()
    sync(target.parent)
