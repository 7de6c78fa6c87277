"""The segments between two phases of merging, and the features of their contacts.

All that is kept of a segment or a contact is a sum or a maximum of integers, and each feature follows from
one contact and its two segments by exactly rounded operations. So none depends on blocks or on any order.
"""

import functools
import itertools
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from volnet.geometry import Spacing, Triple
from volnet.kernels.graph.pairs import COUNT, MARK, POSITION_BITS, TOTAL, A, B, combine, marked_position
from volnet.segmentation.learned.model import MergingModel, log
from volnet.segmentation.regions import in_parts, merged_ids, renamed

_PAIRS = list(itertools.combinations_with_replacement(range(3), 2))
_PART = 2**15  # contacts whose features are held at once
_FAVOURED, _MIDDLING = 16_000, 3_000  # voxels. They only shape two features, whose weights are fitted


def _odds(probability: np.ndarray) -> np.ndarray:
    return log((probability + 0.004) / (1.004 - probability))


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Over all axes but the last, in a fixed order."""
    return functools.reduce(np.add, (a * b).reshape(3 ** (a.ndim - 1), -1))


def _mean(rows: np.ndarray) -> np.ndarray:
    return rows[:, TOTAL] / (255 * rows[:, COUNT])


def _pull(rows: np.ndarray) -> np.ndarray:
    """A contact's area, in which weak edges hardly count."""
    mean = _mean(rows)
    return np.rint(rows[:, TOTAL] * mean * mean * mean).astype(np.int64)


def _strongest(rows: np.ndarray, shape: Triple) -> np.ndarray:
    return np.array(np.unravel_index(marked_position(rows[:, MARK]), shape))


def voxel_steps(voxel_size: Spacing | None) -> np.ndarray:
    steps = np.array(voxel_size or (1, 1, 1), float)
    return steps[:, None] / steps.min()


def _top_two(owners: np.ndarray, values: np.ndarray, count: int) -> np.ndarray:
    best, second = found = np.zeros((2, count))
    np.maximum.at(best, owners, values)
    is_best = values == best[owners]
    np.maximum.at(second, owners, values * ~is_best)
    np.copyto(second, best, where=np.bincount(owners, is_best, count) > 1)
    return found


def surfaces_of(rows: np.ndarray, count: int) -> np.ndarray:
    """Over each segment's contacts: their edges, total and pull, and the highest mean and the next."""
    ends, sums = np.concatenate([rows[:, A], rows[:, B]]), (rows[:, COUNT], rows[:, TOTAL], _pull(rows))
    totals = [np.bincount(ends, np.tile(values, 2), count) for values in sums]  # which floats hold exactly
    return np.concatenate([totals, _top_two(ends, np.tile(_mean(rows), 2), count)])


def pooled_surfaces(parts: np.ndarray, owners: np.ndarray, count: int) -> np.ndarray:
    """Those of all contacts, from the columns of `surfaces_of` for some contacts of each of the `owners`."""
    totals = [np.bincount(owners, values, count) for values in parts[:3]]
    return np.concatenate([totals, _top_two(np.tile(owners, 2), parts[3:].ravel(), count)])


@dataclass(frozen=True)
class Segments:
    """Fragment `f` lies in segment `ids[f]`, and `rows` are the contacts between segments.

    A segment's shape is that of its fragments' contacts, each as one point with its edges for a weight.
    `moments` has their sums of 1, z, y, x and each product. Those may wrap around, and still give the spread.
    """

    ids: np.ndarray
    sizes: np.ndarray
    rows: np.ndarray
    moments: np.ndarray
    shape: Triple
    steps: np.ndarray
    """The voxel size in units of the finest, as a column."""
    surfaces: np.ndarray | None = None
    """As `surfaces_of` gives them, where the `rows` are only some of the segments' contacts."""

    @classmethod
    def of(
        cls, ids: np.ndarray, sizes: np.ndarray, rows: np.ndarray, shape: Triple, voxel_size: Spacing | None
    ) -> Self:
        """From the `sizes` and the contacts of the fragments."""
        sizes = np.bincount(ids, sizes).astype(np.int64)
        moments, pooled = np.zeros((4 + len(_PAIRS), len(sizes)), np.int64), []
        for part in in_parts(rows, _PART):
            at, ends = _strongest(part, shape), ids[part[:, :2].T]
            for total, power in zip(moments, (1, *at, *(at[i] * at[j] for i, j in _PAIRS)), strict=True):
                np.add.at(total, ends.ravel(), np.tile(part[:, COUNT] * power, 2))
            pooled.append(combine(renamed(part, ids)[0]))
        return cls(ids, sizes, combine(np.concatenate(pooled)), moments, shape, voxel_steps(voxel_size))

    def merged(self, merges: np.ndarray) -> Self:
        """Once these pairs of segments are one."""
        return self.grouped(merged_ids(len(self.sizes) - 1, merges))

    def grouped(self, ids: np.ndarray) -> Self:
        """Once each segment has become `ids[segment]`."""
        sizes = np.bincount(ids, self.sizes).astype(np.int64)
        moments = np.zeros((len(self.moments), len(sizes)), np.int64)
        np.add.at(moments.T, ids, self.moments.T)
        rows = combine(renamed(self.rows, ids)[0])
        return replace(self, ids=ids[self.ids], sizes=sizes, rows=rows, moments=moments, surfaces=None)

    def levels(self, model: MergingModel) -> np.ndarray:
        """The model's for each contact."""
        return np.concatenate([model.levels(self.features(part)) for part in in_parts(self.rows, _PART)])

    @functools.cached_property
    def _surfaces(self) -> np.ndarray:
        return surfaces_of(self.rows, len(self.sizes)) if self.surfaces is None else self.surfaces

    def _spread(self, segments: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Their centres, their `(3, 3, n)` covariances scaled to a trace of 1, and those traces."""
        moments = self.moments[:, segments]
        weight, sums = moments[0], moments[1:4]
        voxel, rest = np.divmod(sums, weight)
        covariance, beyond = np.empty((3, 3, len(segments))), rest / weight
        for (i, j), product in zip(_PAIRS, moments[4:], strict=True):
            value = (product - voxel[i] * sums[j] - voxel[j] * rest[i]) / weight - beyond[i] * beyond[j]
            covariance[i, j] = covariance[j, i] = abs(value) + 0.5 if i == j else value
        covariance *= self.steps * self.steps[:, None]
        trace = covariance[0, 0] + covariance[1, 1] + covariance[2, 2]
        return (voxel + beyond) * self.steps, covariance / trace, trace

    def features(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        """Of any of its `rows`. Most are logarithms or log odds."""
        count, total, mean, pull = rows[:, COUNT], rows[:, TOTAL], _mean(rows), _pull(rows)
        swap = self.sizes[rows[:, A]] > self.sizes[rows[:, B]]
        small, large = np.where(swap, rows[:, [B, A]].T, rows[:, [A, B]].T)
        found = {
            "mean": mean,
            "mean_odds": _odds(mean),
            "peak_odds": _odds(((rows[:, MARK] >> POSITION_BITS) - 1) / 255),
            "edges": log(count),
            "mean_by_size": _odds(mean) * log(self.sizes[small] / _MIDDLING),
            "favour": log(1 + np.sqrt(_FAVOURED / self.sizes[small])),
        }
        for side, segments in (("small", small), ("large", large)):
            size, (surface, totals, pulls, best, second) = self.sizes[segments], self._surfaces[:, segments]
            found |= {
                f"{side}_size": log(size),
                f"{side}_share": log(count / surface),
                f"{side}_thickness": log(size / surface),
                # How the contact compares with the segment's best other one, and with all the others.
                f"{side}_rival": _odds(np.choose(mean < best, [second, best])),
                f"{side}_rest": _odds(((totals - total) / 255 + 0.3) / (surface - count + 1)),
                f"{side}_pull": _odds(pull / (pulls + 1)),
            }
        (centre, axes, spread), (other_centre, other_axes, other_spread) = map(self._spread, (small, large))
        found |= {
            "elongation": _dot(axes, axes),
            "depth": log(axes[0, 0]),
            "parallel": _dot(axes, other_axes),
        }
        # A neurite that was cut meets its other part at its tip, and points at it.
        for name, way, scale in (
            ("tip", _strongest(rows, self.shape) * self.steps - centre, spread),
            ("centre", other_centre - centre, spread + other_spread),
        ):
            found[f"{name}_distance"] = log(_dot(way, way) / scale + 0.05)
            found[f"{name}_in_line"] = _dot(axes, way * way[:, None]) / (_dot(way, way) + 1e-3)
        return found
