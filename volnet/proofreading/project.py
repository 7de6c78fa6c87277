"""An open project: its segments and questions, which follow the answers of this process and of any other."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Triple, triple
from volnet.proofreading.answers import Answers, fault_of, overruled, without_overruled
from volnet.proofreading.folder import ANSWERS, FRAGMENTS, GRAPH, MARKS, Marks, Record, locked
from volnet.proofreading.forest import Forest
from volnet.proofreading.graph import Graph
from volnet.proofreading.questions import Ranking
from volnet.volumes import ReadOptions


class Question(NamedTuple):
    """Whether the fragments `a` and `b` are one object, as they are now if `joined`.

    They stand for two sides that meet at `position`. The present state is wrong with this `probability`, and
    the answer is expected to take `gain` off VOI.
    """

    a: int
    b: int
    position: Triple
    joined: bool
    probability: float
    gain: float


class Action(NamedTuple):
    """`kind` is same, different, skip, check or uncheck. For the last two, `a` and `b` are one fragment."""

    kind: str
    a: int
    b: int


class Project:
    """Every argument is a fragment's id. One thread at a time may use it, and any number of processes.

    `segments` has the segment of each fragment, and changes in place. `revision` rises with each change.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, Record.read(folder)
        if not self.record.ready:
            raise InputError(f"{folder} was not started to the end. Repeat the command with --affinities.")
        self.fragments, self.affinities = str(folder / FRAGMENTS), self.record.affinities
        self.raw, self.reading = self.record.raw, ReadOptions.of(self.record.options)
        self.graph = Graph.load(folder / GRAPH)
        self.forest = Forest(self.graph)
        self.sizes, self.segments, self.revision = self.graph.sizes, self.forest.segments, 0
        self._stamps: list[Any] = []
        self._done: list[tuple[Action, frozenset[tuple[int, int]]]] = []
        self.refresh()

    def refresh(self) -> bool:
        """Follow what others have written. Returns whether there was any."""
        stats = (
            path.stat() if path.exists() else None for path in map(self.folder.joinpath, (ANSWERS, MARKS))
        )
        stamps = [each and (each.st_size, each.st_mtime_ns, each.st_ino) for each in stats]
        if stamps == self._stamps:
            return False
        self._read()
        self._stamps = stamps
        return True

    def _read(self) -> None:
        count = len(self.sizes) - 1
        marks = Marks.read(self.folder, count)
        self._file: Answers = Answers.read(self.folder / ANSWERS, count, vars(self).get("_file"))
        self._marks = marks
        self._overruled = overruled(self.answers)
        before = self.segments.copy()
        changed = self.forest.follow(np.delete(self.answers, list(self._overruled), axis=0))
        if len(changed) and "_ranking" in vars(self):
            self._ranking.update(changed, before)
        self._voxels = np.bincount(self.segments, self.sizes)
        self.revision += 1

    # What there is.

    @property
    def answers(self) -> np.ndarray:
        """Rows of a, b and same, in the file's order."""
        return self._file.rows

    @property
    def standing(self) -> np.ndarray:
        """The `answers` that no later ones contradict."""
        return self.forest.answers

    @property
    def contradictions(self) -> list[str]:
        def told(row: int) -> str:
            a, b, same = self.answers[row].tolist()
            return f"line {self._file.lines[row, 0]} ({a} and {b} are {'the same' if same else 'different'})"

        return [
            f"In {ANSWERS}, {told(row)} is overruled by {told(later)}"
            + " with other answers" * (set(self.answers[row, :2]) != set(self.answers[later, :2]))
            + "."
            for row, later in sorted(self._overruled.items())
        ]

    def members(self, fragment: int) -> np.ndarray:
        """The fragments of its segment."""
        self._require(fragment, fragment)
        segment = self.segments[fragment]
        return np.flatnonzero(self.segments == segment) if segment else np.array([fragment])

    def sides(self, a: int, b: int) -> tuple[np.ndarray, np.ndarray]:
        """The fragments of two segments, or of the parts that "different" would make of one."""
        self._require(a, b, same=False)
        if not self.segments[a] == self.segments[b] != 0:
            return self.members(a), self.members(b)
        if parts := self.forest.parts(a, b):
            return parts
        trial = self.forest.with_answers(without_overruled(np.append(self.standing, [[a, b, 0]], axis=0)))
        return np.flatnonzero(trial == trial[a]), np.flatnonzero(trial == trial[b])

    def position(self, a: int, b: int | None = None) -> Triple:
        """Where a question about the two would be asked, or else a voxel in or beside `a`."""
        contacts = self.graph.contacts
        if b is None or (row := self.forest.contact_between(a, b)) is None:
            if not len(rows := self.graph.contacts_of(np.array([a]))):
                return triple(np.array(self.record.shape) // 2)
            row = int(rows[0])
        return triple(np.unravel_index(contacts.place[row], self.record.shape))

    def checked(self) -> np.ndarray:
        """The ids of the segments that are marked as checked, and have not changed since."""
        fragments, voxels = np.array(list(self._marks.checked), np.int64).reshape(-1, 2).T
        segments = self.segments[fragments]
        return np.unique(segments[(self._voxels[segments] == voxels) & (segments != 0)])

    @functools.cached_property
    def _ranking(self) -> Ranking:
        return Ranking(self.forest)

    def questions(self, count: int = 1) -> list[Question]:
        """The best that are not skipped, concern no checked segment, and do not follow from the answers."""
        skipped = np.array(list(self._marks.skipped), np.int64).reshape(-1, 2)
        found, contacts = self._ranking.best(count, skipped, self.checked()), self.graph.contacts
        places = np.transpose(np.unravel_index(contacts.place[found.contact], self.record.shape))
        ends = np.column_stack([contacts.a[found.contact], contacts.b[found.contact]])
        columns = (
            each.tolist() for each in (places, found.first == found.second, found.probability, found.gain)
        )
        rows = zip(self.forest.representatives(ends), *columns, strict=True)
        return [Question(a, b, triple(place), *rest) for (a, b), place, *rest in rows]

    def progress(self) -> dict[str, Any]:
        """`cuts` counts the links that answers removed, and `joins` the pairs of parts that they joined."""
        first, checked = self.graph.segments, self.checked()
        # Each part of a segment of the graph has its root, or a fragment that is parted from its parent.
        heads = np.flatnonzero((self.segments != self.segments[self.graph.tree.parent]) & (first != 0))
        parts = np.count_nonzero(
            np.diff(np.sort(first[heads] + self.segments[heads] * len(first)), prepend=0)
        )
        return {
            "answers": len(self.answers),
            "joins": int(parts - np.count_nonzero(self.forest.flags(self.segments[heads]))),
            "cuts": int(parts - self.forest.highest),
            "skipped": len(self._marks.skipped),
            "checked": len(checked),
            "checked_share": float(self._voxels[checked].sum() / max(self._voxels.sum(), 1)),
            "segments": int(np.count_nonzero(self._voxels[1:])),
            "contradictions": len(self._overruled),
        }

    # Changes. Each is on the disk when it returns.

    def answer(self, a: int, b: int, same: bool) -> None:
        self._require(a, b, same=same)
        with self._changing():
            self._file.append(a, b, same)
        self._done.append((Action("same" if same else "different", a, b), frozenset()))

    def skip(self, a: int, b: int) -> None:
        self._require(a, b)
        with self._changing():
            contacts, row = self.graph.contacts, self.forest.contact_between(a, b)
            new = set() if row is None else {(int(contacts.a[row]), int(contacts.b[row]))}
            self._toggle(Action("skip", a, b), new - self._marks.skipped)

    def check(self, fragment: int, checked: bool = True) -> None:
        """Mark its segment as whole and free of mergers, or no longer."""
        self._require(fragment, fragment)
        with self._changing():
            segment, marks = self.segments[fragment], self._marks.checked
            if not segment:
                raise InputError(f"The fragment {fragment} is in no segment. Join it to one first.")
            new = {(int(fragment), int(self._voxels[segment]))} - marks
            old = {each for each in marks if self.segments[each[0]] == segment}
            self._toggle(
                Action("check" if checked else "uncheck", fragment, fragment), new if checked else old
            )

    def undo(self) -> Action | None:
        """Take back this process's last action or, if it has none left, the last answer in the file."""
        with self._changing():
            while self._done:
                action, entries = self._done.pop()
                if action.kind not in ("same", "different"):
                    self._write_marks(action, entries, present=action.kind == "uncheck")
                    return action
                row = action.a, action.b, action.kind == "same"
                if len(rows := np.flatnonzero((self.answers == row).all(axis=1))):  # or another has undone it
                    self._file.remove(rows[-1])
                    return action
            if not len(self.answers):
                return None
            a, b, same = self.answers[-1].tolist()
            self._file.remove(-1)
            return Action("same" if same else "different", a, b)

    def _toggle(self, action: Action, entries: set[tuple[int, int]]) -> None:
        self._write_marks(action, frozenset(entries), present=action.kind != "uncheck")
        self._done.append((action, frozenset(entries)))

    def _write_marks(self, action: Action, entries: frozenset[tuple[int, int]], *, present: bool) -> None:
        name = "skipped" if action.kind == "skip" else "checked"
        old, entries = getattr(self._marks, name), frozenset((int(a), int(b)) for a, b in entries)
        replace(self._marks, **{name: old | entries if present else old - entries}).write(self.folder)

    @contextlib.contextmanager
    def _changing(self) -> Iterator[None]:
        with locked(self.folder):
            # A coarse clock can leave the stamps alike, and a row is removed by its place in the file.
            if not self.refresh() and self._file.path.read_bytes() != self._file.content:
                self._read()
            yield
        self._stamps = []
        self.refresh()

    def _require(self, a: int, b: int, *, same: bool = True) -> None:
        if fault := fault_of(a, b, same, len(self.sizes) - 1):
            raise InputError(fault)
