"""`answers.csv`: a row `a,b,same` for each answer, in the order in which they were given.

Other programs append to it and spreadsheets save it again, so it is only ever changed in place: a program
that holds it open would lose its rows if it were replaced. Callers that write hold the project's lock.
"""

import csv
import io
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import naming

HEADER = b"a,b,same\n"
_HEADER = re.compile(
    r'(?:^|(?<=\r))[" ]*a[" ]*([,;\t])[" ]*b[" ]*\1[" ]*same\b', re.IGNORECASE | re.MULTILINE
)
_WHOLE = re.compile(r"([0-9]{1,18})(?:[.,]0{1,2})?")  # 1.000 may mean a thousand
_TRUTHS = {"true": "1", "false": "0", "yes": "1", "no": "0"}


@dataclass(frozen=True)
class Answers:
    """The file's `content`, its `rows` of a, b and same, and the first and last line of each, from 1.

    The lines from `torn` on hold the start of a row, whose writer was killed or has not finished.
    """

    path: Path
    content: bytes
    rows: np.ndarray
    lines: np.ndarray
    delimiter: str = ","
    torn: int | None = None

    @classmethod
    def read(cls, path: Path, fragments: int, known: "Answers | None" = None) -> "Answers":
        """Where the file has only grown since it was `known`, only the new lines are parsed."""
        try:
            content = path.read_bytes()
        except FileNotFoundError:
            raise InputError(
                f"{path} is missing. Put it back or, to start with no answers, make an empty file there."
            ) from None
        if not (
            known and known.content.endswith(b"\n") and len(known.rows) and content.startswith(known.content)
        ):
            known = None
        # Only a user's own notes are not ASCII.
        text = content[len(known.content) if known else 0 :].decode("utf-8-sig", errors="replace")
        if "\0" in text[:100]:
            raise InputError(f"{path} is not UTF-8 text. Save it again as CSV UTF-8.")
        header = None if known else _HEADER.search(text)
        delimiter = known.delimiter if known else header[1] if header else ","
        titles = len(text[: header.end()].encode().splitlines()) if header else 0
        found, torn, before = [], None, len(known.content.splitlines()) if known else 0
        for first, last, cells, ended in _records(path, text, delimiter, before):
            if not any(cells) or (first <= titles and not _WHOLE.fullmatch(cells[0])):
                continue
            if not ended and not "".join(cells[2:]):
                torn = first
            elif [cell.lower() for cell in cells[:3]] != ["a", "b", "same"]:
                found.append((*_parse(cells, fragments, f"{path}:{first}"), first, last))
        table = np.array(found, np.int64).reshape(-1, 5)
        if known:
            table = np.concatenate([np.hstack([known.rows, known.lines]), table])
        return cls(path, content, table[:, :3], table[:, 3:], delimiter, torn)

    def append(self, a: int, b: int, same: bool) -> None:
        with naming(self.path), self.path.open("r+b", buffering=0) as file:
            if self.torn:
                self._erase(file, self.torn, len(self.content))
        start = HEADER if not self.content else b"" if self.torn or self.content[-1] in b"\r\n" else b"\n"
        end = b"\r\n" if self.content.endswith(b"\r\n") else b"\n"
        with naming(self.path), self.path.open("ab") as file:
            file.write(start + self.delimiter.join(map(str, (a, b, int(same)))).encode() + end)
            file.flush()
            os.fsync(file.fileno())

    def remove(self, row: int) -> None:
        with naming(self.path), self.path.open("r+b", buffering=0) as file:
            self._erase(file, *self.lines[row].tolist())
            os.fsync(file.fileno())

    def _erase(self, file: BinaryIO, first: int, last: int) -> None:
        """Lines at the end are cut off. Others become empty lines, so that no later row has to move."""
        lines = self.content.splitlines(keepends=True)
        start, stop = (sum(map(len, lines[:count])) for count in (first - 1, last))
        if file.seek(0, os.SEEK_END) == stop:
            file.truncate(start)
        else:
            file.seek(start)
            file.write(b"\n" * (stop - start))


def _records(
    path: Path, text: str, delimiter: str, before: int
) -> Iterator[tuple[int, int, list[str], bool]]:
    """The first and last line of each, its cells, and whether a line break ends it. Lines came `before`."""
    lines = io.StringIO(text, newline="").readlines()
    reader, first = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True), before + 1
    try:
        for cells in reader:
            if len(cells) == 1:  # a script's row, after a spreadsheet chose another delimiter
                cells = cells[0].split(",")
            last = before + reader.line_num
            yield first, last, [cell.strip() for cell in cells], lines[reader.line_num - 1][-1] in "\r\n"
            first = last + 1
    except csv.Error as error:
        raise InputError(f"{path}:{first}: {error}. Mend the quotation marks in this row.") from None


def _parse(cells: list[str], fragments: int, where: str) -> tuple[int, int, int]:
    a, b, same, *_ = *cells, "", ""
    numbers = [_WHOLE.fullmatch(cell) for cell in (a, b, _TRUTHS.get(same.lower(), same))]
    found = [int(each[1]) for each in numbers if each]
    if len(found) < 3 or found[2] > 1:
        raise InputError(
            f'{where}: "{",".join(cells[:3])[:60]}" is not an answer. The first columns are a,b,same: two '
            "fragment ids, and 1 or 0. Mend or delete the row."
        )
    if fault := fault_of(found[0], found[1], bool(found[2]), fragments):
        raise InputError(f"{where}: {fault} Mend or delete the row.")
    return found[0], found[1], found[2]


def fault_of(a: int, b: int, same: bool, fragments: int) -> str | None:
    for each in (a, b):
        if not 1 <= each <= fragments:
            return f"There is no fragment {each}. The ids are those of fragments.zarr, from 1 to {fragments}."
    return f"Both sides are the fragment {a}, which cannot be parted." if a == b and not same else None


def without_overruled(rows: np.ndarray) -> np.ndarray:
    return np.delete(rows, list(overruled(rows)), axis=0)


def overruled(rows: np.ndarray) -> dict[int, int]:
    """For each row that later ones contradict, one of those.

    From the last row to the first, each stands if it agrees with those that stand so far. So the same(a, b)
    of same(a, b), same(b, c), different(a, c) is overruled, and so is the different(a, c) if it comes first.
    """
    sets: dict[int, list[int]] = {}  # a fragment's set, whose first element names it
    apart: dict[int, dict[int, int]] = {}  # for a set: those that differ from it, with the row that says so
    joined_by: dict[int, int] = {}
    last_on: dict[tuple[int, int], tuple[int, int]] = {}
    found = {}
    for row, (a, b, same) in reversed(list(enumerate(rows.tolist()))):
        later, verdict = last_on.setdefault((min(a, b), max(a, b)), (row, same))
        large, small = sets.setdefault(a, [a]), sets.setdefault(b, [b])
        if len(large) < len(small):
            large, small = small, large
        kept, gone = large[0], small[0]
        if verdict != same:
            found[row] = later
        elif kept == gone:
            if not same:
                found[row] = joined_by[a]
        elif not same:
            apart.setdefault(kept, {})[gone] = apart.setdefault(gone, {})[kept] = row
        elif gone in apart.get(kept, ()):
            found[row] = apart[kept][gone]
        else:
            joined_by[a] = joined_by[b] = row
            large += small
            sets.update(dict.fromkeys(small, large))
            for other, by in apart.pop(gone, {}).items():
                del apart[other][gone]
                apart[other][kept] = apart.setdefault(kept, {})[other] = by
    return found
