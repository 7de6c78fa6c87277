"""Refit the merging model to the answers, and let it join segments that nobody was asked about.

A hundred answers cannot fix all its weights. So it is fitted to all contacts: those that the answers decide,
and the others with the probability that the project's own merging gave them, which holds it near that rule.
It only joins. Merging the whole volume anew with such a model made large mergers.
"""

from typing import NamedTuple

import numpy as np
from scipy.special import expit

from volnet.kernels.graph.merging import Rule, merge_regions, score_contacts
from volnet.kernels.graph.pairs import COUNT, TOTAL
from volnet.proofreading.answers import without_overruled
from volnet.proofreading.doubts import odds
from volnet.proofreading.folder import Record
from volnet.proofreading.forest import Forest
from volnet.proofreading.graph import Graph, best_of
from volnet.proofreading.trees import roots_of
from volnet.segmentation.learned.features import Segments
from volnet.segmentation.learned.fitting import fit_model
from volnet.segmentation.learned.model import MergingModel

_STAGES = (1, 1.5, 2.5)  # the model learns from the segments, and from so many times as many parts of them
_HALF_WEIGHT = 150  # answers, at which they would weigh as much as all other contacts
_MOST_WEIGHT = 0.45
_STEEPNESS = 4  # of the probability that a score stands for, in log odds from the threshold
_STAKE_POWER = 0.75
_MOST_UNDECIDED = 50_000  # contacts of each stage


class _Examples(NamedTuple):
    features: dict[str, np.ndarray]
    same: np.ndarray
    weights: np.ndarray
    decided: np.ndarray


def learned_joins(forest: Forest, record: Record, checked: np.ndarray) -> np.ndarray:
    """Further answers, all "same", which contradict none and leave the `checked` segments as they are."""
    graph, done = forest.graph, forest.flags(checked)
    rows = graph.contacts.table()
    found = [_examples(forest, record, done, _segments(graph, record, rows, ids)) for ids in _stages(graph)]
    if (model := _fit(found, len(forest.answers) + len(checked))) is None:
        return forest.answers[:0]

    segments = _segments(graph, record, rows, forest.segments)
    largest = best_of(segments.ids, graph.sizes, len(segments.sizes))
    ends = forest.segments[largest[segments.rows[:, :2]]]
    scored = segments.rows.copy()
    scored[:, TOTAL] = segments.levels(model) * scored[:, COUNT] * ~forest.are_apart(*ends.T)
    merges, _ = merge_regions(scored[~done[ends].any(axis=1)], segments.sizes, Rule(), floor=0.5)

    # Chains of merges may still lead around a "different". As earlier answers, the weakest are overruled.
    apart = forest.answers[forest.answers[:, 2] == 0]
    apart[:, :2] = segments.ids[apart[:, :2]]
    joins = np.column_stack([merges[::-1], np.ones(len(merges), np.int64)])
    joins = without_overruled(np.concatenate([joins, apart[apart[:, :2].all(axis=1)]]))
    joins = joins[joins[:, 2] == 1]
    joins[:, :2] = largest[joins[:, :2]]
    return joins


def _stages(graph: Graph) -> list[np.ndarray]:
    """Each fragment's group before the last merges of the graph's trees."""
    tree, count = graph.tree, graph.segments.max()
    lasts = (tree.order.max() - (times - 1) * count for times in _STAGES)
    return [roots_of(tree.parent * (tree.order <= last)) * (graph.segments != 0) for last in lasts]


def _segments(graph: Graph, record: Record, rows: np.ndarray, ids: np.ndarray) -> Segments:
    numbers = np.unique(ids, return_inverse=True)[1]
    return Segments.of(numbers, graph.sizes, rows, record.shape, record.voxel_size)


def _examples(forest: Forest, record: Record, checked: np.ndarray, segments: Segments) -> _Examples:
    """`checked` is a flag for each of the forest's segments."""
    graph, rows = forest.graph, segments.rows
    ends = best_of(segments.ids, graph.sizes, len(segments.sizes))[rows[:, :2].T]
    now = forest.segments[ends]
    same, merged = now[0] == now[1], np.equal(*graph.segments[ends])
    decided = (same != merged) | forest.are_apart(*now) | checked[now].any(axis=0)
    step = len(rows) // _MOST_UNDECIDED + 1
    used = decided | (np.arange(len(rows)) % step == 0)
    rows, same, merged, decided = (each[used] for each in (rows, same, merged, decided))

    features = segments.features(rows)
    if record.merging:
        before = MergingModel.read(record.merging, record.affinities).levels(features) / 255
    else:
        scores = score_contacts(rows, segments.sizes, Rule(favour=float(record.favour)))
        before = expit(_STEEPNESS * (odds(scores) - odds(np.array(record.threshold))))
    before = np.where(merged, before.clip(min=0.5), before.clip(max=0.5))
    n, m = segments.sizes[rows[:, :2].T].astype(float)
    weights = (n * m / (n + m)) ** _STAKE_POWER * np.where(decided, 1, step)
    return _Examples(features, np.where(decided, same, before), weights, decided)


def _fit(found: list[_Examples], answers: int) -> MergingModel | None:
    """None if the answers decide no contact."""
    features, *columns = zip(*found, strict=True)
    same, weights, decided = map(np.concatenate, columns)
    if not decided.any():
        return None
    share = min(answers / (answers + _HALF_WEIGHT), _MOST_WEIGHT)
    weights *= np.where(decided, share, 1 - share) / np.bincount(decided, weights)[decided.astype(int)]
    joined = {name: np.concatenate([each[name] for each in features]) for name in features[0]}
    return fit_model(joined, same, weights)
