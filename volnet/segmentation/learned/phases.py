"""Merge in phases: by affinities while those leave little doubt, and then by the model's probabilities.

A learned phase scores each contact once, and merges by the mean of those scores over the contact's edges,
down to its floor. That is mean linkage, so each phase is reducible. The next one scores the grown segments.
"""

import itertools
from collections.abc import Callable, Iterator

import numpy as np

from volnet.geometry import Spacing
from volnet.kernels.graph.merging import Rule, merge_regions, score_contacts
from volnet.kernels.graph.pairs import COUNT, MARK, TOTAL, A, B
from volnet.segmentation.learned.features import Segments
from volnet.segmentation.learned.model import MergingModel
from volnet.segmentation.regions import Contacts, RegionGraph, merged_ids, renamed

PLAIN_FLOOR = 0.7
# The plain phase's merges get the levels above this, so that any lower threshold is a probability.
SURE = 0.95
_FLOORS = (0.9, 0.8, 0.7, 0.6, 0.5, 0.0)


def plain_levels(scores: np.ndarray, floor: float = PLAIN_FLOOR) -> np.ndarray:
    return 1 - (1 - scores) * ((1 - SURE) / (1 - floor))


def learned_phases(floor: float) -> Iterator[tuple[float, float]]:
    """For each phase that merging down to `floor` takes: the highest level of its merges, and its floor.

    A higher threshold ends before the phase.
    """
    for highest, lowest in itertools.pairwise((SURE, *_FLOORS)):
        yield highest, max(lowest, floor)
        if lowest <= floor:
            return


def plain_phase(
    fragments: Contacts, voxel_size: Spacing | None, favour: float, floor: float = PLAIN_FLOOR
) -> tuple[Segments, RegionGraph]:
    """The segments that the mean affinity makes above `floor`, and its merges."""
    sizes = fragments.sizes
    merges, scores = merge_regions(fragments.contacts(), sizes, Rule(favour=favour), floor=floor)
    ids, levels = merged_ids(len(sizes) - 1, merges), plain_levels(scores, floor)
    segments = Segments.of(ids, sizes, fragments.contacts(), fragments.box.shape, voxel_size)
    return segments, RegionGraph(merges, levels)


def _finder(segments: Segments) -> Callable[[np.ndarray], np.ndarray]:
    """A function that gives the places of pairs of segments among their contacts."""
    span = len(segments.sizes)
    keys = segments.rows[:, A] * span + segments.rows[:, B]
    return lambda pairs: np.searchsorted(keys, pairs[:, A] * span + pairs[:, B])


def merge_in_phases(
    fragments: Contacts, voxel_size: Spacing | None, favour: float, model: MergingModel, floor: float | None
) -> RegionGraph:
    """As `Method.merge`. A saved contact has the score that its segments were last given."""
    segments, plain = plain_phase(fragments, voxel_size, favour)
    merges, levels, saved, scores = [plain.merges], [plain.levels], plain.contacts, plain.scores
    if floor is None:
        saved = fragments.contacts(saved=True)
        scores = score_contacts(saved, fragments.sizes, Rule(favour=favour))
    for highest, lowest in learned_phases(floor or 0.0):
        probabilities, rows = segments.levels(model), segments.rows.copy()
        rows[:, TOTAL] = probabilities * rows[:, COUNT]
        pairs, found = merge_regions(rows, segments.sizes, Rule(), floor=lowest)
        levels.append(found.clip(max=highest))
        if floor is None:  # a merge goes by the two fragments at its strongest edge
            between, apart = renamed(saved, segments.ids)
            find, strongest = _finder(segments), np.zeros(len(rows), np.int64)
            scores[apart] = probabilities[places := find(between)] / 255
            holds = between[:, MARK] == segments.rows[places, MARK]
            np.maximum.at(strongest, places[holds], np.flatnonzero(apart)[holds])
            merges.append(saved[strongest[find(pairs)], :2])
        else:
            members = np.zeros(len(segments.sizes), np.int64)
            members[segments.ids] = np.arange(len(segments.ids))
            merges.append(members[pairs])
        if lowest == (floor or 0.0):
            break
        segments = segments.merged(pairs)
    return RegionGraph(np.concatenate(merges), np.minimum.accumulate(np.concatenate(levels)), saved, scores)
