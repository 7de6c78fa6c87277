"""Greedy agglomeration: join the two touching regions with the best score, pool their contacts, repeat.

The score is the mean or a quantile of the edges between two regions (Funke et al., 2019). Of equal scores,
the contact that holds the lowest pair of ids goes first, and ids follow the position in the volume.
"""

from typing import NamedTuple

import numpy as np

from volnet.kernels.graph.adjacency import Adjacency, add_edge, contract, is_live, new_adjacency
from volnet.kernels.graph.pairs import COUNT, MARK, TOTAL, A, B
from volnet.kernels.graph.running import loop, step
from volnet.kernels.graph.sets import new_sets

NO_HISTOGRAMS = np.zeros((0, 256), np.uint32)


class _Queue(NamedTuple):
    """A binary heap of contacts, with the highest score on top. Entries that went stale stay in it."""

    scores: np.ndarray
    contacts: np.ndarray


@step
def _ahead(score: float, contact: int, other_score: float, other_contact: int) -> bool:
    return (score > other_score) | ((score == other_score) & (contact < other_contact))


@step
def _push(queue: _Queue, place: int, score: float, contact: int) -> None:
    """Fill the hole at `place`, which has no children."""
    while place:
        above = (place - 1) >> 1
        if not _ahead(score, contact, queue.scores[above], queue.contacts[above]):
            break
        queue.scores[place], queue.contacts[place] = queue.scores[above], queue.contacts[above]
        place = above
    queue.scores[place], queue.contacts[place] = score, contact


@step
def _pop(queue: _Queue, size: int) -> None:
    """Remove the top, which leaves `size` entries."""
    scores, contacts = queue
    place, child = 0, 1
    while child < size:
        child += (child + 1 < size) & _ahead(
            scores[child + 1], contacts[child + 1], scores[child], contacts[child]
        )
        scores[place], contacts[place] = scores[child], contacts[child]
        place, child = child, 2 * child + 1
    _push(queue, place, scores[size], contacts[size])


@step
def _score(rows: np.ndarray, bins: np.ndarray, quantile: float, contact: int) -> float:
    if len(bins) == 0:
        return rows[contact, TOTAL] / (255 * rows[contact, COUNT])
    level, seen = 0, np.int64(bins[contact, 0])
    while seen < max(quantile * rows[contact, COUNT], 1):
        level += 1
        seen += bins[contact, level]
    return level / 255


@loop
def _score_all(rows: np.ndarray, bins: np.ndarray, quantile: float, scores: np.ndarray) -> None:
    for contact in range(len(rows)):
        scores[contact] = _score(rows, bins, quantile, contact)


def score_contacts(rows: np.ndarray, bins: np.ndarray, quantile: float) -> np.ndarray:
    """The mean affinity of each contact or, given histograms, its `quantile`."""
    scores = np.empty(len(rows))
    _score_all(rows, bins, quantile, scores)
    return scores


@loop
def _merge(
    rows: np.ndarray,
    bins: np.ndarray,
    quantile: float,
    floor: float,
    sizes: np.ndarray,
    small: int,
    graph: Adjacency,
    parent: np.ndarray,
    queue: _Queue,
    scores: np.ndarray,
    edge_of: np.ndarray,
    contact_of: np.ndarray,
    merged: np.ndarray,
) -> int:
    waiting = done = np.int64(0)
    for contact in range(len(rows)):
        add_edge(graph, contact + 1, rows[contact, A], rows[contact, B])
        if rows[contact, MARK] and scores[contact] > floor:
            _push(queue, waiting, scores[contact], contact)
            waiting += 1
    while waiting:
        score, contact = queue.scores[0], queue.contacts[0]
        waiting -= 1
        _pop(queue, waiting)
        edge = edge_of[contact]
        if score != scores[contact] or not is_live(graph, edge):
            continue
        a, b = np.int64(graph.ends[2 * edge]), np.int64(graph.ends[2 * edge + 1])
        if min(sizes[a], sizes[b]) >= small:
            continue
        merged[done] = contact
        done += 1
        root, twins = contract(graph, parent, a, b)
        sizes[root] = sizes[a] + sizes[b]
        for i in range(twins):
            # The pooled contact takes the lower of the two rows, whichever edge the graph happened to keep.
            edge = graph.twins[i, 1]
            one, other = contact_of[graph.twins[i, 0]], contact_of[edge]
            kept, gone = min(one, other), max(one, other)
            edge_of[kept], contact_of[edge], scores[gone] = edge, kept, np.nan
            _pool(rows, bins, kept, gone)
            scores[kept] = _score(rows, bins, quantile, kept)
            if rows[kept, MARK] and scores[kept] > floor:
                _push(queue, waiting, scores[kept], kept)
                waiting += 1
    return int(done)


@step
def _pool(rows: np.ndarray, bins: np.ndarray, kept: int, gone: int) -> None:
    rows[kept, COUNT] += rows[gone, COUNT]
    rows[kept, TOTAL] += rows[gone, TOTAL]
    if rows[gone, MARK] > rows[kept, MARK]:  # a contact goes by the ids on either side of its strongest edge
        rows[kept, A], rows[kept, B], rows[kept, MARK] = rows[gone, A], rows[gone, B], rows[gone, MARK]
    if len(bins):
        for level in range(256):
            bins[kept, level] += bins[gone, level]


def merge_regions(
    rows: np.ndarray,
    sizes: np.ndarray,
    *,
    floor: float,
    bins: np.ndarray = NO_HISTOGRAMS,
    quantile: float = 0.5,
    small: int = 2**62,
) -> tuple[np.ndarray, np.ndarray]:
    """Merge while a score is above `floor`, and only where one side has fewer than `small` voxels.

    `rows` are contacts between regions that index `sizes`. `bins` is used up. Returns the merges in order,
    each as two touching regions of the input, and the score of each.
    """
    count = len(rows)
    rows, scores = rows.copy(), score_contacts(rows, bins, quantile)
    queue = _Queue(np.empty(2 * count + 1), np.empty(2 * count + 1, np.int64))
    state = new_adjacency(len(sizes), count), new_sets(len(sizes)), queue, scores
    edge_of, contact_of, merged = (
        np.arange(1, count + 1),
        np.arange(-1, count),
        np.empty(len(sizes), np.int64),
    )
    done = _merge(rows, bins, quantile, floor, sizes.copy(), small, *state, edge_of, contact_of, merged)
    return rows[merged[:done], :2], scores[merged[:done]]
