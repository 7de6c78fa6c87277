"""The region graph as a CSV file: a row for each two fragments that touch.

The last column is empty. Its name holds the format's version and the fingerprint of the job, so that the
file stays a plain table for any reader.
"""

import csv
import os
import re
import tempfile
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.kernels.graph.pairs import COUNT, MARK, TOTAL, A, B, marked_position
from volnet.segmentation.cuts import Fragments
from volnet.segmentation.regions import RegionGraph
from volnet.volumes.durable import sync

VERSION = 1
COLUMNS = ["a", "b", "score", "z", "y", "x", "edges", "mean", "merge_order", "merge_score"]


def _stamp(header: list[str]) -> re.Match[str] | None:
    return re.fullmatch(r"volnet_graph_([0-9]{1,9})_(\w*)", header[-1].strip()) if header else None


def is_finished(path: Path, fingerprint: str, *, overwrite: bool) -> bool:
    """Whether this job's graph is there already. A path that cannot or may not be written is refused."""
    if path.is_dir():
        raise InputError(f"{path} is a folder. Give --save-graph a file's name, such as graph.csv.")
    if path.exists():
        with path.open(errors="replace") as file:
            stamp = _stamp(file.readline(1000).split(","))
        if stamp and stamp[2] == fingerprint:
            return True
        if not stamp:
            raise InputError(f"{path} exists and is not a graph, so it is kept. Choose another name.")
        if not overwrite:
            raise InputError(
                f"{path} was made from other inputs or options. "
                "Give --overwrite to replace it, or choose another name."
            )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=path.parent).close()
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}. Choose another place.") from error
    return False


def write_graph(path: Path, graph: RegionGraph, fragments: Fragments, fingerprint: str) -> None:
    """Write the merges in order, and then the other contacts."""
    rows, span = graph.contacts, fragments.count + 1
    merged = np.searchsorted(rows[:, A] * span + rows[:, B], graph.merges[:, 0] * span + graph.merges[:, 1])
    order = np.concatenate([merged, np.setdiff1d(np.arange(len(rows)), merged)])
    rows, blank = rows[order], [""] * (len(rows) - len(merged))
    columns = [
        *fragments.names[rows[:, :2]].T,
        graph.scores[order],
        *np.unravel_index(marked_position(rows[:, MARK]), fragments.labels.shape),
        rows[:, COUNT],
        rows[:, TOTAL] / (255 * rows[:, COUNT]),
    ]
    merges = [*range(1, len(merged) + 1), *blank], [*graph.levels.tolist(), *blank]
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with draft.open("w", newline="") as file:
            writer = csv.writer(file, lineterminator="\n")
            writer.writerow([*COLUMNS, f"volnet_graph_{VERSION}_{fingerprint}"])
            writer.writerows(
                zip(*(column.tolist() for column in columns), *merges, [""] * len(rows), strict=True)
            )
        sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def _read_rows(path: Path) -> list[list[str]]:
    try:
        with path.open(newline="", encoding="utf-8-sig") as file:
            header, *rows = [row for row in csv.reader(file) if row] or [[]]
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Check the path.") from error
    except (UnicodeError, csv.Error):
        header, rows = [], []
    stamp = _stamp(header)
    if stamp and int(stamp[1]) > VERSION:
        raise InputError(
            f"{path} has format version {stamp[1]}, and this volnet reads up to {VERSION}. Upgrade volnet."
        )
    if not stamp or header[:-1] != COLUMNS:
        raise InputError(f"{path} is not a graph that volnet wrote. Make one with --save-graph.")
    return rows


def read_graph(path: Path, fragments: Fragments) -> RegionGraph:
    """The graph of these fragments. Its rows may be in any order, and some may have been deleted."""
    numbers = {name: number for number, name in enumerate(fragments.names.tolist()) if name}
    contacts, scores, merges = [], [], []
    for line, row in enumerate(_read_rows(path), 2):
        try:
            a, b, z, y, x, edges = (int(row[column]) for column in (0, 1, 3, 4, 5, 6))
            score, mean = float(row[2]), float(row[7])
            merge = (int(row[8]), float(row[9])) if row[8] or row[9] else None
            if a == b or not (0 < edges < 2**54 and 0 <= mean <= 1):
                raise ValueError
        except (ValueError, IndexError):
            raise InputError(
                f"{path}:{line}: this row is damaged or cut short. Save the graph again."
            ) from None
        pair = sorted((numbers.get(a, 0), numbers.get(b, 0)))
        inside = all(0 <= at < size for at, size in zip((z, y, x), fragments.labels.shape, strict=True))
        if not (pair[0] and inside and fragments.labels[z, y, x] in pair):
            raise InputError(
                f"{path}:{line}: the fragments {a} and {b} do not meet at z,y,x = {z},{y},{x}. "
                "Give the fragments that the graph was made of, with the same --region and --mask."
            )
        contacts.append((*pair, edges, 1, round(255 * edges * mean)))
        scores.append(score)
        if merge:
            merges.append((*merge, *pair))
    merges.sort()
    return RegionGraph(
        np.array(contacts, np.int64).reshape(-1, 5),
        np.array(scores),
        np.array([merge[2:] for merge in merges], np.int64).reshape(-1, 2),
        np.array([merge[1] for merge in merges]),
    )
