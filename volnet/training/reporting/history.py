"""The curves in a training log, which is read as it grows."""

import json
from array import array
from pathlib import Path
from typing import Any

import numpy as np

from volnet.report.charts import Curve

_MOST_POINTS = 200


class History:
    def __init__(self, path: Path) -> None:
        self.path, self._bytes = path, 0
        self.validations: list[dict[str, Any]] = []
        self._columns: dict[tuple[str, str], tuple[array[float], array[float]]] = {}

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
        if "validation" in entry:
            self.validations.append(entry)
        if "loss" in entry:
            found = {("entry", name): entry[name] for name in ("loss", "rate", "seconds")}
            for column, value in (found | {("loss", n): v for n, v in entry["losses"].items()}).items():
                steps, values = self._columns.setdefault(column, (array("d"), array("d")))
                steps.append(entry["step"])
                values.append(value)

    def _column(self, kind: str, name: str) -> tuple[np.ndarray, np.ndarray]:
        steps, values = self._columns.get((kind, name), ((), ()))
        return np.array(steps), np.array(values)

    def curve(self, name: str) -> Curve:
        """The "loss" or the "rate" by step."""
        return _thinned(*self._column("entry", name))

    def losses(self) -> dict[str, Curve]:
        """Each term of the loss by step."""
        return {name: _thinned(*self._column(kind, name)) for kind, name in self._columns if kind == "loss"}

    def speed(self) -> tuple[Curve, float] | None:
        """Steps a second by step, and over the whole run. The pauses for validating do not count."""
        steps, seconds = self._column("entry", "seconds")
        plain = ~np.isin(steps[:-1], [each["step"] for each in self.validations])
        steps, spent = steps[1:][plain], np.diff(seconds)[plain]
        steps, spent = steps[spent > 0], spent[spent > 0]  # the first step of each resumption is not timed
        if not spent.size:
            return None
        at, mean = _thinned(steps, spent)
        return (at, 1 / mean), float(1 / spent.mean())


def _thinned(steps: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The means over equal stretches, if there are more steps than a chart can show."""
    if len(steps) <= _MOST_POINTS:
        return steps, values
    bounds = np.linspace(0, len(steps), _MOST_POINTS + 1).astype(int)
    at, mean = (np.add.reduceat(each, bounds[:-1]) / np.diff(bounds) for each in (steps, values))
    return at, mean
