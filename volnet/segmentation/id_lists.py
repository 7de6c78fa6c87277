"""Ids as users list them: `1,2`, a file of numbers, or the rows that are left of a table from `measure`."""

import csv
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from volnet.errors import InputError

_ID = re.compile(r"\s*(-?[0-9]{1,20})(\.0*)?\s*")


def parse_id_list(given: object) -> tuple[int, ...]:
    """Each id once, in rising order."""
    if isinstance(given, os.PathLike) or (isinstance(given, str) and not re.fullmatch(r"[-0-9,\s]*", given)):
        ids = set(_read_ids(Path(given).expanduser()))
    else:
        parts = given.replace(",", " ").split() if isinstance(given, str) else given
        ids = {_parse_id(part, "") for part in (parts if isinstance(parts, Iterable) else [parts])}
    if not ids - {0}:
        raise InputError(f'"{given}" names no object. Give ids other than 0, as in 1,2.')
    return tuple(sorted(ids - {0}))


def _parse_id(text: object, where: str) -> int:
    if not (match := _ID.fullmatch(str(text))):
        raise InputError(
            f'{where}"{text}" is not an id. Give whole numbers in full: a spreadsheet keeps long ones only '
            "in a column of text."
        )
    return int(match[1])


def _lines(path: Path) -> list[str]:
    return path.read_text(encoding="utf-8-sig", errors="replace").splitlines()


def _read_ids(path: Path) -> Iterator[int]:
    if not path.is_file():
        raise InputError(f'"{path}" is neither a list of ids, such as 1,2, nor a file.')
    if (rows := read_rows(path)) is not None:
        yield from (label for label, _ in rows)
        return
    for number, line in enumerate(_lines(path), 1):
        where = f'{path} has no column "id", and in line {number}, '
        yield from (_parse_id(part, where) for part in re.findall(r'[^\s,;"]+', line))


def read_rows(path: Path) -> Iterator[tuple[int, dict[str, str]]] | None:
    """Each id with its row, by the columns' names in lower case. None, if no column is "id"."""
    for start, line in enumerate(lines := _lines(path)):
        header = next(csv.reader([line.lower()], delimiter=(delimiter := max(",;\t", key=line.count))))
        if "id" in (header := [name.strip() for name in header]):
            rows = csv.DictReader(lines[start + 1 :], header, restval="", delimiter=delimiter)
            return _table_rows(path, start + 1, rows)
    return None


def _table_rows(
    path: Path, lines_before: int, rows: "csv.DictReader[str]"
) -> Iterator[tuple[int, dict[str, str]]]:
    volumes = set()
    for row in (row for row in rows if row["id"].strip()):
        volumes.add((row.get("file"), row.get("t")))
        if len(volumes) > 1:
            raise InputError(f"{path} has the ids of several files or time points. Keep the rows of one.")
        yield _parse_id(row["id"], f"{path}:{lines_before + rows.line_num}: "), row
