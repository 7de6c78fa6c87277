"""Greedy agglomeration: join the two touching regions with the best score, pool their contacts, repeat.

The score is the mean or a quantile of the edges between two regions (Funke et al., 2019). Of equal scores,
the contact that holds the lowest pair of ids goes first, and ids follow the position in the volume.

A contact with a small region can be favoured, since a sliver is seldom an object of its own: the odds of its
score are multiplied by `1 + sqrt(favour / voxels)`. Regions only grow, so such a score only falls, and is
brought up to date when it reaches the top of the queue.

A pooled contact never scores above the better of its parts. So a part of a graph can be merged alone, if the
regions that reach beyond it are frozen (Lu et al., 2021): where one of those would merge, its partner freezes
too, and every merge that is made is one of the whole graph. Freezing goes first among equal scores, since the
order of ties does not survive pooling.
"""

import math
from typing import NamedTuple

import numpy as np

from volnet.kernels.graph.adjacency import (
    GONE,
    Adjacency,
    add_edge,
    contract,
    edge_between,
    ends_of,
    new_adjacency,
)
from volnet.kernels.graph.indices import index_type
from volnet.kernels.graph.pairs import COUNT, MARK, TOTAL, A, B
from volnet.kernels.graph.running import at, loop, step
from volnet.kernels.graph.sets import new_sets

NO_HISTOGRAMS = np.zeros((0, 256), np.uint32)
ANY_SIZE = 2**62
WAITING = 1  # the bit of a region that another has frozen
MANY_EDGES = 2**24  # the levels of fewer edges always sum to a number of 32 bits
_BUCKET_SIZE = 16  # contacts, on average
_FROZEN_LEAD = 1 + 2.0**-40  # more than the rounding of a score


class Rule(NamedTuple):
    """How to score a contact: by its mean affinity or, given each one's histogram, by a `quantile`.

    `carries` is for merging: what each pooled TOTAL has beyond 32 bits, where the table has no more.
    """

    bins: np.ndarray = NO_HISTOGRAMS
    quantile: float = 0.0
    favour: float = 0.0
    carries: np.ndarray = np.zeros(0, np.uint8)


class _Queue(NamedTuple):
    """Contacts by score: a binary heap for the highest bucket of scores, and a ring for each lower bucket.

    Most contacts are pooled into others before their bucket's turn, so the heap stays small.
    The rings are doubly linked. Each has a head, numbered after the contacts, and a contact in none is its
    own ring. Entries that went stale stay in the heap. `latest` has each contact's newest score in half the
    bits. That tells nearly all stale entries, and the rest are found out when they are scored again.
    """

    scores: np.ndarray
    contacts: np.ndarray
    latest: np.ndarray
    following: np.ndarray
    preceding: np.ndarray


@step
def _move(queue: _Queue, contact: int, head: int) -> None:
    """Take a contact out of its ring, and put it last in that of `head`, which may be itself."""
    following, preceding = queue.following, queue.preceding
    before, after = preceding[at(contact)], following[at(contact)]
    following[at(before)], preceding[at(after)], preceding[at(contact)] = after, before, contact
    last = preceding[at(head)]
    following[at(last)], preceding[at(contact)] = contact, last
    following[at(contact)], preceding[at(head)] = head, contact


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
    scores, contacts = queue.scores, queue.contacts
    place, child = np.int64(0), np.int64(1)
    while child < size:
        child += (child + 1 < size) & _ahead(
            scores[child + 1], contacts[child + 1], scores[child], contacts[child]
        )
        scores[place], contacts[place] = scores[child], contacts[child]
        place, child = child, 2 * child + 1
    _push(queue, place, scores[size], contacts[size])


@step
def _total(rows: np.ndarray, carries: np.ndarray, contact: int) -> int:
    total = np.int64(rows[contact, TOTAL])
    if rows[contact, COUNT] >= MANY_EDGES and len(carries) > 0:
        total += np.int64(carries[contact]) << 32
    return int(total)


@step
def _affinity(rows: np.ndarray, rule: Rule, contact: int) -> float:
    bins = rule.bins
    if len(bins) == 0:
        return _total(rows, rule.carries, contact) / (255 * np.int64(rows[contact, COUNT]))
    level, seen = 0, np.int64(bins[contact, 0])
    while seen < max(rule.quantile * rows[contact, COUNT], 1):
        level += 1
        seen += bins[contact, level]
    return level / 255


@step
def _score(rows: np.ndarray, rule: Rule, contact: int, voxels: int) -> float:
    """The score of a contact whose smaller region has so many voxels."""
    affinity, boost = _affinity(rows, rule, contact), math.sqrt(rule.favour / voxels)
    return affinity * (1 + boost) / (1 + affinity * boost)


@loop
def _score_all(rows: np.ndarray, sizes: np.ndarray, rule: Rule, scores: np.ndarray) -> None:
    for contact in range(len(rows)):
        scores[contact] = _score(rows, rule, contact, min(sizes[rows[contact, A]], sizes[rows[contact, B]]))


def score_contacts(rows: np.ndarray, sizes: np.ndarray, rule: Rule) -> np.ndarray:
    scores = np.empty(len(rows))
    _score_all(rows, sizes, rule, scores)
    return scores


@loop
def _merge(
    rows: np.ndarray,
    rule: Rule,
    floor: float,
    sizes: np.ndarray,
    small: int,
    frozen: np.ndarray,
    graph: Adjacency,
    parent: np.ndarray,
    queue: _Queue,
    edge_of: np.ndarray,
    contact_of: np.ndarray,
    merged: np.ndarray,
    levels: np.ndarray,
) -> int:
    count, buckets = len(rows), len(queue.following) - len(rows)
    waiting = done = np.int64(0)
    for row in range(count):
        a, b = np.int64(rows[row, A]), np.int64(rows[row, B])
        if len(frozen) and frozen[a] and frozen[b] and (frozen[a] | frozen[b]) & WAITING:
            continue
        if add_edge(graph, row + 1, a, b):
            _move(queue, row, count + buckets - 1)
        else:
            _pool(rows, rule, at(edge_between(graph, a, b) - 1), at(row))
    head = count + buckets - 1  # of the bucket whose turn it is. Its ring holds what has to be scored again
    while head >= count:
        contact, queued = np.int64(queue.following[at(head)]), np.nan
        if contact == head:
            if not waiting:
                head -= 1
                continue
            contact, queued = np.int64(queue.contacts[0]), queue.scores[0]
            waiting -= 1
            _pop(queue, waiting)
            if np.float32(queued) != queue.latest[at(contact)]:
                continue
        _move(queue, contact, contact)
        a, b = ends_of(graph, np.int64(edge_of[at(contact)]))
        if a == GONE:
            continue
        # Regions that do not touch cannot merge, but a frozen one may yet come to touch the other.
        frozen_ends = (frozen[at(a)] > 0) + (frozen[at(b)] > 0) if len(frozen) else 0
        if frozen_ends == 2 or not (frozen_ends or rows[at(contact), MARK]):
            queue.latest[at(contact)] = np.inf
            continue
        voxels = min(sizes[at(a)], sizes[at(b)])
        score = _score(rows, rule, at(contact), voxels) * (_FROZEN_LEAD if frozen_ends else 1.0)
        queue.latest[at(contact)] = score
        if score <= floor or voxels >= small:
            continue
        own = count + np.int64(score * buckets)
        if own < head:
            _move(queue, contact, own)
        elif score != queued:
            _push(queue, waiting, score, contact)
            waiting += 1
        elif frozen_ends:
            region = b if frozen[at(a)] else a
            frozen[at(region)] = max(frozen[at(a)], frozen[at(b)]) | WAITING
            half = np.int64(graph.first[at(region)])
            while half:  # its contacts in lower buckets will be scored again anyway
                other = np.int64(contact_of[at(half >> 1)])
                if (
                    queue.latest[at(other)] + 1e-6 >= (head - count) / buckets
                    and graph.ends[at(half)] != GONE
                ):
                    _move(queue, other, head)
                half = np.int64(graph.following[at(half)])
        else:
            merged[done], levels[done] = contact, score
            done += 1
            root, twins = contract(graph, parent, a, b)
            sizes[root] = sizes[a] + sizes[b]
            for i in range(twins):
                # The pooled contact takes the lower of the two rows, whichever edge the graph kept.
                edge = np.int64(graph.twins[i, 1])
                one, other = contact_of[at(graph.twins[i, 0])], contact_of[at(edge)]
                kept, gone = np.int64(min(one, other)), np.int64(max(one, other))
                edge_of[at(kept)], contact_of[at(edge)], queue.latest[at(gone)] = edge, kept, np.nan
                _pool(rows, rule, at(kept), at(gone))
                _move(queue, gone, gone)
                _move(queue, kept, head)
    return int(done)


@step
def _pool(rows: np.ndarray, rule: Rule, kept: int, gone: int) -> None:
    bins, total = rule.bins, _total(rows, rule.carries, kept) + _total(rows, rule.carries, gone)
    rows[kept, COUNT] += rows[gone, COUNT]
    rows[kept, TOTAL], rows[gone, COUNT] = total, 0
    if rows[kept, COUNT] >= MANY_EDGES:
        rule.carries[kept] = (total - np.int64(rows[kept, TOTAL])) >> 32
    if rows[gone, MARK] > rows[kept, MARK]:  # a contact goes by the ids on either side of its strongest edge
        rows[kept, A], rows[kept, B], rows[kept, MARK] = rows[gone, A], rows[gone, B], rows[gone, MARK]
    if len(bins):
        for level in range(256):
            bins[kept, level] += bins[gone, level]


def merge_contacts(
    rows: np.ndarray, sizes: np.ndarray, rule: Rule, floor: float, small: int, frozen: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """As `merge_regions`, but each merge is given as the row in which its contact was pooled.

    A row that was pooled into an earlier one is left with a COUNT of 0. A pair may have several rows.
    `frozen` is empty, or has a byte for each region. One member of a segment that freezes gets the byte of
    the one that it waits for, with `WAITING` set. A region that has that bit at the start has no pair twice.
    """
    count = len(rows)
    index, rule = index_type(2 * count + 2), rule._replace(carries=np.zeros(count, np.uint8))
    heap = np.empty(3 * count + 1), np.empty(3 * count + 1, index)  # of which little is ever touched
    rings = np.arange(count + count // _BUCKET_SIZE + 1, dtype=index)
    queue = _Queue(*heap, np.empty(count, np.float32), rings, rings.copy())
    state = frozen, new_adjacency(len(sizes), count), new_sets(len(sizes)), queue
    edge_of, contact_of = np.arange(1, count + 1, dtype=index), np.arange(-1, count, dtype=index)
    merged, levels = np.empty(len(sizes), index), np.empty(len(sizes))
    done = _merge(rows, rule, floor, sizes.copy(), small, *state, edge_of, contact_of, merged, levels)
    return merged[:done], levels[:done]


def merge_regions(
    rows: np.ndarray, sizes: np.ndarray, rule: Rule, *, floor: float, small: int = ANY_SIZE
) -> tuple[np.ndarray, np.ndarray]:
    """Merge while a score is above `floor`, and only where one side has fewer than `small` voxels.

    `rows` are contacts between regions that index `sizes`. They are pooled in place, as are the histograms.
    They may be `uint32`, as long as all their COUNTs together are.
    Returns the merges in order, each as two touching regions of the input, and the score of each.
    """
    merged, levels = merge_contacts(rows, sizes, rule, floor, small, np.zeros(0, np.uint8))
    return rows[merged, :2], levels
