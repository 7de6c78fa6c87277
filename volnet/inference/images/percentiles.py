"""Exact percentiles of a volume of any size, by radix selection.

Each float32 has a 32-bit key of the same order. One pass counts the keys' upper halves, and a second the
lower halves of those keys whose upper half holds a wanted rank.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from volnet.geometry import Box
from volnet.inference.images.statistics import read_finite, read_mask, tiles
from volnet.progress import Progress, Update
from volnet.volumes import Volume

_BINS = 1 << 16
_SIGN = np.uint32(1 << 31)


def percentiles(
    volume: Volume, box: Box, wanted: Sequence[float], mask: Volume | None, progress: Progress
) -> np.ndarray | None:
    """`(channel, percentile)`, interpolated as by NumPy. None if the mask leaves no voxel."""
    tiling = tiles(volume, box, 24)

    def keys() -> Iterator[tuple[int, np.ndarray]]:
        for index, tile in enumerate(tiling):
            if (inside := read_mask(mask, tile)).any():
                for channel, values in enumerate(read_finite(volume, tile)):
                    bits = values[inside].astype(np.float32).view(np.uint32)
                    yield channel, np.where(bits >= _SIGN, ~bits, bits | _SIGN)
            progress(Update("Measuring", index + 1, len(tiling), "blocks"))

    coarse = np.zeros((volume.info.channels or 1, _BINS), np.int64)
    for channel, some in keys():
        coarse[channel] += np.bincount(some >> 16, minlength=_BINS)
    if not (count := coarse[0].sum()):
        return None
    places = np.divide(wanted, 100) * (count - 1)
    ranks, running = np.r_[np.floor(places), np.ceil(places)], coarse.cumsum(1)
    upper = (running[:, None] <= ranks[:, None]).sum(2)
    fine = np.zeros((*upper.shape, _BINS), np.int64)
    for channel, some in keys():
        halves = some >> 16
        for counts, half in zip(fine[channel], upper[channel].tolist(), strict=True):
            counts += np.bincount(some[halves == half] % _BINS, minlength=_BINS)
    within = ranks - np.take_along_axis(running - coarse, upper, 1)
    found = (upper * _BINS + (fine.cumsum(2) <= within[..., None]).sum(2)).astype(np.uint32)
    below, above = np.split(
        np.where(found >= _SIGN, found ^ _SIGN, ~found).view(np.float32).astype(float), 2, 1
    )
    return below + (above - below) * (places % 1)
