"""The page of `volnet measure --report`: how each measure is distributed, and the objects at its extremes."""

import csv
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from volnet.geometry import Box, Triple, triple
from volnet.objects.tables.job import Entry
from volnet.objects.tables.output import as_cell
from volnet.objects.tables.stacks import Stack, Stacks
from volnet.report.files import check_target
from volnet.report.layers import make_layer
from volnet.report.marked import OBJECT_SIDES, WHOLE, MarkedSections
from volnet.report.page import write_page
from volnet.report.sections import Panel
from volnet.volumes import Name
from volnet.volumes.cutting import cut

# For each measure that is drawn: its title, and what its lowest and highest objects are called.
_MEASURES = {
    "volume": ("Volume", "Smallest", "Largest"),
    "surface": ("Surface", None, None),
    "major_axis": ("Major axis", None, None),
    "sphericity": ("Sphericity", "Least round", None),
    "intensity_mean": ("Mean intensity", "Darkest", "Brightest"),
    "cable_length": ("Cable length", None, None),
}
_UNITS = {"um": "µm", "um2": "µm²", "um3": "µm³", "voxels": "voxels"}
_SHOWN, _PICTURED_CHANNELS = 3, 3
_SEARCHED = (1, 512, 512)


@dataclass(frozen=True)
class Measure:
    """A column of the table. `values` has NaN for an empty cell."""

    column: str
    title: str
    unit: str
    extremes: tuple[str | None, str | None]
    values: np.ndarray

    @property
    def finite(self) -> np.ndarray:
        return self.values[np.isfinite(self.values)]

    @property
    def quartiles(self) -> list[float]:
        """With the least and the greatest."""
        return np.percentile(self.finite, [0, 25, 50, 75, 100]).tolist()

    def ends(self, at_edge: np.ndarray) -> Iterator[tuple[str, list[int]]]:
        """The rows at each named extreme. The slivers that the edge cuts off would fill every low end."""
        order = np.argsort(self.values, kind="stable")
        order = order[np.isfinite(self.values[order])]
        low, high = np.split(order, [len(order) // 2])
        whole = low[at_edge[low] == 0]
        for name, rows in zip(self.extremes, (whole if len(whole) else low, high[::-1]), strict=True):
            if name and len(rows):
                yield name, rows[:_SHOWN].tolist()


class ObjectPage:
    """Make it before any work: it refuses a name that cannot be written."""

    def __init__(self, name: Name, stacks: Stacks) -> None:
        self.stacks = stacks
        self.target = check_target(
            name, (".html", ".htm"), overwrite=stacks.options.overwrite, inputs=stacks.names
        )

    def write(self, table: Path, entries: Sequence[Entry]) -> None:
        """It is drawn from the finished table, of which only a few columns are held."""
        measures, at_edge = _read_measures(table)
        ends = [(each, name, rows) for each in measures for name, rows in each.ends(at_edge)]
        wanted = {row for _, _, rows in ends for row in rows}
        pictured = {at: self._pictured(row, entries) for at, row in enumerate(_rows(table)) if at in wanted}
        counts = {"objects": len(at_edge), "at_edge": int(at_edge.sum()), "stacks": len(entries)}
        about = {"table": table.name, "first": entries[0], "measures": measures}
        write_page(self.target, "objects.html", ends=ends, pictured=pictured, **about, **counts)

    def _pictured(self, row: Mapping[str, str], entries: Sequence[Entry]) -> dict[str, Any]:
        entry = next(
            each
            for each in entries
            if each.time == int(row.get("t", 0))
            and ("file" not in row or row["file"] == as_cell(self.stacks.files[each.file].labels))
        )
        with self.stacks.of(entry.file) as frames:
            voxel, panels = _panels(row, frames[entry.time])
        return {"row": row, "position": voxel, "panels": panels, "name": entry.name}


def _rows(table: Path) -> Iterator[dict[str, str]]:
    with table.open(newline="", encoding="utf-8") as file:
        yield from csv.DictReader(file)


def _read_measures(table: Path) -> tuple[list[Measure], np.ndarray]:
    """Those that have any values, and whether each object touches the edge."""
    names = list(next(_rows(table), {}))
    known = {name: re.fullmatch(rf"({'|'.join(_MEASURES)})(?:_c(\d+)|_(\w+))?", name) for name in names}
    found = {name: match.groups() for name, match in known.items() if match}
    if names and "volume_um3" not in names:
        found = {"voxels": ("volume", None, "voxels")} | found
    cells = (float(row[name] or "nan") for row in _rows(table) for name in (*found, "touches_edge"))
    *columns, at_edge = np.fromiter(cells, np.float64).reshape(-1, len(found) + 1).T
    measures = []
    for (name, (kind, channel, unit)), values in zip(found.items(), columns, strict=True):
        title, low, high = _MEASURES[kind]
        extremes = (low, high) if int(channel or 0) < _PICTURED_CHANNELS else (None, None)
        title += f" of channel {channel}" if channel else ""
        measures.append(Measure(name, title, _UNITS.get(unit, ""), extremes, values))
    return [each for each in measures if len(each.finite)], at_edge


def _panels(row: Mapping[str, str], stack: Stack) -> tuple[Triple, list[Panel]]:
    grid, id = stack.grid, int(row["id"])
    box = Box(*(triple(int(row[f"{axis}{end}"]) for axis in "zyx") for end in (0, 1)))
    size = np.array(grid.voxel_size or (1, 1, 1))
    side = int(np.clip(1.6 * (size * box.shape).max() / size.min(), *OBJECT_SIDES))
    image = make_layer(stack.stored, stack.raw, "image") if stack.raw else None
    sections = MarkedSections(stack.box, grid.voxel_size, image, stack.options.labels.per_section, True)
    voxel = _voxel_of(id, box, stack)
    return voxel, list(sections.panels(voxel, {"": (stack.labels.read, {id: WHOLE})}, side))


def _voxel_of(id: int, box: Box, stack: Stack) -> Triple:
    """One amid the object, in the middle section of its box or else in the first, where there must be one."""
    middle = np.add(box.start, box.stop) // 2
    sections = (Box.of((1, *box.shape[1:]), (z, *box.start[1:])) for z in (middle[0], box.start[0]))
    nearest = (
        sorted(cut(each, _SEARCHED), key=lambda part: math.dist(part.start, middle)) for each in sections
    )
    found = (np.argwhere(stack.objects.read(part) == id) + part.start for part in itertools.chain(*nearest))
    voxels = next(each for each in found if len(each))
    return triple(voxels[np.square(voxels - np.median(voxels, axis=0)).sum(axis=1).argmin()])
