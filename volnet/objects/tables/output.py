"""The table as a CSV file. It holds only the table, so what it was made from is in `<table>.volnet.json`."""

import csv
import hashlib
import io
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import write_json
from volnet.files.paths import real_path
from volnet.files.recipe import Recipe, Stamp
from volnet.files.records import RecordFormat
from volnet.jobs.file_output import FileOutput
from volnet.jobs.job import Job
from volnet.jobs.output import FOREIGN
from volnet.objects.tables.columns import Columns
from volnet.volumes import Name
from volnet.volumes.formats.sidecar import beside
from volnet.volumes.partial import Partial

OF_FILE = "file "
"""Starts the name that each file of a batch has in a recipe."""

_FORMAT = RecordFormat(1, "Delete it.")
_SAVED_AS = "table.csv"
_ROWS_AT_ONCE = 8192


def table_path(name: Name) -> Path:
    """The ending keeps a volume from being taken for the output, where that was left out."""
    path = Path(name).expanduser()
    if path.suffix.lower() != ".csv":
        raise InputError(f"{name} is not a name for a table. Give one that ends in .csv.")
    if "{name}" in str(path):
        raise InputError(f"{name}: a batch has one table, with a column for the file. Leave out {{name}}.")
    return path


def _record_path(table: Path) -> Path:
    return beside(real_path(table), ".volnet.json")


def _digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def stamp_of(table: Path) -> Stamp:
    """A table that has been edited is the user's."""
    if not (record := _record_path(table)).is_file():
        return FOREIGN
    stamp, digest = _FORMAT.read(
        record.read_bytes(),
        record,
        lambda fields: (Stamp(fields["fingerprint"], fields["recipe"]), fields["sha256"]),
    )
    return stamp if digest == _digest(table) else FOREIGN


class TableOutput(FileOutput):
    """The table of a batch may grow: it is replaced unasked where all its rows will be in the new one."""

    foreign = "exists, and volnet did not write it, or it has been edited since"

    def __init__(
        self, job: Job, path: Path, recipe: Recipe, protected: Sequence[Name | None], overwrite: bool
    ) -> None:
        super().__init__(
            job,
            path,
            recipe=recipe,
            saved_as=_SAVED_AS,
            stamp_of=stamp_of,
            protected=protected,
            overwrite=overwrite,
        )
        self._job = job

    def require_replaceable(self, resumed: Partial | None, remedy: str) -> str | None:
        old, new = (self.published() or FOREIGN).parts, self.recipe.stamp.parts
        if old and old.items() <= new.items() and all(key.startswith(OF_FILE) for key in new.keys() - old):
            self.check()
            return self.signature()
        return super().require_replaceable(resumed, remedy)

    def save(self, parts: Iterable[Columns]) -> None:
        """Put the table together in the job's folder."""
        with self._job.saving(_SAVED_AS) as file:
            for number, columns in enumerate(parts):
                if not number:
                    file.write(",".join(columns).encode() + b"\n")
                file.writelines(_lines(columns))
        stamp, digest = self.partial.stamp, _digest(self._job.folder / _SAVED_AS)
        record = {"version": _FORMAT.version, "fingerprint": stamp.fingerprint, "recipe": stamp.parts}
        write_json(_record_path(self.path), record | {"sha256": digest})


def _lines(columns: Columns) -> Iterator[bytes]:
    """All rows have one "file". An empty cell stands for NaN."""
    numbers = [each for name, each in columns.items() if name != "file"]
    file = ""
    if len(columns.get("file", ())):
        csv.writer(quoted := io.StringIO()).writerow([as_cell(columns["file"][0]), ""])
        file = quoted.getvalue().removesuffix("\r\n")
    line = ",".join("%.12g" if each.dtype.kind == "f" else "%d" for each in numbers)
    for first in range(0, len(numbers[0]), _ROWS_AT_ONCE):
        rows = zip(*(each[first : first + _ROWS_AT_ONCE].tolist() for each in numbers), strict=True)
        text = "\n".join(map(line.__mod__, rows)).replace("nan", "").replace("\n", f"\n{file}")
        yield f"{file}{text}\n".encode()


def as_cell(file: Name) -> str:
    """A spreadsheet would run a name such as `=a.tif` as a formula, but not `./=a.tif`."""
    name = os.fspath(file).encode(errors="backslashreplace").decode()
    return "./" * (name[0] in "=+-@\t\r") + name


def joined(parts: Iterable[Columns]) -> Columns:
    """The whole table in memory. Signed and unsigned ids have no common type but Python's."""
    listed = list(parts)
    table = {name: np.concatenate([each[name] for each in listed]) for name in listed[0]}
    if table["id"].dtype.kind == "f":
        table["id"] = np.concatenate([each["id"] for each in listed], dtype=object)
    return table
