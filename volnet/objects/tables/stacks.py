"""What a table is made from: files of labels, each with a stack for every time point, and their images."""

import contextlib
import functools
import os
import shlex
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from volnet.affinities.ids import check_shape
from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.geometry import Box, spacing
from volnet.jobs.batch import without_notices
from volnet.objects.source import read_objects
from volnet.objects.tables.columns import Grid
from volnet.objects.tables.options import TableOptions
from volnet.segmentation.dropping import edge_axes
from volnet.volumes import (
    ArrayVolume,
    Name,
    ReadOptions,
    Volume,
    align,
    as_image,
    crop,
    open_volume,
    resolve_region,
)
from volnet.volumes.freshness import sampled
from volnet.volumes.source import DIGESTED_BYTES
from volnet.volumes.time_series import open_series


@dataclass(frozen=True)
class LabelFile:
    """Names, or arrays. `raw_reading` is for an image that the options for reading labels do not describe."""

    labels: Any
    raw: Any = None
    skeletons: str | None = None
    raw_reading: ReadOptions | None = None


@dataclass(frozen=True)
class Stack:
    """One time point of a file, as it is `stored`."""

    stored: Volume
    raw: Volume | None
    options: TableOptions

    @functools.cached_property
    def box(self) -> Box:
        return resolve_region(self.stored, self.options.region, self.options.region_of, self.options.reading)

    @functools.cached_property
    def objects(self) -> Volume:
        return read_objects(self.stored, self.options.labels)

    @functools.cached_property
    def labels(self) -> Volume:
        return crop(self.objects, self.box)

    @functools.cached_property
    def image(self) -> Volume | None:
        """On the voxels of `labels`."""
        if not self.raw:
            return None
        image, covered = align(self.stored, as_image(self.raw))
        if not covered.contains(self.box):
            raise InputError(
                f"{self.raw.name} covers only the voxels {covered} of {self.stored.name}. To measure that "
                f"part, give --region {shlex.quote(str(covered.intersect(self.box)))}"
            )
        return crop(image, self.box)

    @functools.cached_property
    def grid(self) -> Grid:
        """Labels that state no voxel size take the image's."""
        info, image = self.stored.info, self.image and self.image.info
        size, offset = info.voxel_size, info.offset or (0.0, 0.0, 0.0)
        if image and image.voxel_size and not size:
            size = image.voxel_size
            offset = spacing(np.multiply(offset, size))
        axes = tuple(
            axis for axis in edge_axes(self.box.shape) if axis or not self.options.labels.per_section
        )
        return Grid(self.box, size, offset, axes, (image.channels or 1) if image else 0)

    @functools.cached_property
    def digests(self) -> dict[str, str]:
        volumes = {"labels": self.stored, "image": self.raw}
        recipes = {role: Recipe("measure", 1, {role: _held(each)}) for role, each in volumes.items() if each}
        return {role: sampled(recipe).stamp.fingerprint for role, recipe in recipes.items()}


def _held(volume: Volume) -> Volume:
    """In memory, if it is so small that a recipe reads all of it anyway."""
    info = volume.info
    if info.nbytes > DIGESTED_BYTES or isinstance(volume, ArrayVolume):
        return volume
    held = ArrayVolume(volume.read(), name=volume.name)
    held.info = info
    return held


class Stacks(contextlib.ExitStack):
    """A batch may have more files than a process may open, so only the last that was asked for stays open."""

    def __init__(self, files: Sequence[LabelFile], options: TableOptions) -> None:
        super().__init__()
        self.files, self.options, self._lock = files, options, threading.Lock()
        self._open: dict[int, list[Stack]] = {}
        self._is_known = False

    def __reduce__(self) -> tuple[type[Self], tuple[Any, ...]]:
        return type(self), (self.files, self.options)

    @property
    def names(self) -> list[Name]:
        """Those of all volumes that are read."""
        read = [self.options.region_of, *(each for file in self.files for each in (file.labels, file.raw))]
        return [each for each in read if isinstance(each, str | os.PathLike)]

    @contextlib.contextmanager
    def of(self, file: int) -> Iterator[list[Stack]]:
        """The time points of a file, for one thread at a time. Only a lone file gives its notices, once."""
        with (
            self._lock,
            without_notices() if len(self.files) > 1 or self._is_known else contextlib.nullcontext(),
        ):
            if file not in self._open:
                self.close()
                self.callback(self._open.clear)
                self._open[file] = self._opened(self.files[file])
            yield self._open[file]
            self._is_known = True

    def _opened(self, file: LabelFile) -> list[Stack]:
        reading = self.options.reading
        frames = self._frames(file.labels, reading, "the labels")
        if file.raw is None:
            return [Stack(frame, None, self.options) for frame in frames]
        if np.ndim(file.raw) in (2, 3):
            check_shape(np.asarray(file.raw), frames[0].info.shape, "the image")
        besides = None if isinstance(file.labels, np.ndarray) else file.labels  # they may share a file
        images = self._frames(file.raw, file.raw_reading or reading.secondary(), "the image", besides)
        if len(images) != len(frames):
            raise InputError(
                f"{file.labels} has {len(frames)} time point(s), but {file.raw} has {len(images)}. "
                "Add @t=0 to a name to pick one."
            )
        return [Stack(frame, image, self.options) for frame, image in zip(frames, images, strict=True)]

    def _frames(
        self, given: Name | np.ndarray, reading: ReadOptions, role: str, besides: Name | None = None
    ) -> list[Volume]:
        if not isinstance(given, str | os.PathLike):
            return [
                ArrayVolume(given, name=role, voxel_size=reading.voxel_size if reading.overrule else None)
            ]
        frames = self.enter_context(open_series(given, reading, output=besides))
        first: Any = frames[0]
        if len(frames) > 1 and first.info.shape[0] == 1 and not (reading.axes or first.source.record):
            try:
                open_volume(given, reading)
            except InputError as error:  # ImageJ often calls sections frames
                raise InputError(f"{error} To measure every time point, give --axes {first.axes}.") from None
        return [_held(first)] if len(frames) == len(self.files) == 1 and not self.options.memory else frames
