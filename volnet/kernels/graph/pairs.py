"""Tables of integer statistics for pairs of ids: the overlaps of two labellings, and the contacts in one.

Each thread fills a hash table of its own. The statistics are sums, minima and maxima of integers, so the
combined table does not depend on how the volume was divided.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from volnet.geometry import Box
from volnet.kernels.graph.bits import low_bits, lowest_bit, word_above
from volnet.kernels.graph.running import at, loop, parts, row_parts, run, step

# The columns of a table. MARK is combined by its maximum, and a COUNT of 0 means a free row.
A, B, COUNT, MARK, TOTAL = range(5)
POSITION_BITS = 54
_LAST_POSITION = 2**POSITION_BITS - 1
_TABLE_CAPACITY = 20_000  # pairs
_PIECE, _STRIP = 512, 2**15  # voxels


@step
def scramble(a: int, b: int, size: int) -> int:
    """A pair's home in a hash table whose size is a power of two."""
    mixed = at(a) * at(0x9E3779B97F4A7C15) + at(b) * at(0xD6E8FEB86659FD93)
    return np.int64(mixed >> at(63 - lowest_bit(size)) >> at(1))  # type: ignore[return-value]


@step
def _row_of(table: np.ndarray, a: int, b: int) -> int:
    row = at(scramble(a, b, len(table)))
    while (table[row, A] != a) | (table[row, B] != b) and table[row, COUNT] != 0:
        row = (row + at(1)) & at(len(table) - 1)
    return row


@step
def _add_at(table: np.ndarray, row: int, a: int, b: int, count: int, mark: int, total: int) -> None:
    table[row, A], table[row, B] = a, b
    table[row, COUNT] += count
    table[row, MARK] = max(table[row, MARK], mark)
    table[row, TOTAL] += total


@step
def _add(table: np.ndarray, a: int, b: int, count: int, mark: int, total: int) -> int:
    """Add to a pair's statistics. Returns 1 if the pair is new."""
    row = _row_of(table, a, b)
    new = table[row, COUNT] == 0
    if new:  # it takes its home from an older pair, which a scan is less likely to meet again
        home = at(scramble(a, b, len(table)))
        for column in range(5):
            table[row, column], table[home, column] = table[home, column], 0
        row = home
    _add_at(table, row, a, b, count, mark, total)
    return 1 if new else 0


@loop
def _add_rows(table: np.ndarray, rows: np.ndarray) -> None:
    for i in range(len(rows)):
        _add(table, rows[i, A], rows[i, B], rows[i, COUNT], rows[i, MARK], rows[i, TOTAL])


def _new_table(capacity: int) -> np.ndarray:
    """A hash table that `capacity` pairs fill by half at most."""
    return np.zeros((1 << (2 * capacity).bit_length(), 5), np.int64)


def _fill(kernel: Callable[..., int], arguments: tuple[Any, ...], stride: int, start: int, stop: int) -> Any:
    """Run a kernel, which stops when its table might not take `stride` more pairs, until it is through.

    Each table is small enough for the cache. The volume is scanned in order, so few pairs are in several.
    """
    found = []
    while start < stop:
        table = _new_table(stride + min((stop - start) * stride // 64, _TABLE_CAPACITY))
        start = kernel(*arguments, table, len(table) // 2 - stride, start, stop)
        found.append(table.compress(table[:, COUNT] != 0, axis=0))
    return combine(np.concatenate(found))


def combine(rows: np.ndarray, *, in_runs: bool = False) -> np.ndarray:
    """One row for each pair, in rising order of the pairs. Rows `in_runs` of that order sort faster."""
    if not len(rows):
        return rows
    a, b = rows[:, A], rows[:, B]
    if 0 <= np.bitwise_or.reduce(a | b) < 2**31:
        order = np.argsort(np.left_shift(a, 32, dtype=np.int64) | b, kind="stable" if in_runs else None)
    else:
        order = np.lexsort((b, a))
    combined = np.zeros(rows.shape, rows.dtype)
    return combined[: _pool_sorted(rows, order, combined)]


@loop
def _pool_sorted(rows: np.ndarray, order: np.ndarray, out: np.ndarray) -> int:
    last = -1
    for i in order:
        if last < 0 or out[last, A] != rows[i, A] or out[last, B] != rows[i, B]:
            last += 1
        _add_at(out, last, rows[i, A], rows[i, B], rows[i, COUNT], rows[i, MARK], rows[i, TOTAL])
    return last + 1


def marked_position(marks: np.ndarray) -> np.ndarray:
    """The flat index of the voxel that each mark names."""
    return _LAST_POSITION - (marks & _LAST_POSITION)


def remarked(marks: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """The same marks, naming the voxels of these flat indices. A mark of 0 names none, and stays."""
    return np.where(marks > 0, (marks | _LAST_POSITION) - positions, 0)


@loop
def _count_overlaps(
    a: np.ndarray,
    b: np.ndarray,
    outside: bool,
    ends: np.ndarray,
    table: np.ndarray,
    capacity: int,
    start: int,
    stop: int,
) -> int:
    """`start` and `stop` count pieces. A vector loop flags the `ends` of each one's runs."""
    for piece in range(start, stop):
        if capacity < 0:
            return piece
        first = begun = piece * _PIECE
        count = min(_PIECE, len(a) - first)
        for i in range(count - 1):
            here, after = at(first + i), at(first + i + 1)
            ends[i] = (a[here] != a[after]) | (b[here] != b[after])
        ends[at(count - 1)] = 1
        for word in range(0, count, 64):
            flags = word_above(ends, word, 0) & low_bits(count - word)
            while flags:
                end = first + word + lowest_bit(flags) + 1
                flags &= flags - 1
                one, other = np.int64(a[at(begun)]), np.int64(b[at(begun)])
                if one != 0 or (outside and other != 0):
                    capacity -= _add(table, one, other, end - begun, _LAST_POSITION - begun, np.int64(0))
                begun = end
    return stop


def overlaps(a: np.ndarray, b: np.ndarray, *, outside: bool = False) -> np.ndarray:
    """For each pair of ids at one voxel, but where `a` is 0: the voxels' COUNT, and a MARK of the first.

    With `outside`, only the voxels where both are 0 are left out.
    """
    calls = [
        ((a.reshape(-1), b.reshape(-1), outside, np.zeros(_PIECE, np.uint8)), _PIECE, *part)
        for part in parts(-(-a.size // _PIECE), _PIECE)
    ]
    return combine(np.concatenate(run(_fill, calls, _count_overlaps)), in_runs=True)


@step
def _paired_rows(
    labels: np.ndarray, offset: np.ndarray, own: np.ndarray, row: int
) -> tuple[int, int, int, int]:
    """For a row of edges: the row that they lead to, where they start and arrive in x, and their number."""
    depth, height, width = labels.shape
    z, y = divmod(row, height)
    owned = own[0, 0] <= z < own[1, 0] and own[0, 1] <= y < own[1, 1]
    z, y = z + offset[0], y + offset[1]
    start, stop = max(-offset[2], own[0, 2]), min(width - offset[2], own[1, 2])
    count = max(stop - start, 0) if owned and 0 <= z < depth and 0 <= y < height else 0
    return z * height + y, start, start + offset[2], count


def _corners(labels: np.ndarray, own: Box | None) -> np.ndarray:
    box = own or Box.of(labels.shape)
    return np.array([box.start, box.stop])


@loop
def _sum_contacts(
    labels: np.ndarray,
    levels: np.ndarray,
    offsets: np.ndarray,
    own: np.ndarray,
    differing: np.ndarray,
    table: np.ndarray,
    capacity: int,
    start: int,
    stop: int,
) -> int:
    """Rows are visited in strips through all sections, so that the pairs of the section before are cached."""
    depth, height, width = labels.shape
    flat, tall = labels.reshape(-1), _STRIP // width + 1
    for turn in range(start, stop):
        if capacity < 0:
            return turn
        top = turn // (tall * depth) * tall
        z, y = divmod(turn - top * depth, min(tall, height - top))
        row = z * height + top + y
        for channel in range(len(offsets)):
            other, here, there, count = _paired_rows(labels, offsets[channel], own, row)
            ours, theirs = row * width + here, other * width + there
            for x in range(count):
                a, b = flat[at(ours + x)], flat[at(theirs + x)]
                differing[x] = (a != b) & (a != 0) & (b != 0)
            for first in range(0, count, 64):
                flags = word_above(differing, first, 0) & low_bits(count - first)
                while flags:
                    x = first + lowest_bit(flags)
                    flags &= flags - 1
                    a, b = np.int64(flat[at(ours + x)]), np.int64(flat[at(theirs + x)])
                    level = np.int64(levels[channel, at(ours + x)])
                    mark = (level + 1) << POSITION_BITS | (_LAST_POSITION - ours - x) if channel < 3 else 0
                    capacity -= _add(table, min(a, b), max(a, b), np.int64(1), mark, level)
    return stop


def contacts(
    labels: np.ndarray, levels: np.ndarray, offsets: np.ndarray, own: Box | None = None
) -> np.ndarray:
    """For each pair of segments that edges join: the edges' COUNT, and the TOTAL of their levels.

    The first three channels are those between touching voxels. MARK names the strongest of their edges,
    and is 0 for a pair that does not touch. With `own`, only the edges that start in that box count.
    """
    width, arguments = (
        labels.shape[2],
        (labels, levels.reshape(len(levels), -1), offsets, _corners(labels, own)),
    )
    calls = [
        ((*arguments, np.zeros(width + 64, np.uint8)), len(offsets) * width, *part)
        for part in row_parts(labels.shape)
    ]
    return combine(np.concatenate(run(_fill, calls, _sum_contacts)), in_runs=True)


@loop
def _bin_contacts(
    labels: np.ndarray,
    levels: np.ndarray,
    offsets: np.ndarray,
    own: np.ndarray,
    table: np.ndarray,
    bins: np.ndarray,
) -> None:
    depth, height, width = labels.shape
    flat = labels.reshape(-1)
    for row in range(depth * height):
        for channel in range(len(offsets)):
            other, here, there, count = _paired_rows(labels, offsets[channel], own, row)
            for x in range(count):
                a, b = np.int64(flat[row * width + here + x]), np.int64(flat[other * width + there + x])
                if a != b and a != 0 and b != 0:
                    pair = table[_row_of(table, min(a, b), max(a, b)), TOTAL]
                    bins[pair, levels[channel, row * width + here + x]] += 1


def contact_histograms(
    labels: np.ndarray, levels: np.ndarray, offsets: np.ndarray, rows: np.ndarray, own: Box | None = None
) -> np.ndarray:
    """For each of the `rows` from `contacts`, how many of its edges have each of the 256 levels."""
    numbered = rows.copy()
    numbered[:, TOTAL] = np.arange(len(rows))
    table, bins = _new_table(len(rows)), np.zeros((len(rows), 256), np.uint32)
    _add_rows(table, numbered)
    _bin_contacts(labels, levels.reshape(len(levels), -1), offsets, _corners(labels, own), table, bins)
    return bins
