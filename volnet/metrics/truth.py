"""Which voxels of the truth are scored: those that are known, inside the mask and away from borders."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple, triple
from volnet.jobs.sharing import Arrays, parts_of, shared
from volnet.jobs.tiling import Tiling
from volnet.machine import usable_memory
from volnet.metrics.options import ScoringOptions
from volnet.metrics.scores import Overlap, count_overlap, joined, summed
from volnet.progress import Progress, Update, silent
from volnet.segmentation.budget import MemoryLimit, default_memory, fit_block, spare
from volnet.volumes import ArrayVolume, Volume, VolumeInfo, samples
from volnet.volumes.cutting import cut, piece_shape
from volnet.volumes.labels.values import among

Reader = Callable[[Box], np.ndarray]
_Block = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]  # labels, where they count and are known

_VOXEL_BYTES = 32  # what scoring adds to the inputs
_ENTRY_BYTES = 300  # at the peak, for each pair of ids that overlap
_FEW_ENTRIES = 2**16  # so many fit any limit


def reader(volume: Volume) -> Reader:
    """For voxels that are only looked at. Copying a whole array would take longer than scoring it."""
    if not isinstance(volume, ArrayVolume):
        return volume.read
    return lambda box: np.ascontiguousarray(volume.array[box.slices], volume.info.dtype)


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


class Truth:
    """True labels and a mask on a prediction's grid, read block by block. No score depends on the blocks.

    `labels` are 0 where nothing is known. `marked` are the same labels with other values there, and those.
    """

    def __init__(
        self,
        prediction: VolumeInfo,
        labels: Volume,
        mask: Volume | None,
        per_section: bool,
        options: ScoringOptions,
        progress: Progress = silent,
        marked: tuple[Volume, Sequence[int]] | None = None,
    ) -> None:
        self.labels, self.mask, self.per_section = labels, mask, per_section
        self.options, self.progress, self._marked = options, progress, marked
        self.on_background = options.zero == "background"
        self.box, self.voxel_size = prediction.box, prediction.voxel_size or labels.info.voxel_size
        if options.tolerance and self.voxel_size is None:
            raise InputError("--tolerance is in nm, and no voxel size is stated. Give --voxel-size z,y,x.")
        # The voxel size along each axis that the tolerance applies to, and how many voxels it reaches.
        self._spacing = dict(list(enumerate(self.voxel_size or ()))[int(per_section) :])
        self._context = triple(_steps(options.tolerance, self._spacing.get(at, math.inf)) for at in range(3))
        self.limit = MemoryLimit(options.memory, "Or take a part with --region.")
        self._most_entries = max(spare(options.memory or usable_memory()) // _ENTRY_BYTES, _FEW_ENTRIES)
        self.tiling = Tiling(self.box, options.block or self._plan_block(prediction))

    def _plan_block(self, prediction: VolumeInfo) -> Triple:
        stored = prediction.voxel_bytes + self.labels.info.voxel_bytes
        stored += self.mask.info.voxel_bytes if self.mask else 0

        def needs(block: Triple) -> int:
            voxels = math.prod(map(min, Box.of(block).grow(self._context).shape, self.box.shape))
            held = voxels * (2 * stored + _VOXEL_BYTES)
            return held + min(2 * held, 160 << 20)  # the rest is for the table, and for the pieces of a mask

        grain = prediction.chunks or (1, *self.box.shape[1:])
        return fit_block(
            self.box.shape, grain, self._context, needs, *self.options.block_budget(default_memory())
        )

    def in_parts(self, task: str, work: Callable[[Iterator[tuple[int, Box]]], Arrays]) -> Iterator[Arrays]:
        """What `work` gives for each run of the numbered blocks, which a job's processes may share."""

        def blocks(part: range) -> Iterator[tuple[int, Box]]:
            for index in part:
                yield index, self.tiling[index]
                self.progress(Update(task, index + 1, len(self.tiling), "blocks"))

        return shared(parts_of(len(self.tiling)), lambda part: work(blocks(part)))

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray | None]:
        """The labels in a box, and where they count: inside the mask and away from borders. None is all."""
        return self._cached(box)[:2]

    def scored(self, box: Box) -> np.ndarray:
        """The labels in a box, with 0 wherever a voxel is not scored."""
        labels, counted = self.read(box)
        return labels if counted is None else labels * counted

    def beside(self, prediction: Reader, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """A prediction and the labels in a box, with 0 in both wherever a voxel is not scored."""
        (labels, counted, known), found = self._cached(box), prediction(box)
        if counted is not None:
            labels, found = labels * counted, found * counted
        known = labels != 0 if self.options.zero == "unlabelled" else known
        return found if known is None else found * known, labels

    def _cached(self, box: Box) -> _Block:
        return self._whole if box == self.box else self._read(box)

    @functools.cached_property
    def _whole(self) -> _Block:
        """A truth of one block is read and eroded once, however many passes follow."""
        return self._read(self.box)

    def _read(self, box: Box) -> _Block:
        counted, around = (
            self.mask.read(box) if self.mask else None,
            box.grow(self._context).intersect(self.box),
        )
        labels, known = reader(self._marked[0] if self._marked else self.labels)(around), None
        inner = box.relative_to(around).slices
        if self._marked and (unknown := among(labels, self._marked[1])).any():
            labels, known = labels * ~unknown, ~unknown[inner]
        if self.options.tolerance:
            clear = ~_near_other_id(labels, self.options.tolerance, self._spacing)[inner]
            counted = clear if counted is None else clear & counted
        return np.ascontiguousarray(labels[inner]), counted, known

    def overlaps(self, prediction: Reader) -> list[Overlap]:
        """The table of each block."""
        self._check_memory(prediction)

        def count(blocks: Iterator[tuple[int, Box]]) -> Arrays:
            tables = self._limited((self._table(prediction, box), box.size) for _, box in blocks)
            return {"ends": np.cumsum([len(each.voxels) for each in tables]), **joined(tables).columns()}

        def of_blocks() -> Iterator[Overlap]:
            for found in map(dict, self.in_parts("Scoring", count)):
                spans, table = itertools.pairwise([0, *found.pop("ends")]), Overlap(**found)
                yield from (table.take(slice(*span)) for span in spans)

        tables = self._limited(zip(of_blocks(), (box.size for box in self.tiling), strict=True))
        if not any(table.truth.any() for table in tables):
            self.check_any()
        return tables

    def _table(self, prediction: Reader, box: Box) -> Overlap:
        arrays = self.beside(prediction, box)

        def count(part: Box) -> tuple[Overlap, int]:
            own = (array[part.relative_to(box).slices] for array in arrays)
            return count_overlap(*own, per_section=self.per_section, first=part.start[0]), part.size

        shape = piece_shape(box.shape, 1, (1, 1, 1), self._most_entries // 4)  # a voxel may be an entry
        parts = self._limited(map(count, cut(box, shape)))
        return summed(parts) if parts[1:] else parts[0]

    def _limited(self, tables: Iterable[tuple[Overlap, int]]) -> list[Overlap]:
        """Tables of so many voxels each. Too many entries are refused, with what the whole would have."""
        kept, entries, done = [], 0, 0
        for table, voxels in tables:
            kept.append(table)
            entries, done = entries + len(table.voxels), done + voxels
            if entries > self._most_entries:
                self._require(entries / done * self.box.size)
        return kept

    def _check_memory(self, prediction: Reader) -> None:
        """Refuse from samples, before any work, ids that are about as many as the voxels and do not fit."""
        if (whole := self.box).size > self._most_entries:
            boxes = samples(VolumeInfo(whole.shape, np.dtype(int)), voxels=2**14)
            sizes = np.concatenate([count_overlap(*self.beside(prediction, box)).voxels for box in boxes])
            if (sampled := sum(box.size for box in boxes)) < 10 * np.count_nonzero(sizes == 1):
                self._require(len(sizes) / sampled * whole.size)

    def _require(self, entries: float) -> None:
        if entries > _FEW_ENTRIES:
            self.limit.require(
                int(1.2 * entries * _ENTRY_BYTES), f"table of about {entries:,.0f} pairs of overlapping ids"
            )

    def check_any(self) -> None:
        """Refuse before any long work a truth with too many ids, or without a scored voxel."""
        self._check_memory(self.scored)
        if any(self.scored(box).any() for box in self.tiling):
            return
        where = " inside the mask" * bool(self.mask) + " beyond the tolerance" * bool(self.options.tolerance)
        raise InputError(
            f"The truth has no voxel with a label{where}, so there is nothing to score. "
            "Label 0 is no object: check the volume and the region."
        )
