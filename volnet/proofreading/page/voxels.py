"""The image and the fragments, as Neuroglancer's precomputed volumes on the fragments' grid."""

import contextlib
import functools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Spacing, Triple, triple
from volnet.jobs.tiling import Tiling
from volnet.proofreading.project import Project
from volnet.report.layers import Layer, make_layer
from volnet.volumes import View, Volume, align, open_volume

FIELD = 200
"""The finest voxels across a section, until the user zooms."""
_CHUNK_SIDE, _CHUNK_DEPTH = 128, 4
_BLOCK, _CACHED_BYTES = (64, 64, 64), 1 << 28


def cached(volume: Volume, block: Triple) -> Volume:
    """It keeps the blocks that were read last, and any thread may read it."""
    tiling, lock, info = Tiling(volume.info.box, block), threading.Lock(), volume.info

    @functools.lru_cache(max(_CACHED_BYTES // info.cropped(tiling[0]).nbytes, 1))
    def whole(index: int) -> np.ndarray:
        return volume.read(tiling[index])

    def read(box: Box) -> np.ndarray:
        values = np.empty(box.shape, info.dtype)
        for index in tiling.touching(box):
            with lock:
                found = whole(index)
            part = box.intersect(own := tiling[index])
            values[part.relative_to(box).slices] = found[part.relative_to(own).slices]
        return values

    return View(volume, info, read)


@dataclass(frozen=True)
class Voxels:
    """`image` is in grey bytes. `coarse` has every `stride`-th voxel of the fragments."""

    image: Volume
    fragments: Volume
    coarse: Volume
    stride: Triple
    voxel_size: Spacing

    def extent(self, finest: int) -> Triple:
        """The voxels along each axis that are as long as so many along the finest."""
        return triple(np.ceil(finest * min(self.voxel_size) / np.array(self.voxel_size)).astype(int))

    def describe(self, dtype: str, **more: str) -> dict[str, Any]:
        """A source's `info`. Neuroglancer takes for each section the shape of chunk that is flat along it."""
        flat = np.where(np.eye(3, dtype=bool), _CHUNK_DEPTH, self.extent(_CHUNK_SIDE))
        scale = {"size": self.image.info.shape, "resolution": self.voxel_size}
        return {
            "data_type": dtype,
            "num_channels": 1,
            "scales": [
                {"key": "voxels", "encoding": "raw", "chunk_sizes": flat[:, ::-1].tolist()}
                | {key: values[::-1] for key, values in scale.items()}
            ],
            **more,
        }

    def read_ahead(self, point: Triple) -> None:
        """Have the three sections through a voxel in memory."""
        reach = np.add(self.extent(FIELD), self.extent(_CHUNK_SIDE)) // 2
        for flat in np.where(np.eye(3, dtype=bool), 0, reach):
            box = Box.of((1, 1, 1), point).grow(flat).intersect(self.image.info.box)
            self.image.read(box)
            self.fragments.read(box)


@contextlib.contextmanager
def open_voxels(project: Project) -> Iterator[Voxels]:
    """The affinities stand in for an image that the project does not name."""
    reading = project.reading.secondary() if project.raw else project.reading
    with contextlib.ExitStack() as closer:
        stored = closer.enter_context(open_volume(project.fragments))
        try:
            opened = closer.enter_context(open_volume(project.raw or project.affinities, reading))
            align(stored, opened, resample=True)  # answers given on a misplaced image would be wrong
        except InputError as error:
            raise InputError(f"{error} The page shows the image that --raw names.") from None
        info, layer = stored.info, make_layer(stored, opened, "image" if project.raw else None)
        size, block = info.voxel_size or (1.0, 1.0, 1.0), info.chunks or _BLOCK
        image = View(opened, info.replace(dtype=np.uint8), functools.partial(_grey, layer))
        stride = triple(max(round(2 * min(size) / each), 1) for each in size)
        steps = tuple(slice(None, None, step) for step in stride)
        coarse = View(
            stored,
            info.replace(shape=Tiling(info.box, stride).counts),
            lambda box: stored.read(box.scaled(stride).intersect(info.box))[steps],
        )
        coarse_block = Tiling(Box.of(block), stride).counts
        yield Voxels(cached(image, block), cached(stored, block), cached(coarse, coarse_block), stride, size)


def _grey(layer: Layer, box: Box) -> np.ndarray:
    values = layer.read(box)[0].reshape(-1, *box.shape).mean(axis=0, dtype=np.float32)
    low, high = layer.limits or (0, 1)
    return np.nan_to_num((values - low) * (255 / (high - low))).clip(0, 255)
