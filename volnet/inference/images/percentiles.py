"""Exact percentiles of a volume of any size, by radix selection.

Each float32 has a 32-bit key of the same order. One pass counts the keys' upper halves, and a second the
lower halves of those keys whose upper half holds a wanted rank.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from volnet.geometry import Box
from volnet.inference.images.statistics import in_parts, read_finite, read_mask, tiles
from volnet.jobs.sharing import Arrays
from volnet.progress import Progress
from volnet.volumes import Volume

_BINS = 1 << 16
_SIGN = np.uint32(1 << 31)


def percentiles(
    volume: Volume, box: Box, wanted: Sequence[float], mask: Volume | None, progress: Progress
) -> np.ndarray | None:
    """`(channel, percentile)`, interpolated as by NumPy. None if the mask leaves no voxel."""
    tiling, channels = tiles(volume, box, 24), volume.info.channels or 1

    def keys(boxes: Iterator[Box]) -> Iterator[tuple[int, np.ndarray]]:
        for tile in boxes:
            if (inside := read_mask(mask, tile)).any():
                for channel, values in enumerate(read_finite(volume, tile)):
                    bits = values[inside].astype(np.float32).view(np.uint32)
                    yield channel, np.where(bits >= _SIGN, ~bits, bits | _SIGN)

    def summed(count: Callable[[Iterator[Box]], Arrays]) -> np.ndarray:
        return functools.reduce(np.add, (found["counts"] for found in in_parts(tiling, progress, count)))

    def count_upper(boxes: Iterator[Box]) -> Arrays:
        counts = np.zeros((channels, _BINS), np.int64)
        for channel, some in keys(boxes):
            counts[channel] += np.bincount(some >> 16, minlength=_BINS)
        return {"counts": counts}

    def count_lower(boxes: Iterator[Box]) -> Arrays:
        counts = np.zeros((*upper.shape, _BINS), np.int64)
        for channel, some in keys(boxes):
            halves = some >> 16
            for own, half in zip(counts[channel], upper[channel].tolist(), strict=True):
                own += np.bincount(some[halves == half] % _BINS, minlength=_BINS)
        return {"counts": counts}

    coarse = summed(count_upper)
    if not (count := coarse[0].sum()):
        return None
    places = np.divide(wanted, 100) * (count - 1)
    ranks, running = np.r_[np.floor(places), np.ceil(places)], coarse.cumsum(1)
    upper = (running[:, None] <= ranks[:, None]).sum(2)
    fine = summed(count_lower)
    within = ranks - np.take_along_axis(running - coarse, upper, 1)
    found = (upper * _BINS + (fine.cumsum(2) <= within[..., None]).sum(2)).astype(np.uint32)
    below, above = np.split(
        np.where(found >= _SIGN, found ^ _SIGN, ~found).view(np.float32).astype(float), 2, 1
    )
    return below + (above - below) * (places % 1)
