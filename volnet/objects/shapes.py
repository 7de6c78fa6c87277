"""The job that gives each object a shape: a mesh, or a skeleton.

blocks    the fragments of the objects in each cell
objects   each object's fragments are joined, and become a file
shards    for precomputed, those bytes are packed into a few files instead
"""

import itertools
import json
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.geometry import Box, Spacing, Triple, triple
from volnet.jobs.folder_output import FolderOutput
from volnet.jobs.job import Job
from volnet.jobs.stages import Cost, Stage
from volnet.jobs.tiling import Tiling
from volnet.kernels import graph as kernels
from volnet.machine import usable_cores
from volnet.objects import sharded
from volnet.objects.cells import Cells
from volnet.objects.options import ObjectOptions
from volnet.objects.parts import PartFiles, Parts
from volnet.objects.source import DEFAULT_MEMORY, open_objects, plan_block
from volnet.options import option
from volnet.segmentation.budget import spare
from volnet.segmentation.id_lists import parse_id_list
from volnet.volumes import Name, View, Volume

PRECOMPUTED = "precomputed"
_GROUP_BYTES, _SHARD_VOXELS = 1 << 22, 1 << 25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ShapeOptions(ObjectOptions):
    format: str | None = None
    ids: tuple[int, ...] = option(
        (),
        "Only these objects: a list, a file of ids, or rows of a table from measure.",
        lambda given: given if given == () else parse_id_list(given),
        "a,b,...|FILE",
        shapes=True,
    )


class Shapes(ABC):
    """A kind of shape. `formats` starts with the default, and `info` describes it as precomputed.

    Its costs are for dense neurites: `work_bytes` for each voxel of a cell with its context, and `part_bytes`
    of fragments and `seconds` for each voxel of the volume.
    """

    command: ClassVar[str]
    revision: ClassVar[int]
    title: ClassVar[str]
    formats: ClassVar[Sequence[str]]
    info: ClassVar[dict[str, Any]]
    cells: Cells
    work_bytes: float
    part_bytes: float
    seconds: float

    def __init__(self, volume: Volume, options: ShapeOptions, format: str) -> None:
        self.volume, self.format = volume, format
        self.voxel_size: Spacing = volume.info.voxel_size or (1, 1, 1)
        self.unit = "nm" if volume.info.voxel_size else "voxels"
        self.first_centre = np.add(volume.info.offset or 0, np.divide(self.voxel_size, 2))
        self.wanted = tuple(label % 2**64 for label in options.ids)

    def prepare(self, job: Job, tiling: Tiling) -> list[Stage]:
        """The stages that must come before `split`."""
        return []

    @abstractmethod
    def split(self, cell: Box, labels: np.ndarray) -> Parts:
        """The fragments in a cell, from the labels around it."""

    @abstractmethod
    def encode(self, parts: Parts) -> tuple[bytes, ...]:
        """An object's file, from its fragments. A shard's index names only the last of several pieces."""


def open_shapes(
    kind: type[Shapes], labels: Name, folder: Name, options: ShapeOptions, job: Job
) -> list[Stage]:
    path = Path(folder).expanduser()
    format = options.format or (PRECOMPUTED if path.suffix == f".{PRECOMPUTED}" else kind.formats[0])
    if path.suffix.lower()[1:] in set(kind.formats) - {PRECOMPUTED} and not path.is_dir():
        raise InputError(
            f"{path} names a file, but the output is a folder with a file for each object. "
            f"Give {path.with_suffix('')} --format {path.suffix.lower()[1:]}."
        )
    volume = open_objects(labels, options, job)
    shapes = kind(volume, options, format)
    output = FolderOutput(
        job,
        path,
        recipe=Recipe(
            kind.command, kind.revision, {"labels": volume}, options.shaping() | {"format": format}
        ),
        names=f"info|{sharded.FILES}" if format == PRECOMPUTED else rf"-?[0-9]+\.{format}",
        protected=[labels, options.region_of],
        overwrite=options.overwrite,
        details={"format": format, "voxel_size": volume.info.voxel_size},
    )
    return [] if job.add(output).finished else _Stages(shapes, options, job, output).all()


class _Stages:
    def __init__(self, shapes: Shapes, options: ShapeOptions, job: Job, output: FolderOutput) -> None:
        self.shapes, self.options, self.job, self.output = shapes, options, job, output
        self.info, cells = shapes.volume.info, shapes.cells
        self.voxels, self.cell_bytes = self.info.box.size, shapes.work_bytes * cells.read_voxels(cells.shape)
        # A third of the memory is left for the labels and the fragments.
        room = int(spare(job.memory(options.memory, DEFAULT_MEMORY)) / 1.5 // self.cell_bytes)
        self.threads = max(min(job.threads(options.threads) or usable_cores(), room), 1)
        plan = job.plan(self._plan)
        self.tiling, self.groups = Tiling(self.info.box, tuple(plan["block"])), plan["groups"]
        self.parts, self.packed = PartFiles(job, len(self.tiling)), PartFiles(job, self.groups, "packed")
        self.sharding = sharded.Sharding(((self.voxels - 1) // _SHARD_VOXELS).bit_length())

    def _needs(self, block: Triple) -> int:
        cells, whole = self.shapes.cells, self.shapes.cells.whole(block)
        kept = 3 * self.shapes.part_bytes * Box.of(whole).intersect(self.info.box).size
        work = min(self.threads, len(Tiling(Box.of(whole), cells.shape))) * self.cell_bytes
        return int(2 * cells.read_voxels(whole) * self.info.dtype.itemsize + kept + work)

    def _plan(self) -> dict[str, Any]:
        volume, cells = self.shapes.volume, self.shapes.cells
        grain = cells.whole(self.info.chunks or cells.shape)
        chunked = View(volume, self.info.replace(chunks=grain), volume.read)
        block = cells.whole(plan_block(chunked, self.options, self.job, self._needs, cells.shape))
        if not self.options.block:  # a larger one would save little reading, and a kill would lose more
            enough = np.multiply(cells.shape, (1, 2, max(2, self.threads)))
            block = triple(np.minimum(block, np.maximum(enough, grain)))
        least = 1 if self.job.workers == 1 else 4 * self.job.workers
        return {
            "block": block,
            "groups": max(math.ceil(self.voxels * self.shapes.part_bytes / _GROUP_BYTES), least),
        }

    def all(self) -> list[Stage]:
        shapes, packs = self.shapes, self.shapes.format == PRECOMPUTED
        disk, seconds = int(self.voxels * shapes.part_bytes), self.voxels * shapes.seconds
        cost = Cost(0.9 * seconds, self._needs(self.tiling.block), disk, len(self.tiling))
        stages = [
            *shapes.prepare(self.job, self.tiling),
            self.parts.block_stage(shapes.title, self.tiling, self._read, self._split, lambda: cost),
            *self.parts.group_stages(
                "Joining",
                self.groups,
                self._encode,
                self._save_packed if packs else self._write_files,
                lambda: Cost(0.1 * seconds, 8 * min(disk, _GROUP_BYTES)),
            ),
        ]
        if packs:
            sort, write = self.packed.group_stages(
                "Packing", self.groups, lambda _, parts: parts, self._write_shards
            )
            stages += [replace(sort, name="shard-index"), replace(write, name="shards")]
        return [*stages[:-1], replace(stages[-1], after=self._check_ids)]

    def _each(self, function: Callable[..., Any], calls: Iterable[tuple[Any, ...]]) -> list[Any]:
        with kernels.running.using_threads(self.threads):
            return kernels.running.run(function, calls)

    def _read(self, block: Box) -> np.ndarray:
        return self.shapes.volume.read(self.shapes.cells.around(block))

    def _split(self, block: Box, labels: np.ndarray) -> Parts:
        def split(number: int, cell: Box, around: np.ndarray) -> Parts:
            parts = self.shapes.split(cell, around)
            return Parts(parts.ids, {**parts.arrays, "cell": np.full(len(parts.ids), number)}, parts.counts)

        return Parts.joined(self._each(split, self.shapes.cells.cut(block, labels)))

    def _encode(self, _: int, parts: Parts) -> dict[int, tuple[bytes, ...]]:
        def encode(label: int, own: Parts) -> tuple[int, tuple[bytes, ...]]:
            cells = own.arrays["cell"]  # they come in the order of the blocks, on which nothing may depend
            return label, self.shapes.encode(own.take(cells.argsort()) if (np.diff(cells) < 0).any() else own)

        encoded: dict[int, tuple[bytes, ...]] = {}
        objects = parts.objects()
        while some := list(itertools.islice(objects, 1000)):  # a million at once would fill the memory
            encoded |= dict(self._each(encode, some))
        return encoded

    def _write_files(self, _: int, encoded: dict[int, tuple[bytes, ...]]) -> None:
        labels = np.array(list(encoded), np.uint64).astype(self.info.dtype).tolist()
        self.output.write(
            (f"{label}.{self.shapes.format}", data)
            for label, (data,) in zip(labels, encoded.values(), strict=True)
        )

    def _save_packed(self, group: int, encoded: dict[int, tuple[bytes, ...]]) -> None:
        ids, pieces = np.array(list(encoded), np.uint64), encoded.values()
        data = np.frombuffer(b"".join(itertools.chain(*pieces)), np.uint8)
        arrays: dict[str, np.ndarray] = {"id": ids, "data": data}
        arrays["named"] = np.array([len(each[-1]) for each in pieces], np.int64)
        sizes = np.array([sum(map(len, each)) for each in pieces], np.int64)
        self.packed.save(group, Parts(self.sharding.shards(ids) + 1, arrays, {"data": sizes}))

    def _write_shards(self, group: int, packed: Parts) -> None:
        """Earlier groups have lower ids, so those of a shard rise."""
        info = json.dumps(self.shapes.info | {"sharding": self.sharding.spec}).encode()
        files = [] if group else [("info", info)]
        for shard, own in packed.objects():
            head, tail = self.sharding.frame(
                own.arrays["id"], own.counts["data"].tolist(), own.arrays["named"].tolist()
            )
            files.append((self.sharding.name(shard - 1), b"".join([head, own.arrays["data"].data, tail])))
        self.output.write(files)

    def _check_ids(self) -> None:
        if not self.options.ids:
            return
        found = {label for block in range(len(self.tiling)) for label in self.parts.ids(block).tolist()}
        if absent := [label for label in self.options.ids if label % 2**64 not in found]:
            listed = ", ".join(map(str, absent[:10])) + ", ..." * (len(absent) > 10)
            if not found:
                self.output.abandon()
                raise InputError(
                    f"{self.shapes.volume.name} has no object {listed}. volnet measure lists its ids."
                )
            log.warning("%s has no object %s.", self.shapes.volume.name, listed)
