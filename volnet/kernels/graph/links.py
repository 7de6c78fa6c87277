"""Connected components of voxels, given which neighbours are linked.

A byte for each voxel says whether it is linked to the voxel before it in z, in y and in x. Voxels linked
along x form a run, and the union-find works on runs, of which there are far fewer than voxels.
"""

from typing import Any

import numpy as np
from numba import types
from numba.extending import intrinsic

from volnet.kernels.graph.running import index_type, loop, parts, row_parts, run, step
from volnet.kernels.graph.sets import new_sets, number_sets, union

Z, Y, X = 1, 2, 4
OUTSIDE = 8  # the voxel gets label 0, and nothing links to it


@intrinsic
def _trailing_zeros(typing: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(types.boolean, False))

    return word(word), generate


@loop
def _compare(nearest: np.ndarray, cut: np.generic, links: np.ndarray, start: int, stop: int) -> None:
    z, y, x, out = nearest[0][start:stop], nearest[1][start:stop], nearest[2][start:stop], links[start:stop]
    for i in range(len(out)):
        out[i] = Z * (z[i] > cut) | Y * (y[i] > cut) | X * (x[i] > cut)


def links_above(nearest: np.ndarray, cut: float) -> np.ndarray:
    """Link the edges of a `(3, z, y, x)` array whose value is above `cut`."""
    links = np.empty(nearest.shape[1:], np.uint8)
    run(_compare, parts(links.size), nearest.reshape(3, -1), nearest.dtype.type(cut), links.reshape(-1))
    return links


def _confine(links: np.ndarray, mask: np.ndarray | None) -> None:
    """Remove the links that leave the volume or the mask."""
    for axis, bit in enumerate((Z, Y, X)):
        along = links.swapaxes(0, axis)
        along[0] &= ~np.uint8(bit)
        if mask is not None:
            along[1:] &= ~(~mask.swapaxes(0, axis)[:-1] * np.uint8(bit))
    if mask is not None:
        links[~mask] = OUTSIDE


@loop
def _count_runs(links: np.ndarray, start: int, stop: int) -> int:
    flat = links[start:stop]
    count = 0
    for i in range(len(flat)):
        count += (flat[i] & (X | OUTSIDE)) == 0
    return count


@loop
def _number_runs(links: np.ndarray, labels: np.ndarray, start: int, stop: int, count: int) -> None:
    flat, out = links[start:stop], labels[start:stop]
    for i in range(len(flat)):
        count += (flat[i] & (X | OUTSIDE)) == 0
        out[i] = count * (flat[i] < OUTSIDE)


@step
def _flag_needed(
    needed: np.ndarray, own: np.ndarray, left: np.ndarray, above: np.ndarray, opposite: np.ndarray, bit: int
) -> None:
    """Flag the links along `bit` that close no square, whose other three links join the same voxels."""
    for i in range(len(needed)):
        sides = own[i] & opposite[i]  # shifted below, so that its X or Y lies on `bit`
        if bit == Z:
            needed[i] = own[i] & ~(left[i] & (sides >> 2) | above[i] & (sides >> 1)) & Z
        else:
            needed[i] = own[i] & ~(left[i] & (sides >> 1)) & Y


@loop
def _join(
    links: np.ndarray,
    labels: np.ndarray,
    parent: np.ndarray,
    width: int,
    bit: int,
    back: int,
    start: int,
    stop: int,
    needed: np.ndarray,
    words: np.ndarray,
) -> None:
    """Join the runs of the voxels `start` to `stop` to those `back` before them, where `bit` links them.

    Few links join anything new. A vector loop flags those in `needed`, and `words` skips 8 flags at a time.
    """
    for first in range(start, stop, len(needed)):
        count = min(len(needed), stop - first)
        left, above, opposite = links[first - 1 :], links[first - width :], links[first - back :]
        _flag_needed(needed[:count], links[first:], left, above, opposite, bit)
        for i in range(count, len(needed)):
            needed[i] = 0
        for word in range(len(words)):
            flags = words[word]
            while flags:
                voxel = first + 8 * word + (_trailing_zeros(flags) >> 3)  # type: ignore[call-arg]
                union(parent, np.int64(labels[voxel]), np.int64(labels[voxel - back]))
                flags &= flags - 1


@loop
def _look_up(table: np.ndarray, labels: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    source, target = labels[start:stop], out[start:stop]
    for i in range(len(source)):
        target[i] = table[np.uint64(source[i])]


def look_up(table: np.ndarray, labels: np.ndarray, *, in_place: bool = False) -> np.ndarray:
    """`table[labels]`, in the labels' type."""
    out = labels if in_place else np.empty_like(labels)
    run(
        _look_up,
        parts(labels.size),
        table.astype(labels.dtype, copy=False),
        labels.reshape(-1),
        out.reshape(-1),
    )
    return out


@loop
def _compact(flat: np.ndarray, numbers: np.ndarray) -> None:
    count = 0
    for i in range(len(flat)):
        old = np.uint64(flat[i])
        if numbers[old] == 0 and old != 0:
            count += 1
            numbers[old] = count
        flat[i] = numbers[old]


def compacted(labels: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Small ids with gaps, numbered afresh from 1 in scan order, with 0 kept and 0 outside the mask."""
    fresh = labels.copy() if mask is None else np.multiply(labels, mask, order="C")
    _compact(fresh.reshape(-1), np.zeros(int(fresh.max()) + 1, fresh.dtype))
    return fresh


def label_links(links: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """The components, numbered from 1 in scan order, with 0 outside the mask. `links` is changed."""
    _confine(links, mask)
    _, height, width = links.shape
    flat, labels = links.reshape(-1), np.empty(links.size, index_type(links.size))
    spans = [(start * width, stop * width) for start, stop in row_parts(links.shape)]
    counts = np.cumsum([0, *run(_count_runs, spans, flat)]).tolist()
    run(_number_runs, [(*span, before) for span, before in zip(spans, counts, strict=False)], flat, labels)
    parent = new_sets(counts[-1] + 1)

    def join(start: int, stop: int, seam: bool) -> None:
        words = np.empty(256, np.int64)
        for bit, back in ((Y, width), (Z, height * width)):
            span = (max(start, back), min(start + back, stop)) if seam else (start + back, stop)
            _join(flat, labels, parent, width, bit, back, *span, words.view(np.uint8), words)

    # Each thread touches only the runs of its own rows. The links that reach before them are left to one.
    run(join, [(*span, False) for span in spans])
    for span in spans[1:]:
        join(*span, True)
    return look_up(number_sets(parent, first=1), labels, in_place=True).reshape(links.shape)
