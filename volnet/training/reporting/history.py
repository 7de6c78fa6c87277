"""The curves in a training log, which is read as it grows."""

import json
from array import array
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from volnet.report.page import Curve

_MOST_POINTS = 200


class History:
    """`validations` has the loss of each validated step, and `scores` the rows of each output's scores."""

    def __init__(self, path: Path) -> None:
        self.path, self._bytes = path, 0
        self.validations: dict[int, float] = {}
        self.scores: dict[str, list[dict[str, float]]] = defaultdict(list)
        # Steps and values in turn, in arrays, since a run may have millions.
        self._columns: dict[str, array[float]] = defaultdict(lambda: array("d"))
        self._terms: dict[str, array[float]] = defaultdict(lambda: array("d"))

    def read_to(self, end: int) -> None:
        """Take in the lines that are new, and that end within the first `end` bytes."""
        if end <= self._bytes:
            return
        with self.path.open("rb") as file:
            file.seek(self._bytes)
            while self._bytes < end and (line := file.readline()).endswith(b"\n"):
                self._bytes += len(line)
                self._add(json.loads(line))

    def _add(self, entry: dict[str, Any]) -> None:
        if validation := entry.get("validation"):
            self.validations[entry["step"]] = validation["loss"]
            for node, scores in validation["outputs"].items():
                self.scores[node].append({"step": entry["step"], **scores})
        if "loss" in entry:
            for name in ("loss", "rate", "seconds"):
                self._columns[name].extend((entry["step"], entry[name]))
            for name, value in entry["losses"].items():
                self._terms[name].extend((entry["step"], value))

    def curve(self, name: str) -> Curve:
        """The "loss" or the "rate" by step."""
        return _thinned(self._columns[name])

    def losses(self) -> dict[str, Curve]:
        validated = {"validation": ([*self.validations], [*self.validations.values()])}
        return {"training": self.curve("loss"), **(validated if self.validations else {})}

    def terms(self) -> dict[str, Curve]:
        return {name: _thinned(column) for name, column in self._terms.items()}

    def speed(self) -> tuple[Curve, float] | None:
        """Steps a second by step, and over the whole run. The pauses for validating do not count."""
        steps, seconds = np.array(self._columns["seconds"]).reshape(-1, 2).T
        spent = np.diff(seconds)  # the first step of each resumption is not timed
        timed = (spent > 0) & ~np.isin(steps[:-1], [*self.validations])
        if not timed.any():
            return None
        at, mean = _thinned(np.stack([steps[1:], spent], axis=1)[timed])
        return (at, 1 / mean), float(1 / spent[timed].mean())


def _thinned(points: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """The steps and the values, as means over equal stretches if there are more than a chart can show."""
    rows = np.array(points).reshape(-1, 2)
    bounds = np.linspace(0, len(rows), min(len(rows), _MOST_POINTS) + 1).astype(int)
    steps, values = np.add.reduceat(rows, bounds[:-1]).T / np.diff(bounds)
    return steps, values
