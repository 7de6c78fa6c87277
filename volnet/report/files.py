"""Saving a page or a picture. It replaces one that volnet drew, and no other file unless asked to."""

import os
from pathlib import Path

from volnet.errors import InputError
from volnet.volumes import Name
from volnet.volumes.durable import saving

MARK = "Drawn by volnet"
"""Stands near the start of every page and picture."""

_HEAD_BYTES = 512


def check_target(name: Name, suffixes: tuple[str, ...], *, overwrite: bool) -> Path:
    """Refuse a name that cannot or must not be written, before any work is done."""
    path = Path(name)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{path} is not a name for this file. Give one that ends in {suffixes[0]}.")
    if path.exists() and not overwrite and not _drawn_by_volnet(path):
        raise InputError(
            f"{path} exists, and volnet did not draw it. Choose another name, or give --overwrite."
        )
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(f"Cannot write {path}: {folder} is no folder that may be written. Choose another.")
    return path


def _drawn_by_volnet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    return not head or MARK.encode() in head  # an empty file, as mktemp leaves, has nothing to lose


def save(path: Path, content: bytes) -> None:
    """In one step, so that a browser never loads half a page."""
    with saving(path) as file:
        file.write(content)


def drawable(text: str) -> str:
    """A file's name need not be valid Unicode, and pages and fonts take nothing else."""
    return text.encode(errors="replace").decode()
