"""Connected components of voxels, over the edges above a threshold.

Three bits for each voxel say whether it is linked to the voxel before it in z, in y and in x. Voxels linked
along x form a run, and the union-find works on runs, of which there are far fewer than voxels. A set's root
is its first run, so one pass numbers the sets in scan order.
"""

import numpy as np

from volnet.kernels.graph.bits import count_bits, low_bits, lowest_bit, pack_above
from volnet.kernels.graph.indices import index_type
from volnet.kernels.graph.running import at, loop, parts, row_parts, run, step

# The rows of a table of words. INSIDE flags the mask, and FIRST the first voxel of each run.
# BEFORE counts the runs that start in earlier words.
Z, Y, X, INSIDE, FIRST, BEFORE = range(6)


@step
def _back(words: np.ndarray, word: int, distance: int) -> int:
    """The flags of the voxels `distance` before those of a word. Before the volume they mean nothing."""
    source, shift = word - (distance >> 6), distance & 63
    earlier = at(words[at(max(source - 1, 0))]) >> at(1) >> at(63 - shift)
    return words[at(max(source, 0))] << shift | np.int64(earlier)


@step
def _between(word: int, start: int, stop: int) -> int:
    """Flags for the voxels from `start` to `stop`, in a word that they reach into."""
    return (-1 << max(start - 64 * word, 0)) & low_bits(stop - 64 * word)


@loop
def _find_runs(table: np.ndarray, size: int, area: int, width: int, masked: bool) -> int:
    """Remove the links that leave the volume or the mask, and count the runs."""
    inside = table[INSIDE]
    lengths = size, area, width, 1
    for axis in (Z, Y, X):
        links, period, stride = table[axis], lengths[axis], lengths[axis + 1]
        for start in range(0, size, period):
            for word in range(start >> 6, (start + stride + 63) >> 6):
                links[at(word)] &= ~_between(word, start, start + stride)
        for word in range(len(links) * masked):
            links[word] &= inside[word] & _back(inside, word, stride)
    count = 0
    for word in range(len(inside)):
        table[FIRST, word], table[BEFORE, word] = inside[word] & ~table[X, word], count
        count += count_bits(table[FIRST, word])
    return count


@step
def _run_at(table: np.ndarray, voxel: int) -> int:
    word = at(voxel >> 6)
    return table[BEFORE, word] + count_bits(table[FIRST, word] << (~voxel & 63))


@step
def _union(parent: np.ndarray, one: int, other: int) -> None:
    a, b = parent[at(parent[at(one)])], parent[at(parent[at(other)])]
    while (parent[at(a)] != a) | (parent[at(b)] != b):  # seldom, after those two steps
        parent[at(a)], parent[at(b)] = parent[at(parent[at(a)])], parent[at(parent[at(b)])]
        a, b = parent[at(a)], parent[at(b)]
    parent[at(a)] = parent[at(b)] = parent[at(one)] = parent[at(other)] = min(a, b)


@loop
def _join(
    table: np.ndarray, parent: np.ndarray, area: int, width: int, start: int, stop: int, seam: bool
) -> None:
    """Join the runs of these voxels to each other or, for the `seam`, to those before them.

    A link that closes a square, whose other three links come earlier, joins nothing new. Most are such.
    """
    z, y, x = table[Z], table[Y], table[X]
    if not seam:
        for own in range(_run_at(table, start - 1) + 1 if start else 0, _run_at(table, stop - 1) + 1):
            parent[at(own)] = own
    for axis in (Y, Z):
        links, back = table[axis], width if axis == Y else area
        first, last = (start, min(start + back, stop)) if seam else (start + back, stop)
        for word in range(first >> 6, (last + 63) >> 6):
            closing = _back(links, word, np.int64(1)) & x[word] & _back(x, word, back)
            if axis == Z:
                closing |= _back(z, word, width) & y[word] & _back(y, word, back)
            needed = links[word] & ~closing & _between(word, first, last)
            while needed:
                voxel = 64 * word + lowest_bit(needed)
                _union(parent, _run_at(table, voxel), _run_at(table, voxel - back))
                needed &= needed - 1


@loop
def _number(parent: np.ndarray) -> None:
    """Replace each run's parent, which has been replaced before it, by the number of its set."""
    count = 0
    for own in range(1, len(parent)):
        above = parent[at(own)]
        count += above == own
        parent[at(own)] = count
        parent[at(own)] = parent[at(above)]


@loop
def _paint(table: np.ndarray, numbers: np.ndarray, labels: np.ndarray, start: int, stop: int) -> None:
    for word in range(start, stop):
        firsts, own = table[FIRST, word], table[BEFORE, word]
        for voxel in range(64 * word, 64 * word + 64):
            own += firsts & 1
            firsts >>= 1
            labels[at(voxel)] = numbers[at(own)]


def label_above(nearest: np.ndarray, cut: float, mask: np.ndarray | None) -> np.ndarray:
    """The components of `(3, z, y, x)` edges, numbered from 1 in scan order, with 0 outside the mask."""
    shape = depth, height, width = nearest.shape[1:]
    size, area = depth * height * width, height * width
    table = np.zeros((6, words := -(-size // 64)), np.int64)
    for axis in (Z, Y, X):
        pack_above(nearest[axis], cut, table[axis])
    if mask is None:
        table[INSIDE] = -1
        table[INSIDE, -1:].view(np.uint64)[:] >>= -size % 64
    else:
        pack_above(mask.view(np.uint8), 0, table[INSIDE])
    parent = np.empty(_find_runs(table, size, area, width, mask is not None) + 1, index_type(size))
    # Each thread touches only the runs of its own rows. The links that reach before them are left to one.
    spans = [(start * width, stop * width) for start, stop in row_parts(shape)]
    run(_join, [(*span, False) for span in spans], table, parent, area, width)
    for span in spans[1:]:
        _join(table, parent, area, width, *span, True)
    _number(parent)
    labels = np.empty(64 * words, parent.dtype)
    run(_paint, parts(words, 64), table, parent, labels)
    labels = labels[:size].reshape(shape)
    return labels if mask is None else np.multiply(labels, mask, out=labels)
