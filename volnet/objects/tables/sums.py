"""The exact sums that a block holds of each object, and their totals over all blocks.

A part's "sums" are a row of the kernel's table, with its box in voxels of the volume, and its moments counted
from the first corner of that box. "extremes" and "digits" have a row for each channel of the image.
"""

from collections.abc import Iterator

import numpy as np

from volnet.geometry import Box, Triple
from volnet.kernels.graph.running import row_parts, run
from volnet.kernels.tables import runs as kernels
from volnet.kernels.tables.runs import COUNT, DIGITS, ID, PAIRS, PRODUCTS, START, STOP, SUMS
from volnet.objects.parts import Parts
from volnet.objects.tables.surface import Crofton

_MOST_OBJECTS, _MOST_RUNS = 1 << 18, 1 << 14  # in one table, and before their intensities are added


def boxes_of(block: Box, whole: Box, reach: Triple) -> tuple[Box, Box]:
    """The voxels that a block counts, and those that it reads to see their partners.

    Counting starts a little into the block, so that all context lies behind it. Then fewer chunks are read.

        block   |-------|
        counts     |-------|
        reads   |-------------|
    """
    back = (0, *reach[1:])  # no offset leads to an earlier section
    own = block.shift(back).grow(np.where(np.equal(block.start, 0), back, 0), 0).intersect(whole)
    return own, own.grow(back, reach).intersect(whole)


def block_parts(labels: np.ndarray, image: np.ndarray, around: Box, own: Box, surface: Crofton) -> Parts:
    """`labels` fill the box `around`, and a `(c, z, y, x)` image, perhaps of no channels, the box `own`."""
    ids, inside = labels.view(f"u{labels.itemsize}"), own.relative_to(around)
    exact = {"float16": np.float32, "bool": np.uint8}.get(image.dtype.name, image.dtype)
    channels = image.astype(exact, copy=False).reshape(len(image), own.size)
    calls = row_parts(own.shape) if own.size else [(0, 0)]
    found = run(lambda *rows: list(_tables(ids, channels, inside, surface, *rows)), calls)
    sums, extremes, digits = map(np.concatenate, zip(*(each for part in found for each in part), strict=True))
    _count_from(sums, sums[:, START:STOP])
    sums[:, START:] += np.tile(around.start, 2)
    stored = sums[:, ID].astype(labels.dtype).astype(np.uint64 if labels.dtype == np.uint64 else np.int64)
    return Parts(stored, {"sums": sums, "extremes": extremes, "digits": digits})


def _tables(
    ids: np.ndarray, channels: np.ndarray, own: Box, surface: Crofton, row: int, stop: int
) -> Iterator[tuple[np.ndarray, np.ndarray, np.ndarray]]:
    """For these rows of a box. A new table starts whenever one is full."""
    width = own.shape[2]
    capacity, paired = min((stop - row) * width, _MOST_OBJECTS) + width, np.empty(width, np.uint16)
    runs, corners = np.empty((_MOST_RUNS + width, 3), np.int64), np.array([own.start, own.stop])
    is_small = channels.dtype.kind != "f" and channels.itemsize <= 2
    add = kernels.add_small_integers if is_small else kernels.add_reals
    while True:
        slots, objects = np.zeros(2 << capacity.bit_length(), np.int32), 0
        table = np.zeros((capacity, kernels.COLUMNS), np.int64)
        extremes = np.empty((len(channels), capacity, 2))
        digits = np.empty((len(channels), capacity, 1 + DIGITS), np.int64)
        while row < stop and objects + width <= capacity:
            known, work = objects, (surface.offsets, surface.weights, paired, slots, table, runs)
            objects, count, row = kernels.add_rows(ids, corners, *work, objects, row, stop)
            extremes[:, known:objects] = np.inf, -np.inf
            digits[:, known:objects] = kernels.LOWEST_PLACE, *[0] * DIGITS
            for channel, *sums in zip(channels, extremes, digits, strict=True):
                add(channel, runs[:count], *sums)
        yield table[:objects], extremes[:, :objects].swapaxes(0, 1), digits[:, :objects].swapaxes(0, 1)
        if row == stop:
            return


def _count_from(sums: np.ndarray, origin: np.ndarray) -> None:
    """Move the origin of the moments by so many voxels."""
    before = sums[:, SUMS:PRODUCTS].copy()
    sums[:, SUMS:PRODUCTS] -= sums[:, [COUNT]] * origin
    for column, (a, b) in enumerate(PAIRS, PRODUCTS):
        sums[:, column] -= origin[:, a] * sums[:, SUMS + b] + origin[:, b] * before[:, a]


def totals(parts: Parts) -> Parts:
    """One part for each object, from sorted parts. Sums that 64 bits may not hold are Python's integers."""
    firsts, sums = parts.firsts, parts.arrays["sums"]
    if len(firsts) == len(parts.ids):
        return parts
    owner = np.repeat(np.arange(len(firsts)), np.diff(firsts, append=len(sums)))
    start, stop = (
        np.minimum.reduceat(sums[:, START:STOP], firsts),
        np.maximum.reduceat(sums[:, STOP:], firsts),
    )
    largest = np.add.reduceat(sums[:, COUNT], firsts) * np.maximum((stop - start).max(axis=1), 256.0) ** 2
    sums = sums.astype(object if largest.max() > 2**62 else np.int64)
    _count_from(sums, start[owner] - sums[:, START:STOP])
    sums = np.add.reduceat(sums, firsts)
    sums[:, START:STOP], sums[:, STOP:] = start, stop

    low, high = np.moveaxis(parts.arrays["extremes"], -1, 0)
    extremes = np.stack([np.minimum.reduceat(low, firsts), np.maximum.reduceat(high, firsts)], axis=-1)
    places, digits = np.split(parts.arrays["digits"], [1], axis=-1)
    highest = np.maximum.reduceat(places, firsts)
    moved = np.arange(DIGITS) - (highest[owner] - places)
    digits = np.add.reduceat(np.take_along_axis(digits, moved.clip(0), -1) * (moved >= 0), firsts)
    arrays = {"sums": sums, "extremes": extremes, "digits": np.concatenate([highest, digits], axis=-1)}
    return Parts(parts.ids[firsts], arrays)
