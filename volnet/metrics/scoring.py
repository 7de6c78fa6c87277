"""Which voxels of the truth are scored: those with a label, inside the mask and away from borders."""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Spacing, Triple, triple
from volnet.jobs.tiling import Tiling
from volnet.machine import usable_memory
from volnet.metrics.overlap import Overlap, count_overlap, summed
from volnet.progress import Progress, Update, silent
from volnet.segmentation.budget import Room, spare
from volnet.volumes import VolumeInfo, samples
from volnet.volumes.cutting import cut, piece_shape

Reader = Callable[[Box], np.ndarray]

_ENTRY_BYTES = 300  # at the peak, for each pair of ids that overlap
_FEW_ENTRIES = 2**16  # any limit has room for so many


@dataclass(frozen=True)
class Scoring:
    """`tolerance` and `voxel_size` are in nm. `worst` is how many splits, and how many merges, to list."""

    per_section: bool = False
    tolerance: float = 0.0
    voxel_size: Spacing | None = None
    worst: int = 0
    trusted: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.tolerance < math.inf:
            raise InputError(f"--tolerance is {self.tolerance:g}. Give a distance in nm, or 0 for none.")
        if self.worst < 0:
            raise InputError(f"--worst is {self.worst}. Give how many errors to list, or 0 for none.")
        if self.tolerance and self.voxel_size is None:
            raise InputError("--tolerance is in nm, and no voxel size is stated. Give --voxel-size z,y,x.")

    @property
    def spacing(self) -> dict[int, float]:
        """The voxel size along each axis that the tolerance applies to."""
        return dict(list(enumerate(self.voxel_size or ()))[int(self.per_section) :])

    @property
    def context(self) -> Triple:
        """How many voxels the tolerance reaches."""
        return triple(_steps(self.tolerance, self.spacing.get(axis, math.inf)) for axis in range(3))


def _steps(reach: float, size: float) -> int:
    return int(min(reach / size * (1 + 1e-6), 2**31))


def _near_other_id(truth: np.ndarray, reach: float, spacing: dict[int, float]) -> np.ndarray:
    """The voxels that have one of another id within `reach`, along the axes in `spacing`.

    Squared distances separate by axis even with many ids. Seen from a voxel, each voxel on its line is
    either of another id itself, or of the same id and knows its own distance to another.
    """
    squared = np.full(truth.shape, np.inf, np.float32)
    for axis, size in spacing.items():
        ids, before, after = (array.swapaxes(0, axis) for array in (truth, squared.copy(), squared))
        for k in range(1, min(_steps(reach, size), len(ids) - 1) + 1):
            same, cost = ids[k:] == ids[:-k], np.float32((k * size / reach) ** 2)
            np.minimum(after[k:], np.where(same, before[:-k], 0) + cost, out=after[k:])
            np.minimum(after[:-k], np.where(same, before[k:], 0) + cost, out=after[:-k])
    return squared <= 1 + 1e-6


@dataclass(frozen=True)
class Truth:
    """True labels and a mask, which are read block by block. Nothing that is scored depends on the blocks."""

    labels: Reader
    mask: Reader | None
    tiling: Tiling
    scoring: Scoring
    progress: Progress = silent
    memory: int | None = None

    @classmethod
    def of(cls, labels: np.ndarray, mask: np.ndarray | None, scoring: Scoring) -> "Truth":
        """Arrays, as one block."""
        whole = Box.of(labels.shape)
        return cls(
            reader(labels), None if mask is None else reader(mask), Tiling(whole, whole.shape), scoring
        )

    def blocks(self, task: str) -> Iterator[Box]:
        for done, box in enumerate(self.tiling, 1):
            yield box
            self.progress(Update(task, done, len(self.tiling), "blocks"))

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        """The labels in a box, and where they count: inside the mask and away from borders. None is all."""
        return self._whole if box == self.tiling.box else self._read(box)

    @functools.cached_property
    def _whole(self) -> tuple[np.ndarray, np.ndarray | None]:
        """A truth of one block is read and eroded once, however many passes follow."""
        return self._read(self.tiling.box)

    def _read(self, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        counted, scoring = self.mask(box) if self.mask else None, self.scoring
        if not scoring.tolerance:
            return self.labels(box), counted
        around = box.grow(scoring.context).intersect(self.tiling.box)
        labels, inner = self.labels(around), box.relative_to(around).slices
        clear = ~_near_other_id(labels, scoring.tolerance, scoring.spacing)[inner]
        return np.ascontiguousarray(labels[inner]), clear if counted is None else clear & counted

    def scored(self, box: Box) -> np.ndarray:
        """The labels in a box, with 0 wherever a voxel is not scored."""
        labels, counted = self.read(box)
        return labels if counted is None else labels * counted

    def overlaps(self, prediction: Reader) -> list[Overlap]:
        """The table of each block."""
        self._check_room(prediction)
        most, voxels = self._most_entries, self.tiling.box.size
        tables, entries, done = [], 0, 0
        for box in self.blocks("Scoring"):
            arrays, parts = (prediction(box), self.scored(box)), []
            for part in cut(box, piece_shape(box.shape, 1, (1, 1, 1), most // 4)):  # a voxel may be an entry
                own = (array[part.relative_to(box).slices] for array in arrays)
                parts.append(count_overlap(*own, per_section=self.scoring.per_section, first=part.start[0]))
                entries, done = entries + len(parts[-1].voxels), done + part.size
                if entries > most:
                    self._require(entries / done * voxels)
            tables.append(summed(parts) if parts[1:] else parts[0])
            entries += len(tables[-1].voxels) - sum(len(part.voxels) for part in parts)
        if not entries:
            raise self._nothing_to_score()
        return tables

    @property
    def _most_entries(self) -> int:
        return max(spare(self.memory or usable_memory()) // _ENTRY_BYTES, _FEW_ENTRIES)

    def _check_room(self, prediction: Reader) -> None:
        """Refuse from samples, before any work, ids that are about as many as the voxels and do not fit."""
        if (whole := self.tiling.box).size > self._most_entries:
            boxes = samples(VolumeInfo(whole.shape, np.dtype(int)), voxels=2**14)
            sizes = np.concatenate([count_overlap(prediction(box), self.scored(box)).voxels for box in boxes])
            if (sampled := sum(box.size for box in boxes)) < 10 * np.count_nonzero(sizes == 1):
                self._require(len(sizes) / sampled * whole.size)

    def _require(self, entries: float) -> None:
        if entries > _FEW_ENTRIES:
            Room(self.memory, "Or take a part with --region.").require(
                int(1.2 * entries * _ENTRY_BYTES), f"table of about {entries:,.0f} pairs of overlapping ids"
            )

    def check_any(self) -> None:
        """Refuse before any long work a truth with too many ids, or without a scored voxel."""
        self._check_room(self.scored)
        if not any(self.scored(box).any() for box in self.tiling):
            raise self._nothing_to_score()

    def _nothing_to_score(self) -> InputError:
        where = " inside the mask" * bool(self.mask) + " beyond the tolerance" * bool(self.scoring.tolerance)
        return InputError(
            f"The truth has no voxel with a label{where}, so there is nothing to score. "
            "Label 0 is ignored: check the volume and the region."
        )


def reader(array: np.ndarray) -> Reader:
    return lambda box: np.ascontiguousarray(array[box.slices])
