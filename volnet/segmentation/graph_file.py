"""The region graph as a CSV file: a row for each two fragments that touch.

The last column is empty. Its name holds the format's version and the fingerprint of the job, so that the
file stays a plain table for any reader.
"""

import codecs
import csv
import hashlib
import itertools
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import Stamp
from volnet.files.records import check_version
from volnet.geometry import format_position
from volnet.kernels import graph as kernels
from volnet.segmentation.regions import RegionGraph, in_parts

if TYPE_CHECKING:  # a job that is finished looks at its stamp, and needs no kernels
    from volnet.segmentation.joining import Joined

VERSION = 1
SAVED_AS = "graph.csv"  # in the folder of its job
_COLUMNS = ["a", "b", "score", "z", "y", "x", "edges", "mean", "merge_order", "merge_score"]
_LINE = np.dtype(
    [("contact", "i8", 5), ("voxel", "i8", 3), ("score", "f8"), ("order", "i8"), ("level", "f8")]
)
_STAMP = re.compile(r"\s*volnet_graph_([0-9]{1,9})_(\w*)\s*")


def stamp_of(path: Path) -> Stamp:
    """That of the graph in a file. Anything else there is refused, since no --overwrite replaces it."""
    with path.open(errors="replace") as file:
        if stamp := _STAMP.fullmatch(file.readline(1000).split(",")[-1]):
            return Stamp(stamp[2])
    raise InputError(f"{path} exists and is not a graph, so it is kept. Choose another name.")


def _lines(graph: RegionGraph, fragments: "Joined") -> Iterator[tuple[Any, ...]]:
    """The merges in order, and then the other contacts."""
    span, names = fragments.count + 1, fragments.names
    keys = graph.contacts[:, 0] * span + graph.contacts[:, 1]
    merged = np.searchsorted(keys, graph.merges[:, 0] * span + graph.merges[:, 1])
    order = np.concatenate([merged, np.delete(np.arange(len(keys)), merged)])
    merges = itertools.chain(enumerate(map(float, graph.levels), 1), itertools.repeat(("", "")))
    for part in in_parts(order, 2**16):
        rows = graph.contacts[part]
        _, _, count, mark, total = rows.T
        columns = [
            *names[rows[:, :2]].T,
            graph.scores[part],
            *np.unravel_index(kernels.pairs.marked_position(mark), fragments.box.shape),
            count,
            total / (255 * count),
        ]
        for line in zip(*(column.tolist() for column in columns), strict=True):
            yield *line, *next(merges), ""


def write_graph(file: BinaryIO, graph: RegionGraph, fragments: "Joined", fingerprint: str) -> None:
    writer = csv.writer(codecs.getwriter("ascii")(file), lineterminator="\n")
    writer.writerow([*_COLUMNS, f"volnet_graph_{VERSION}_{fingerprint}"])
    writer.writerows(_lines(graph, fragments))


def _read_rows(path: Path) -> Iterator[list[str]]:
    foreign = InputError(f"{path} is not a graph that volnet wrote. Make one with --save-graph.")
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            rows = filter(None, csv.reader(file))
            *columns, last = next(rows, [""])
            if stamp := _STAMP.fullmatch(last):
                check_version(path, int(stamp[1]), VERSION)
            if not stamp or columns != _COLUMNS:
                raise foreign
            yield from rows
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (UnicodeError, csv.Error):
        raise foreign from None


def digest(path: Path) -> str:
    """What stands for a saved graph in a recipe. A file that is no graph is refused."""
    next(_read_rows(path), None)
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def count_rows(path: Path) -> int:
    return sum(1 for _ in _read_rows(path))


def _parse(path: Path, fragments: "Joined") -> Iterator[tuple[Any, ...]]:
    """A `_LINE` for each row. A fragment that does not exist is 0, and a row without a merge has no level."""
    numbers = {name: number for number, name in enumerate(fragments.names.tolist()) if name}
    for line, row in enumerate(_read_rows(path), 2):
        try:
            a, b, z, y, x, edges = (int(row[column]) for column in (0, 1, 3, 4, 5, 6))
            score, mean = float(row[2]), float(row[7])
            order, level = (int(row[8]), float(row[9])) if row[8] or row[9] else (0, math.nan)
            in_range = 0 < edges < 2**54 and 0 <= mean <= 1 and max(map(abs, (z, y, x, order))) < 2**63
            if a == b or not in_range:
                raise ValueError
        except (ValueError, IndexError):
            raise InputError(
                f"{path}:{line}: this row is damaged or cut short. Save the graph again."
            ) from None
        pair = sorted((numbers.get(a, 0), numbers.get(b, 0)))
        yield (*pair, edges, 1, round(255 * edges * mean)), (z, y, x), score, order, level


def read_graph(path: Path, fragments: "Joined") -> RegionGraph:
    """The graph of these fragments. Its rows may be in any order, and some may have been deleted."""
    lines = np.fromiter(_parse(path, fragments), _LINE)
    rows, voxels = lines["contact"], lines["voxel"]
    there = fragments.at(voxels)
    if (wrong := (rows[:, 0] == 0) | ((rows[:, 0] != there) & (rows[:, 1] != there))).any():
        first = int(np.argmax(wrong))
        a, b, *_ = next(itertools.islice(_read_rows(path), first, None))
        raise InputError(
            f"{path}:{first + 2}: the fragments {a} and {b} do not meet at {format_position(voxels[first])}. "
            "Give the fragments that the graph was made of, with the same --region and --mask."
        )
    merges = lines[~np.isnan(lines["level"])]
    merges = merges[np.argsort(merges["order"], kind="stable")]
    return RegionGraph(merges["contact"][:, :2], merges["level"], rows, lines["score"])
