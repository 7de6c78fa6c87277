"""An output that is one plain file: a spec, a page, a picture, a table or an exported net."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from volnet.errors import InputError
from volnet.files.atomic import saving
from volnet.files.paths import is_same, is_within, real_path


@dataclass(frozen=True)
class OutputFile:
    """Make it before any work: it refuses a name that cannot or must not be written. Saving checks again.

    `inputs` are the files and folders that the command reads, and are never replaced. Any other file under
    the name is replaced only with `overwrite`, or if it is empty, or if `is_ours` says that volnet wrote it
    and nothing is lost with it. `reason` tells the user why it is kept.
    """

    path: Path
    inputs: Sequence[Path]
    overwrite: bool
    is_ours: Callable[[Path], bool] = lambda path: False
    reason: str = "volnet did not write it"

    def __post_init__(self) -> None:
        self._check()

    def __fspath__(self) -> str:
        return str(self.path)

    def __str__(self) -> str:
        return str(self.path)

    def save(self, content: bytes) -> None:
        """The file takes the name whole. A link under the name stays a link."""
        with saving(real_path(self.path)) as file:
            file.write(content)
            self._check()

    def _check(self) -> None:
        path = self.path
        if not check_file(path, self.inputs, self.is_ours) and not self.overwrite:
            raise InputError(f"{path} exists, and {self.reason}. Choose another name, or give --overwrite.")


def check_file(
    path: Path, inputs: Sequence[Path], is_ours: Callable[[Path], bool] = lambda path: False
) -> bool:
    """Refuse a name that not even --overwrite may write. Say whether writing it would lose nothing."""
    for each in inputs:
        if is_same(path, each):
            raise InputError(f"The output {path} is also the input {each}. Give it another name.")
    folder = next(parent for parent in real_path(path).parents if os.path.lexists(parent))
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give the name of a file.")
    if path.exists() and not path.is_file():
        raise InputError(f"{path} is a pipe or a device. Give the name of a file.")
    if not folder.is_dir() or not os.access(folder, os.W_OK | os.X_OK):
        raise InputError(
            f"Cannot write {path}: {folder} is no folder that may be written. Choose another place."
        )
    if not path.exists() or not path.stat().st_size or is_ours(path):
        return True
    if around := next((each for each in inputs if each.is_dir() and is_within(path, each)), None):
        raise InputError(f"The output {path} is a part of the input {around}. Give it another name.")
    if not os.access(path, os.W_OK):
        raise InputError(f"{path} is read-only. Allow writing to it, or choose another name.")
    return False


def holds(path: Path, content: bytes) -> bool:
    return path.is_file() and path.stat().st_size == len(content) and path.read_bytes() == content
