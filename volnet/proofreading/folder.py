"""A project's folder, and `project.json`, which says what it was made of."""

import contextlib
import dataclasses
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.files.atomic import write_json
from volnet.files.locks import exclusive, lock_beside
from volnet.files.recipe import fingerprint, plain
from volnet.files.records import RecordFormat
from volnet.geometry import Spacing, Triple
from volnet.volumes import Volume
from volnet.volumes.freshness import sample_digest

RECORD, FRAGMENTS, GRAPH = "project.json", "fragments.zarr", "graph"
ANSWERS, MARKS = "answers.csv", "marks.json"
OWN_NAMES = FRAGMENTS, GRAPH, ANSWERS, MARKS

_FORMAT = RecordFormat(1, "Copy the project again.")
_MARKS = RecordFormat(1, "Delete it, which forgets what was checked and skipped, and no answer.")


def is_project(folder: Path) -> bool:
    return (folder / RECORD).is_file()


def locked(folder: Path) -> contextlib.AbstractContextManager[None]:
    """For each change to a project's files."""
    return exclusive(lock_beside(folder / ANSWERS), folder, wait=True)


def content_digest(affinities: Volume) -> str:
    """The same for a copy of the file."""
    samples = sample_digest([affinities])
    return fingerprint(affinities.info.array_shape, samples) if samples else affinities.identity()


@dataclass(frozen=True)
class Record:
    """`options` are those of `segment` that the user gave, and `threshold` and `favour` what it merged with.

    `merging` is the merging model, if it used one, and `background` the level of label 0, which
    is above 0 for objects on a background. A project is `ready` once all is written.
    """

    affinities: str
    digest: str
    raw: str | None
    options: dict[str, Any]
    shape: Triple
    voxel_size: Spacing | None
    threshold: float
    merging: dict[str, Any] | None = None
    favour: float = 0.0
    background: float = 0.0
    ready: bool = False

    @classmethod
    def read(cls, folder: Path) -> "Record":
        if not is_project(folder):
            raise InputError(f"{folder} is not a proofreading project. Start one with --affinities.")
        names = [field.name for field in dataclasses.fields(cls)]
        path = folder / RECORD
        return _FORMAT.read(path.read_bytes(), path, lambda fields: cls(*(fields[name] for name in names)))

    def write(self, folder: Path) -> None:
        write_json(folder / RECORD, {"version": _FORMAT.version, **plain(self)})


@dataclass(frozen=True)
class Marks:
    """The two fragments at the contact of each `skipped` question, and the `checked` segments.

    Each of those is a fragment and the voxels that its segment had, so a mark lapses when the segment
    changes.
    """

    checked: frozenset[tuple[int, int]] = frozenset()
    skipped: frozenset[tuple[int, int]] = frozenset()

    @classmethod
    def read(cls, folder: Path, fragments: int) -> "Marks":
        def parse(fields: dict[str, Any]) -> "Marks":
            checked, skipped = (frozenset((int(a), int(b)) for a, b in fields[key]) for key in vars(cls()))
            if not all(0 < each <= fragments for each in (*dict(checked), *(f for s in skipped for f in s))):
                raise ValueError
            return cls(checked, skipped)

        path = folder / MARKS
        return _MARKS.read(path.read_bytes(), path, parse) if path.exists() else cls()

    def write(self, folder: Path) -> None:
        write_json(
            folder / MARKS, {"version": _MARKS.version} | {k: sorted(v) for k, v in vars(self).items()}
        )
