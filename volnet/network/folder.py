"""A folder whose files change all at once, even if the process is killed.

New files are written into `.incoming`. Renaming that to `.ready` is the moment of change: from then on,
readers take a file from there if it is there. The files are then moved into place one by one, and the
next writer finishes that if this one could not.
"""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from volnet.files.atomic import sync

INCOMING, READY = ".incoming", ".ready"


def read_file(folder: Path, name: str) -> bytes:
    try:
        return (folder / READY / name).read_bytes()
    except FileNotFoundError:
        return (folder / name).read_bytes()


def has_file(folder: Path, name: str) -> bool:
    return os.path.isfile(folder / READY / name) or os.path.isfile(folder / name)  # noqa: PTH113 - never raises


def replace_files(folder: Path, files: Mapping[str, bytes]) -> None:
    """Other files in the folder are left as they are. One process may write at a time."""
    incoming = folder / INCOMING
    folder.mkdir(parents=True, exist_ok=True)
    _move_into_place(folder)
    shutil.rmtree(incoming, ignore_errors=True)
    incoming.mkdir()
    try:
        for name, content in files.items():
            (incoming / name).write_bytes(content)
            sync(incoming / name)
        sync(incoming)
        incoming.rename(folder / READY)
    finally:
        shutil.rmtree(incoming, ignore_errors=True)  # gives the space back when the disk was full
    sync(folder)
    _move_into_place(folder)


def _move_into_place(folder: Path) -> None:
    if (ready := folder / READY).is_dir():
        for path in list(ready.iterdir()):
            path.replace(folder / path.name)
        sync(folder)
        ready.rmdir()
