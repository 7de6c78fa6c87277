"""An output that is a folder of files, such as a mesh for each object.

`<command>.volnet.json` in it lists the files that volnet wrote. Only those are ever replaced or deleted.
"""

import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.files.atomic import naming, sync, write_json
from volnet.files.paths import is_same
from volnet.files.recipe import Recipe, Stamp
from volnet.files.records import RecordFormat
from volnet.jobs.job import Job
from volnet.jobs.output import FOREIGN, StagedOutput
from volnet.progress import Progress
from volnet.volumes import Name, VolumeName, WriteOptions
from volnet.volumes.freshness import sampled
from volnet.volumes.inputs import input_paths
from volnet.volumes.writer import FlatWriter

_FORMAT = RecordFormat(1, "Delete its folder.")


def _names_in(folder: Path) -> set[str]:
    return set(os.listdir(folder)) if folder.is_dir() else set()  # noqa: PTH208 - there may be millions


def _record_path(folder: Path, command: str) -> Path:
    return folder / f"{command}.volnet.json"


def read_details(folder: Path, command: str) -> dict[str, Any]:
    """What a command noted in a folder, if it wrote there."""
    path = _record_path(folder, command)
    return _FORMAT.read(path.read_bytes(), path, dict) if path.is_file() else {}


class _Writer(FlatWriter):
    record_path: Path
    details: Mapping[str, Any]

    @property
    def staged(self) -> Path:
        return self.scratch / "work" / "files"  # a new plan clears it, with the job's other files

    def listed(self) -> tuple[Stamp | None, set[str]]:
        if not self.record_path.is_file():
            return None, set()
        return _FORMAT.read(
            self.record_path.read_bytes(),
            self.record_path,
            lambda fields: (Stamp(fields["fingerprint"], fields["recipe"]), set(fields["files"])),
        )

    def _list(self, stamp: Stamp, names: set[str]) -> None:
        record = {"version": _FORMAT.version, "fingerprint": stamp.fingerprint, "recipe": stamp.parts}
        write_json(self.record_path, record | {**self.details, "files": sorted(names)})

    def open(self, *, fresh: bool) -> None:
        pass

    def replaced(self) -> list[Path]:
        return []

    def is_half_published(self) -> bool:
        return (self.folder / "replaced").exists()

    def publish(self, progress: Progress) -> None:
        """At every moment the record lists all that is volnet's, and it bears the stamp only at the end."""
        if not self.is_half_published():
            write_json(self.folder / "replaced", sorted(_names_in(self.staged)))
        new = set(json.loads((self.folder / "replaced").read_bytes()))
        old = self.listed()[1] & _names_in(self.path)
        self._list(FOREIGN, old | new)
        for name in old - new:
            (self.path / name).unlink()
        for name in _names_in(self.staged):
            (self.staged / name).replace(self.path / name)
        self._list(self.recipe, new)


class FolderOutput(StagedOutput):
    """Tasks fill it with `write`. The folder's other files stay, but none may have a name like its own.

    `names` is a regular expression for those that it may get. `protected` names the job's inputs.
    `details` join the list of its files, for `read_details`.
    """

    foreign = "has lost some of its files"

    def __init__(
        self,
        job: Job,
        path: Path,
        *,
        recipe: Recipe,
        names: str,
        protected: Sequence[Name | None],
        overwrite: bool,
        details: Mapping[str, Any] | None = None,
    ) -> None:
        self._files = _Writer(
            VolumeName(text=str(path), location=str(path)), WriteOptions(overwrite=overwrite)
        )
        self._files.record_path = _record_path(self._files.path, recipe.command)
        self._files.details = details or {}
        super().__init__(self._files, sampled(recipe), job.cluster)
        self.path, self._names, self._inputs = path, re.compile(names), input_paths(protected)

    def write(self, files: Iterable[tuple[str, bytes]]) -> None:
        """Stage these names and contents durably. Any process may, and a repeated task writes them again."""
        folder, paths = self._files.staged, []
        with self.guard(), naming(self.name):
            folder.mkdir(parents=True, exist_ok=True)
            for name, content in files:
                paths.append(folder / name)
                paths[-1].write_bytes(content)
            for path in (*paths, folder):  # after all are written, the first wait serves the rest
                sync(path)

    def published(self) -> Stamp | None:
        stamp, names = self._files.listed()
        return stamp if names <= _names_in(self.path) else FOREIGN

    def check(self) -> None:
        if self.path.exists() and not self.path.is_dir():
            raise InputError(f"{self.path} is a file, and the output is a folder. Choose another name.")
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise InputError(f"{self.path} is read-only. Allow writing to it, or choose another name.")
        if each := next((each for each in self._inputs if is_same(self.path, each)), None):
            raise InputError(f"The output {self.path} is also the input {each}. Give it another name.")
        if others := sorted(filter(self._names.fullmatch, _names_in(self.path) - self._files.listed()[1])):
            raise InputError(
                f"{self.path} holds files that volnet did not write, such as {others[0]}. They would be "
                "lost, or taken for its own. Move them, or choose another folder."
            )
