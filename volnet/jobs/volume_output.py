"""An output that is a volume, in any format, written block by block.

Two machines must not write one file, since a shared file system caches whole pages, and each would undo
the other's bytes. That rules out a flat file, and a chunk that two blocks share. Such blocks wait in files
of their own, until they are gathered: by one process, or for a large store by the steps in `finishing.py`.
"""

import math
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import naming, saving
from volnet.files.paths import is_within
from volnet.files.recipe import Recipe, Stamp, fingerprint
from volnet.geometry import Box, Triple, triple
from volnet.jobs.cluster import Cluster
from volnet.jobs.output import FOREIGN, StagedOutput
from volnet.jobs.tiling import Tiling
from volnet.progress import Progress, Update, silent
from volnet.volumes import AS_STATED, AS_USUAL, Name, VolumeInfo, WriteOptions, output_format, parse_name
from volnet.volumes.formats.store_writer import StoreWriter
from volnet.volumes.freshness import sampled, volumes_of
from volnet.volumes.inputs import inputs_named, inputs_of, refuse_inputs
from volnet.volumes.orientation import with_orientation
from volnet.volumes.partial import DEFAULT_DATASET

BLOCK_FILES = "parcels"  # as version 1 named their folder
_BYTES_BETWEEN_FLUSHES = 1 << 30


class VolumeOutput(StagedOutput):
    """Making one refuses a name or an option that will not do, and changes nothing on the disk.

    Neither the recipe's volumes nor what else is read, as named in `protected`, are ever replaced. Where
    several processes write, chunks that the user left open are made to fit the user's `block`.
    """

    def __init__(
        self,
        name: Name,
        info: VolumeInfo,
        cluster: Cluster,
        recipe: Recipe,
        protected: Sequence[Name | None] = (),
        options: WriteOptions = AS_USUAL,
        block: Triple | None = None,
    ) -> None:
        self.info, self.format = info, output_format(name)
        target, volumes = parse_name(name), volumes_of(recipe)
        writer = self.format.writer(target, options)
        writer.is_alone = not cluster.workers  # other machines leave their blocks to be gathered
        self._inputs = [*inputs_of(volumes), *inputs_named(protected, name)]
        refuse_inputs(target, self.format, writer.replaced(), self._inputs)
        if self.format.is_store and options.scratch and is_within(Path(options.scratch), writer.path):
            raise InputError(f"--scratch {options.scratch} lies inside the output {target}. Give another.")
        if target.remote and cluster.distant and not options.scratch:
            raise InputError(
                f"{target} is put together in a folder before it is uploaded. "
                "Give a --scratch that every machine shares."
            )
        for key, value in options.shaping().items():
            if key not in writer.accepts and value != "none":
                raise InputError(
                    f"{target}: --{key.replace('_', '-')} does not apply to {writer.title}. Leave it out, "
                    "or write .zarr."
                )
        ome_origin = next((each.info.ome_origin for each in volumes if each.info.ome_origin), None)
        info = with_orientation(info, volumes[0].info) if volumes else info
        self._stored = writer.storable(info).replace(ome_origin=ome_origin)
        super().__init__(writer, _with_storage(sampled(recipe), options), cluster)
        self.planned.info, self.planned.dataset = self._stored, target.dataset
        self._file_shapes = writer.file_shapes(self._stored, block if cluster.parallel else None)
        if block and self._file_shapes[1:]:  # shards are too large to be written in parts
            self._file_shapes = writer.file_shapes(self._stored, block)
        self.planned.chunks = self._file_shapes[-1]

    @property
    def store(self) -> StoreWriter | None:
        return self.writer if isinstance(self.writer, StoreWriter) else None

    def fit_files(self, fits: Callable[[Triple], bool]) -> None:
        """Take the largest shards for which a block `fits`. Call it only while a new plan is made."""
        chunks = next(filter(fits, self._file_shapes[:0:-1]), self._file_shapes[0])
        if not (store := self.store) or not self._file_shapes[1:] or chunks == self.chunks:
            return
        self.partial.chunks = store.chunks = chunks
        if self.started:
            with naming(self._staged_name):
                store.clear()
                self.partial.save()
                store.open(fresh=True)

    def published(self) -> Stamp | None:
        if not self.writer.exists():
            return None
        if self.store and self.target.remote and (is_own := self.store.upload.is_own()) is not None:
            self.foreign = "is being uploaded by another job, or was left half uploaded"
            return None if is_own else FOREIGN
        name = self.target
        if self.format.has_datasets:
            name = parse_name(f"{name.location}:{name.dataset or DEFAULT_DATASET}")
        try:
            source = self.format.open(name, AS_STATED.secondary())
        except InputError:
            return FOREIGN
        source.close()
        if self.writer.has_lost_files(source.record):
            self.foreign = "has lost some of its chunks"
            return FOREIGN
        return Stamp(source.record.get("fingerprint", ""), source.record.get("recipe", {}))

    def check(self) -> None:
        writer = self.writer
        refuse_inputs(self.target, self.format, writer.replaced(), self._inputs)
        writer.refuse_losses()
        if not self.target.remote and writer.path.exists() and not os.access(writer.path, os.W_OK):
            raise InputError(f"{self.name} is read-only. Allow writing to it, or choose another name.")

    def size(self, blocks: int) -> tuple[int, int]:
        info = self.info
        if store := self.store:
            levels = [info.frame, *store.levels] * (info.time_points or 1)
            files = sum(len(Tiling(level.box, self.chunks)) for level in levels)
            channels = 1 if store.files_hold_channels else info.channels or 1
            return sum(level.nbytes for level in levels), channels * files
        files = info.shape[0] if self.format.file_per_section else 1
        return info.nbytes, files + blocks * self.cluster.distant

    def write(self, box: Box, array: np.ndarray) -> None:
        """Store `array` at `box`. Threads may write boxes that do not overlap."""
        shape = self._stored.shape_of(box)
        if not self.info.box.contains(box) or array.shape not in (shape, (1, *shape)):
            raise ValueError(f"an array of {array.shape} does not fit {box} in {self.info.array_shape}")
        if self.info.dtype == np.uint8 and self._stored.dtype.kind == "f":
            array = array / np.float32(255)
        if box.size:
            array = array.reshape(shape).astype(self._stored.dtype, casting="safe", copy=False)
            with self.guard(), naming(self._staged_name):
                if self.cluster.distant and not self.has_own_files(box):
                    z, y, x = box.start
                    with saving(self.writer.scratch / BLOCK_FILES / str(z) / f"{y}_{x}.npy") as file:
                        np.save(file, array)
                else:
                    self.writer.write(box, array)

    def has_own_files(self, box: Box) -> bool:
        frame = self.info.frame  # chunks start anew at each time point
        box = box.shift((box.start[0] % frame.shape[0] - box.start[0], 0, 0))
        axes = zip(box.start, box.stop, self.chunks, frame.shape, strict=True)
        aligned = all(a % step == 0 and (b % step == 0 or b == end) for a, b, step, end in axes)
        return self.format.is_store and frame.box.contains(box) and aligned

    def commit(self, progress: Progress = silent) -> None:
        if not self.finished:
            with naming(self._staged_name):
                self._gather(progress)
            super().commit(progress)

    def _gather(self, progress: Progress) -> None:
        """Copy every waiting block into the staged array. They go as they arrive, to spare the disk."""
        paths = sorted((self.writer.scratch / BLOCK_FILES).glob("*/*.npy"))
        together = _BYTES_BETWEEN_FLUSHES // max((path.stat().st_size for path in paths), default=1) or 1
        for first in range(0, len(paths), together):
            for done, path in enumerate(group := paths[first : first + together], first + 1):
                array, start = np.load(path), triple(map(int, (path.parent.name, *path.stem.split("_"))))
                self.writer.write(Box.of(array.shape[-3:], start), array)
                progress(Update("Gathering", done, len(paths), "blocks"))
            self.writer.flush()
            for path in group:
                path.unlink()


def fit_files(outputs: Iterable[VolumeOutput], memory: int, voxel_bytes: int) -> None:
    """Make the outputs' shards so small that a block of one, at `voxel_bytes`, is within `memory`."""
    for output in outputs:
        output.fit_files(lambda shape: math.prod(shape) * voxel_bytes <= memory)


def _with_storage(recipe: Recipe, options: WriteOptions) -> Recipe:
    """The recipe with the options of storage, which version 1 hashed together with the inputs."""
    keys = ("chunks", "compression", "pyramid", "zarr_format", "zarr_shards")
    version_1 = None
    if recipe.version_1 is not None and options.shaping().keys() <= set(keys):
        storage = {key: getattr(options, key) for key in keys}
        version_1 = fingerprint(recipe.version_1, list(recipe.identities.values()), storage)
    return replace(recipe.with_values(options.shaping()), version_1=version_1)
