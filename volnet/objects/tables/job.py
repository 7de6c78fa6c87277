"""The job of `volnet measure`. A task sums one block of one stack, and whoever finishes writes the table."""

import bisect
import functools
import itertools
import logging
import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError, VolnetError
from volnet.files.recipe import Recipe, fingerprint
from volnet.geometry import Box, Triple, triple
from volnet.jobs.executors.local import run_stage
from volnet.jobs.job import Job, TemporaryJob
from volnet.jobs.stages import Cost, Stage
from volnet.jobs.tiling import Tiling
from volnet.kernels.graph.running import using_threads
from volnet.objects.parts import PartFiles, Parts
from volnet.objects.source import plan_block
from volnet.objects.tables import sums
from volnet.objects.tables.cables import Cables, read_cables
from volnet.objects.tables.columns import Columns, Grid, columns_of
from volnet.objects.tables.output import OF_FILE, TableOutput, joined
from volnet.objects.tables.stacks import Stack, Stacks
from volnet.progress import Progress, Update
from volnet.segmentation.budget import LIBRARY_BYTES
from volnet.volumes.cutting import read_samples

_PART_BYTES, _CHANNEL_BYTES, _COPIES = 152, 48, 4
_TIMED_BLOCK = (32, 256, 256)
_FEW_VOXELS = 1 << 16  # so many objects fit any memory

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Entry:
    """What is known of a stack while its file is closed."""

    file: int
    time: int
    name: str
    grid: Grid
    digests: Mapping[str, str]
    cables: Cables | None


def survey(stacks: Stacks, progress: Progress, *, hashed: bool = True) -> list[Entry]:
    """Open every file, and refuse those that cannot share a table. A recipe needs them `hashed`."""
    entries = []
    for number, file in enumerate(stacks.files):
        with stacks.of(number) as frames:
            if file.skeletons and len(frames) > 1:
                raise InputError(
                    f"{file.labels} has {len(frames)} time points. For --skeletons, add @t=0 to it."
                )
            for time_point, stack in enumerate(frames):
                stack.labels  # noqa: B018 - the gate refuses now, and not once work has begun
                cables = read_cables(file.skeletons, stack) if file.skeletons else None
                digests = stack.digests if hashed else {}
                entries.append(Entry(number, time_point, stack.stored.name, stack.grid, digests, cables))
                _require_alike(entries[0], entries[-1])
        if len(stacks.files) > 1:
            progress(Update("Opening", number + 1, len(stacks.files), "files"))
    if len(stacks.files) > 1 and not entries[0].grid.voxel_size:
        log.info("The files state no voxel size. Give --voxel-size z,y,x in nm if it is known.")
    return entries


def _require_alike(first: Entry, other: Entry) -> None:
    if bool(first.grid.voxel_size) != bool(other.grid.voxel_size):
        stated, unstated = (first, other) if first.grid.voxel_size else (other, first)
        raise InputError(
            f"{stated.name} states a voxel size and {unstated.name} does not, so their columns would be in "
            "different units. Give --voxel-size z,y,x in nm if all have the same, or measure them apart."
        )
    if first.grid.channels != other.grid.channels:
        raise InputError(
            f"The image of {first.name} has {first.grid.channels} channel(s), and that of {other.name} has "
            f"{other.grid.channels}. Add @c=0 to the images' name to pick one, or measure them apart."
        )


def _recipe(stacks: Stacks, entries: Sequence[Entry], is_batch: bool) -> Recipe:
    """A batch has a name for each file, and a single file one for each role."""
    found: dict[str, list[Any]] = {}
    for entry in entries:
        of_file = OF_FILE + os.fspath(stacks.files[entry.file].labels) if is_batch else None
        cables = {"skeletons": sorted(entry.cables.by_id.items())} if entry.cables else {}
        for role, value in {**entry.digests, "region": entry.grid.box, **cables}.items():
            found.setdefault(of_file or role, []).append(value)
    inputs = {name: fingerprint(values) for name, values in found.items()}
    return Recipe("measure", 1, inputs, stacks.options.labels.shaping())


def open_job(stacks: Stacks, entries: Sequence[Entry], is_batch: bool, path: Path, job: Job) -> list[Stage]:
    options = stacks.options
    job.enter(stacks)
    job.enter(using_threads(job.threads(options.threads)))
    recipe = _recipe(stacks, entries, is_batch)
    output = job.add(TableOutput(job, path, recipe, stacks.names, options.overwrite))
    if job.finished:
        return []
    work = Measuring(job, stacks, entries, is_batch, job.plan(lambda: _plan(stacks, entries, job)))

    def finish() -> None:
        output.save(work.table())
        log.info("%s has %d object%s.", path, work.rows, "s" * (work.rows != 1))

    return [work.stage(after=finish)]


def measure_in_memory(stacks: Stacks, is_batch: bool, progress: Progress) -> Columns:
    entries = survey(stacks, progress, hashed=False)
    with TemporaryJob(progress=progress) as job, using_threads(stacks.options.threads):
        work = Measuring(job, stacks, entries, is_batch, _plan(stacks, entries, job))
        run_stage(work.stage(), progress)
        return joined(work.table())


def _plan(stacks: Stacks, entries: Sequence[Entry], job: Job) -> dict[str, Any]:
    blocks = []
    for entry in entries:
        with stacks.of(entry.file) as frames:
            stack = frames[entry.time]
            # Context costs a layer of chunks, so a block has about as many of them along each axis.
            chunks = triple(4 * size for size in stack.labels.info.chunks or (1, 16, 256))
            needs = functools.partial(_block_bytes, stack, _density(stack))
            blocks.append(plan_block(stack.labels, stacks.options, job, needs, chunks))
    return {"blocks": blocks}


def _density(stack: Stack) -> float:
    """The objects for each voxel, where samples have the most."""
    if stack.box.size <= _FEW_VOXELS:
        return 0.0
    blocks = [block.ravel() for block in read_samples(stack.labels, count=3, voxels=_FEW_VOXELS)]
    return max(len(np.unique(each[1:][each[1:] != each[:-1]])) / each.size for each in blocks)


def _block_bytes(stack: Stack, density: float, block: Triple) -> int:
    """Two blocks are held, and one of them twice while it is read."""
    voxels = math.prod(
        np.minimum(np.add(block, np.multiply(stack.grid.surface.reach, 2)), stack.box.shape).tolist()
    )
    stored = max(each.info.voxel_bytes for each in (stack.labels, stack.stored))
    image = stack.image.info.voxel_bytes if stack.image else 0
    parts = _COPIES * density * (_PART_BYTES + _CHANNEL_BYTES * stack.grid.channels)
    return int(voxels * (3 * (stored + image) + parts))


class Measuring:
    """The blocks of all stacks are numbered in a row."""

    def __init__(
        self, job: Job, stacks: Stacks, entries: Sequence[Entry], is_batch: bool, plan: Mapping[str, Any]
    ) -> None:
        self.job, self.stacks, self.entries, self.is_batch, self.rows = job, stacks, entries, is_batch, 0
        planned = zip(entries, plan["blocks"], strict=True)
        self.tilings = [Tiling(Box.of(entry.grid.box.shape), triple(block)) for entry, block in planned]
        self.parts = [PartFiles(job, len(tiling), f"parts/{at}") for at, tiling in enumerate(self.tilings)]
        self.firsts = [0, *itertools.accumulate(map(len, self.tilings))]

    def stage(self, **more: Any) -> Stage:
        def write(task: int, parts: Parts) -> None:
            at = self._stack_of(task)
            self.parts[at].save(task - self.firsts[at], parts)

        return Stage(
            "blocks",
            "Measuring",
            self.firsts[-1],
            read=lambda task: self._read(self.entries[self._stack_of(task)], self._box(task)),
            compute=lambda _, block: sums.block_parts(*block),
            write=write,
            box=self._box,
            cost=self._cost,
            **more,
        )

    def _stack_of(self, task: int) -> int:
        return bisect.bisect(self.firsts, task) - 1

    def _box(self, task: int) -> Box:
        at = self._stack_of(task)
        return self.tilings[at][task - self.firsts[at]]

    def _read(self, entry: Entry, block: Box) -> tuple[Any, ...]:
        """The arguments of `block_parts`."""
        with self.stacks.of(entry.file) as frames:
            stack, surface = frames[entry.time], entry.grid.surface
            if self.job.is_worker and stack.digests != entry.digests:
                raise VolnetError(
                    f"{entry.name}, or its image, is not what the command saw. Every machine must see the "
                    "same files, unchanged while the job runs."
                )
            own, around = sums.boxes_of(block, stack.labels.info.box, surface.reach)
            image = stack.image.read(own) if stack.image else np.zeros(0, np.uint8)
            return (
                stack.labels.read(around),
                image.reshape(entry.grid.channels, own.size),
                around,
                own,
                surface,
            )

    def table(self) -> Iterator[Columns]:
        """Its rows in order, a few MB at a time."""
        is_series = any(entry.time for entry in self.entries)
        for done, (entry, files) in enumerate(zip(self.entries, self.parts, strict=True), 1):
            for group in files.groups():
                columns = columns_of(sums.totals(group), entry.grid)
                if entry.cables:
                    columns |= entry.cables.columns(columns["id"], entry.grid)
                count, name = len(columns["id"]), self.stacks.files[entry.file].labels
                file = {"file": np.full(count, os.fspath(name), object)} if self.is_batch else {}
                self.rows += count
                yield file | ({"t": np.full(count, entry.time)} if is_series else {}) | columns
            if len(self.entries) > 1:
                self.job.progress(Update("Writing the table", done, len(self.entries), "stacks"))

    def _cost(self) -> Cost:
        """Scaled up from a part of the first stack. The first turn loads the kernels, and does not count."""
        entry, tiling = self.entries[0], self.tilings[0]
        shape = np.minimum(_TIMED_BLOCK, tiling.block)
        box = Box.of(shape, (tiling.box.shape - shape) // 2)
        for _ in range(2):
            started = time.perf_counter()
            parts = sums.block_parts(*self._read(entry, box))
        seconds, stored = time.perf_counter() - started, sum(each.nbytes for each in parts.arrays.values())
        with self.stacks.of(entry.file) as frames:
            memory = LIBRARY_BYTES + _block_bytes(frames[0], _density(frames[0]), tiling.block)
        times = sum(each.box.size for each in self.tilings) / box.size
        return Cost(seconds * times, memory, int(2 * stored * times), self.firsts[-1])
