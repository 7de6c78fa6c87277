"""Samples of large inputs, which tell one that was rewritten with its files' sizes and times kept."""

import contextlib
import hashlib
import math
from collections.abc import Iterable, Iterator

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.geometry import Box, triple
from volnet.volumes import source
from volnet.volumes.cutting import piece_shape
from volnet.volumes.formats.slice_names import numbered_pictures
from volnet.volumes.volume import Volume

_SAMPLE_BYTES, _TOTAL_BYTES = 16 << 10, 32 << 20
_MOST_SAMPLES, _MOST_SLICES, _MOST_DOWNLOADS = 512, 32, 4
_GOLDEN = (math.sqrt(5) - 1) / 2


def volumes_of(recipe: Recipe) -> list[Volume]:
    return [each for each in recipe.inputs.values() if isinstance(each, Volume)]


def sampled(recipe: Recipe) -> Recipe:
    return recipe.with_values({"content of the inputs": sample_digest(volumes_of(recipe)) or None})


def sample_digest(inputs: Iterable[Volume]) -> str:
    """Empty where every input is known by all its voxels anyway."""
    digest, large = hashlib.sha256(), False
    for volume in inputs:
        stored = [each for each in volume.sources() if isinstance(each, source.StoredVolume)]
        if any(each.info.nbytes > source.DIGESTED_BYTES for each in stored):
            large = True
            for each in stored:
                if each.format.file_per_section:
                    digest.update(b"".join(_slice_middles(each)))
            for box in _sampled_boxes(volume, stored):
                with contextlib.suppress(InputError):  # the job will say so, if it needs these voxels
                    digest.update(volume.read(box).data)
    return digest.hexdigest()[:16] if large else ""


def _slice_middles(volume: source.StoredVolume) -> Iterator[bytes]:
    """A slice is slow to open as a picture, and quick as bytes."""
    paths = numbered_pictures(volume.stored_as)
    for path in paths[:: len(paths) // _MOST_SAMPLES + 1]:
        with path.open("rb", buffering=0) as file:
            file.seek(path.stat().st_size // 2)
            yield file.read(_SAMPLE_BYTES)


def _most_samples(volume: source.StoredVolume) -> int:
    if volume.stored_as.remote:
        return _MOST_DOWNLOADS
    return _MOST_SLICES if volume.format.file_per_section else _MOST_SAMPLES


def _sampled_boxes(volume: Volume, stored: list[source.StoredVolume]) -> Iterator[Box]:
    """Whole chunks, since they are decoded whole, at uneven steps from the first to the last."""
    info = volume.info
    voxel_bytes = max(each.info.voxel_bytes for each in (volume, *stored))
    grain = triple(np.minimum(info.chunks or 1, info.shape))
    shape = piece_shape(info.shape, voxel_bytes, grain, _SAMPLE_BYTES)
    # A sample of a cropped volume straddles the stored chunks.
    straddles = 1 if info.shape == stored[0].info.shape else 4
    decoded = max(math.prod(shape), *(math.prod(each.info.chunks or (1,)) for each in stored)) * voxel_bytes
    most = min(map(_most_samples, stored))
    grid = [-(-size // step) for size, step in zip(info.shape, shape, strict=True)]
    total = math.prod(grid)
    count = min(max(_TOTAL_BYTES // (decoded * straddles), 1), most, total)
    picked = {min(int((k + (0.5 + k * _GOLDEN) % 1) * total / count), total - 1) for k in range(count)}
    for index in sorted(picked | ({0, total - 1} if count > 2 else set())):
        start = triple(np.multiply(np.unravel_index(index, grid), shape))
        part = piece_shape(shape, voxel_bytes, (1, 1, 1), _TOTAL_BYTES)
        yield Box.of(part, start).intersect(info.box)
