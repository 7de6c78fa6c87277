"""Segmentations at several thresholds, each as fragments and the segment that every fragment is in."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from volnet.affinities.edges import Affinities
from volnet.geometry import Box
from volnet.kernels.graph.links import look_up
from volnet.kernels.graph.pairs import COUNT, A, overlaps
from volnet.segmentation import voxels
from volnet.segmentation.background import foreground, with_background
from volnet.segmentation.regions import measure_contacts, merge_order, merged_ids, tidied
from volnet.segmentation.settings import Settings


class Numbered(Protocol):
    """Fragments that are numbered from 1 in scan order, in memory or on disk."""

    @property
    def box(self) -> Box: ...

    @property
    def sizes(self) -> np.ndarray:
        """The voxels of each, from 0, which has none."""

    def read(self, box: Box) -> np.ndarray: ...


class Fragments:
    """`Numbered` fragments in memory. Cuts that share them share what is measured of them."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels, self.box = labels, Box.of(labels.shape)

    def read(self, box: Box) -> np.ndarray:
        return np.ascontiguousarray(self.labels[box.slices])

    @functools.cached_property
    def count(self) -> int:
        return int(self.labels.max())

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        rows = overlaps(self.labels, self.labels)
        sizes = np.zeros(self.count + 1, np.int64)
        sizes[rows[:, A]] = rows[:, COUNT]
        return sizes


@dataclass(frozen=True)
class Cut:
    """A segmentation: `ids[fragment]` is the fragment's segment. With None, each is its own."""

    threshold: float
    fragments: Numbered
    ids: np.ndarray | None = None

    def labels(self, box: Box | None = None) -> np.ndarray:
        labels = self.fragments.read(box or self.fragments.box)
        labels = labels if self.ids is None else look_up(self.ids, labels)
        return labels.view(f"u{labels.itemsize}")


def tidy_cut(
    threshold: float,
    fragments: Numbered,
    ids: np.ndarray | None,
    contacts: Callable[[], np.ndarray],
    settings: Settings,
) -> Cut:
    """The cut into the segments `ids`, once the small ones are dealt with."""
    return Cut(
        threshold, fragments, tidied(ids, fragments.sizes, contacts, settings) if settings.tidies else ids
    )


def _cut_voxels(affinities: Affinities, threshold: float, mask: np.ndarray | None, settings: Settings) -> Cut:
    labels = voxels.label(affinities, threshold, mask, settings)
    return tidy_cut(
        threshold,
        Fragments(labels),
        None,
        lambda: measure_contacts(labels, affinities, settings)[0],
        settings,
    )


def cuts(
    affinities: Affinities,
    thresholds: Sequence[float],
    settings: Settings,
    mask: np.ndarray | None = None,
    fragments: Fragments | None = None,
) -> Iterator[Cut]:
    """The segmentation at each threshold. One agglomeration, of `fragments` if given, serves them all."""
    if fragments is None:
        inside = None if mask is None else Fragments(mask).read
        settings = with_background(settings, affinities.crop, inside, affinities.shape)
        mask = foreground(affinities, settings, mask)
    if settings.method != "agglomerate":
        for threshold in thresholds:
            yield _cut_voxels(affinities, threshold, mask, settings)
        return
    affinities = affinities.in_levels()
    fragments = fragments or Fragments(voxels.label(affinities, voxels.FRAGMENTS, mask, settings))
    rows, bins = measure_contacts(fragments.labels, affinities, settings)
    merges, levels = merge_order(rows.copy(), bins, fragments.sizes, min(thresholds), settings)
    for threshold in thresholds:
        ids = merged_ids(fragments.count, merges[levels > threshold])
        yield tidy_cut(threshold, fragments, ids, lambda: rows, settings)
