"""Connected components of voxels, given which neighbours are linked.

A byte for each voxel says whether it is linked to the voxel before it in z, in y and in x. Voxels linked
along x form a run, and the union-find works on runs, of which there are far fewer than voxels.
"""

import numpy as np

from volnet.kernels.graph.running import index_type, loop, parts, row_parts, run, step
from volnet.kernels.graph.sets import new_sets, number_sets, union

Z, Y, X = 1, 2, 4
OUTSIDE = 8  # the voxel gets label 0, and nothing links to it


@loop
def _compare(nearest: np.ndarray, cut: np.generic, links: np.ndarray, start: int, stop: int) -> None:
    z, y, x, out = nearest[0, start:stop], nearest[1, start:stop], nearest[2, start:stop], links[start:stop]
    for i in range(len(out)):
        out[i] = Z * (z[i] > cut) + Y * (y[i] > cut) + X * (x[i] > cut)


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
        out[i] = 0 if flat[i] & OUTSIDE else count


@loop
def _join_rows(
    links: np.ndarray, labels: np.ndarray, parent: np.ndarray, bit: int, back: int, start: int, stop: int
) -> None:
    """Join the runs of each row to those of the row `back` before it."""
    for row in range(start, stop):
        _join_row(parent, bit, links[row], links[row - back], labels[row], labels[row - back])


@step
def _join_row(
    parent: np.ndarray, bit: int, links: np.ndarray, behind: np.ndarray, runs: np.ndarray, others: np.ndarray
) -> None:
    joined = False  # whether the two runs at hand are joined already
    for x in range(len(links)):
        joined &= (links[x] & behind[x] & X) != 0
        if ((links[x] & bit) != 0) > joined:
            union(parent, runs[x], others[x])
            joined = True


@loop
def _look_up(table: np.ndarray, labels: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    source, target = labels[start:stop], out[start:stop]
    for i in range(len(source)):
        target[i] = table[np.uint64(source[i])]


def look_up(table: np.ndarray, labels: np.ndarray, *, in_place: bool = False) -> np.ndarray:
    """`table[labels]`, in the labels' type."""
    out = labels if in_place else np.empty_like(labels)
    run(_look_up, parts(labels.size), table.astype(labels.dtype), labels.reshape(-1), out.reshape(-1))
    return out


def label_links(links: np.ndarray, mask: np.ndarray | None = None) -> np.ndarray:
    """The components, numbered from 1 in scan order, with 0 outside the mask. `links` is changed."""
    _confine(links, mask)
    _, height, width = links.shape
    labels = np.empty(links.shape, index_type(links.size))
    rows = row_parts(links.shape)
    spans = [(start * width, stop * width) for start, stop in rows]
    counts = np.cumsum([0, *run(_count_runs, spans, links.reshape(-1))]).tolist()
    numbered = [(*span, before) for span, before in zip(spans, counts, strict=False)]
    run(_number_runs, numbered, links.reshape(-1), labels.reshape(-1))

    parent = new_sets(counts[-1] + 1)
    by_row = links.reshape(-1, width), labels.reshape(-1, width), parent
    for bit, back in ((Y, 1), (Z, height)):
        run(_join_rows, [(start + back, stop) for start, stop in rows], *by_row, bit, back)
    # Until now each thread has touched only the runs of its own rows. The seams between them are left.
    for bit, back in ((Y, 1), (Z, height)):
        for start, stop in rows[1:]:
            _join_rows(*by_row, bit, back, max(start, back), min(start + back, stop))
    return look_up(number_sets(parent, first=1), labels, in_place=True)
