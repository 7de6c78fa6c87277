"""Sums over the voxels of each object, taken run by run. A run is a stretch of one id along x.

Every sum is of integers, so no total depends on the order or on the blocks. Real intensities are cut into
digits at fixed places for that, as in Demmel and Nguyen's reproducible summation.
"""

import math
from typing import Any

import numpy as np

from volnet.kernels.graph.running import loop, step

# The columns of a table. SUMS are of z, y and x, and PRODUCTS of the axes in PAIRS. STOP is past the box.
ID, COUNT, PAIRED, SUMS, PRODUCTS, START, STOP, COLUMNS = 0, 1, 2, 3, 6, 12, 15, 18
PAIRS = ((0, 0), (0, 1), (0, 2), (1, 1), (1, 2), (2, 2))
# A sum of intensities is a place p, and then the sums of the digits at the places p, p - 1 and p - 2.
DIGIT_BITS, DIGITS, LOWEST_PLACE = 24, 3, -40


@step
def _slot_of(slots: np.ndarray, table: np.ndarray, id: int) -> int:
    """`slots` is a hash table of the objects' rows in `table`, plus 1. Its size is a power of two."""
    last = len(slots) - 1
    slot = np.int64((np.uint64(id) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(40)) & last
    while slots[slot] and table[slots[slot] - 1, ID] != id:
        slot = (slot + 1) & last
    return slot  # type: ignore[return-value]


@step
def _weigh_pairs(
    labels: np.ndarray, z: int, y: int, x0: int, offsets: np.ndarray, weights: np.ndarray, paired: np.ndarray
) -> None:
    """For the voxels of a row from `x0` on, the summed weights of the offsets that lead to the same id."""
    depth, height, width = labels.shape
    for x in range(len(paired)):
        paired[x] = 0
    for k in range(len(offsets)):
        dz, dy, dx = offsets[k, 0], offsets[k, 1], offsets[k, 2]
        first, stop = max(x0, -dx), min(x0 + len(paired), width - dx)
        if z + dz < depth and 0 <= y + dy < height and first < stop:
            here, there = labels[z, y, first:], labels[z + dz, y + dy, first + dx :]
            sums, weight = paired[first - x0 :], weights[k]
            for x in range(stop - first):
                sums[x] += weight if here[x] == there[x] else np.uint16(0)


@step
def _add_run(sums: np.ndarray, z: int, y: int, x: int, length: Any, paired: Any) -> None:
    steps = length * (length - 1) // 2
    xs = length * x + steps
    sums[COUNT] += length
    sums[PAIRED] += paired
    sums[SUMS] += length * z
    sums[SUMS + 1] += length * y
    sums[SUMS + 2] += xs
    sums[PRODUCTS] += length * z * z
    sums[PRODUCTS + 1] += length * z * y
    sums[PRODUCTS + 2] += z * xs
    sums[PRODUCTS + 3] += length * y * y
    sums[PRODUCTS + 4] += y * xs
    sums[PRODUCTS + 5] += x * (xs + steps) + steps * (2 * length - 1) // 3
    sums[START + 1], sums[START + 2] = min(sums[START + 1], y), min(sums[START + 2], x)
    sums[STOP], sums[STOP + 1] = z + 1, max(sums[STOP + 1], y + 1)
    sums[STOP + 2] = max(sums[STOP + 2], x + length)


@loop
def add_rows(
    labels: np.ndarray,
    own: np.ndarray,
    offsets: np.ndarray,
    weights: np.ndarray,
    paired: np.ndarray,
    slots: np.ndarray,
    table: np.ndarray,
    runs: np.ndarray,
    objects: int,
    row: int,
    stop: int,
) -> tuple[int, int, int]:
    """Add the rows of the box with the corners `own` to a table of zeros, until it or `runs` might overflow.

    A run is noted as its object's row in the table, its flat index in the box, and its length. Returns how
    many objects and runs there are, and the next row.
    """
    height, x0, width, count = own[1, 1] - own[0, 1], own[0, 2], len(paired), 0
    while row < stop and objects + width <= len(table) and count + width <= len(runs):
        z, y = own[0, 0] + row // height, own[0, 1] + row % height
        ids, bits = labels[z, y, x0:], labels.dtype.type(0)
        for x in range(width):
            bits |= ids[x]
        if bits:
            _weigh_pairs(labels, z, y, x0, offsets, weights, paired)
        end = np.uint64(0 if bits else width)  # an unsigned index needs no test for being negative
        while end < np.uint64(width):
            start, id, total = np.int64(end), ids[end], np.int64(0)
            while end < np.uint64(width) and ids[end] == id:
                total += np.int64(paired[end])
                end += np.uint64(1)
            if id:
                slot, length = _slot_of(slots, table, np.int64(id)), np.int64(end) - start
                if not slots[slot]:
                    table[objects, ID], table[objects, START] = np.int64(id), z
                    table[objects, START + 1], table[objects, START + 2] = y, x0 + start
                    slots[slot] = objects = objects + 1
                _add_run(table[slots[slot] - 1], z, y, x0 + start, length, total)
                runs[count, 0], runs[count, 1], runs[count, 2] = slots[slot] - 1, row * width + start, length
                count += 1
        row += 1
    return objects, count, row


@loop
def add_small_integers(image: np.ndarray, runs: np.ndarray, extremes: np.ndarray, digits: np.ndarray) -> None:
    """Add the runs of a flat image whose values are one digit each."""
    for i in range(len(runs)):
        at, values = runs[i, 0], image[runs[i, 1] :]
        low, high, total = values[0], values[0], 0
        for x in range(runs[i, 2]):
            low, high, total = min(low, values[x]), max(high, values[x]), total + values[x]
        extremes[at, 0], extremes[at, 1] = min(extremes[at, 0], low), max(extremes[at, 1], high)
        digits[at, 0] = 0
        digits[at, 1] += total


@loop
def add_reals(image: np.ndarray, runs: np.ndarray, extremes: np.ndarray, digits: np.ndarray) -> None:
    """Add the runs of a flat image. One NaN makes both extremes NaN, and no infinite value is summed."""
    for i in range(len(runs)):
        at, values = runs[i, 0], image[runs[i, 1] :]
        low, high = extremes[at, 0], extremes[at, 1]
        for x in range(runs[i, 2]):
            value = np.float64(values[x])
            low = value if value < low or value != value else low
            high = value if value > high or value != value else high
        extremes[at, 0], extremes[at, 1] = low, high
        largest = max(abs(low), abs(high))
        if not 0 < largest < np.inf:
            continue
        place = max((math.frexp(largest)[1] - 1) // DIGIT_BITS, LOWEST_PLACE)
        for _ in range(min(place - digits[at, 0], DIGITS)):
            digits[at, 1], digits[at, 2], digits[at, 3] = 0, digits[at, 1], digits[at, 2]
        digits[at, 0], scale = place, math.ldexp(1.0, -DIGIT_BITS * place)
        first = second = third = np.int64(0)
        for x in range(runs[i, 2]):
            rest = np.float64(values[x]) * scale
            first += np.int32(rest)
            rest = (rest - np.int32(rest)) * 2.0**DIGIT_BITS
            second += np.int32(rest)
            third += np.int32((rest - np.int32(rest)) * 2.0**DIGIT_BITS)
        digits[at, 1] += first
        digits[at, 2] += second
        digits[at, 3] += third
