"""Passes over labels that are small numbers: count them, look them up, and number them afresh."""

import numpy as np

from volnet.kernels.graph.running import at, loop, parts, run


@loop
def _count(flat: np.ndarray, sizes: np.ndarray) -> None:
    quarter = len(flat) // 4
    for i in range(quarter):
        for far in range(4):  # neighbours share a label, and would wait for each other's sum
            sizes[at(flat[at(i + far * quarter)])] += 1
    for i in range(4 * quarter, len(flat)):
        sizes[flat[i]] += 1


def label_sizes(labels: np.ndarray) -> np.ndarray:
    """The voxels of each label, with none for 0."""
    count = int(labels.max()) + 1
    shares = np.array_split(labels.reshape(-1), len(parts(labels.size // (8 * count), 8 * count)))
    tables = np.zeros((len(shares), count), np.int64)  # together far smaller than the labels, or only one
    run(_count, zip(shares, tables, strict=True))
    sizes = tables.sum(axis=0)
    sizes[0] = 0
    return sizes


@loop
def _look_up(table: np.ndarray, labels: np.ndarray, out: np.ndarray, start: int, stop: int) -> None:
    for i in range(start, stop):
        out[at(i)] = table[at(labels[at(i)])]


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
        old = at(flat[i])
        if numbers[old] == 0 and old != 0:
            count += 1
            numbers[old] = count
        flat[i] = numbers[old]


def compacted(labels: np.ndarray, mask: np.ndarray | None) -> np.ndarray:
    """Small ids with gaps, numbered afresh from 1 in scan order, with 0 kept and 0 outside the mask."""
    fresh = labels.copy() if mask is None else np.multiply(labels, mask, order="C")
    _compact(fresh.reshape(-1), np.zeros(int(fresh.max()) + 1, fresh.dtype))
    return fresh
