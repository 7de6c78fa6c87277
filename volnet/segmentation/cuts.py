"""Segmentations at several thresholds, each as fragments and the segment that every fragment is in."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from volnet.affinities.edges import Affinities
from volnet.affinities.ids import renumber
from volnet.kernels.graph.links import look_up
from volnet.kernels.graph.pairs import COUNT, A, overlaps
from volnet.segmentation import voxels
from volnet.segmentation.mutex import mutex
from volnet.segmentation.regions import RegionGraph, absorb_small, agglomerate, merged_ids, region_contacts
from volnet.segmentation.settings import Settings


class Fragments:
    """Labels numbered from 1 in scan order. Cuts that share them share what is measured of them."""

    def __init__(self, labels: np.ndarray) -> None:
        self.labels = labels

    @functools.cached_property
    def count(self) -> int:
        return int(self.labels.max())

    @classmethod
    def of(cls, labels: np.ndarray, mask: np.ndarray | None) -> "Fragments":
        """A user's own fragments, with any ids."""
        numbered, names = renumber(labels if mask is None else labels * mask)
        fragments = cls(numbered)
        fragments.names = names
        return fragments

    @functools.cached_property
    def names(self) -> np.ndarray:
        """The id by which the user knows each fragment."""
        return np.arange(self.count + 1)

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
    fragments: Fragments
    ids: np.ndarray | None = None

    @property
    def count(self) -> int:
        return self.fragments.count if self.ids is None else int(self.ids.max())

    def labels(self) -> np.ndarray:
        labels = self.fragments.labels if self.ids is None else look_up(self.ids, self.fragments.labels)
        return labels.view(f"u{labels.itemsize}")


def _tidy(cut: Cut, settings: Settings, contacts: Callable[[], np.ndarray]) -> Cut:
    """Apply the rules for segments of one voxel, and then for small ones."""
    if settings.singletons == "keep" and settings.min_size <= 1:
        return cut
    ids = np.arange(cut.fragments.count + 1) if cut.ids is None else cut.ids
    sizes = np.bincount(ids, cut.fragments.sizes).astype(np.int64)
    if settings.singletons == "background":
        stays = sizes > 1
        ids, sizes = (np.cumsum(stays) * stays)[ids], np.concatenate([[0], sizes[stays]])
    if settings.min_size > 1:
        ids = absorb_small(ids, sizes, contacts(), settings.min_size)
    return Cut(cut.threshold, cut.fragments, ids)


def cut_graph(fragments: Fragments, graph: RegionGraph, threshold: float, settings: Settings) -> Cut:
    ids = merged_ids(fragments.count, graph.merges[graph.levels > threshold])
    return _tidy(Cut(threshold, fragments, ids), settings, lambda: graph.contacts)


def make_fragments(affinities: Affinities, mask: np.ndarray | None, settings: Settings) -> Fragments:
    """What agglomeration starts from: the watershed, with no edge taken on trust."""
    return Fragments(voxels.watershed(affinities, 1.0, mask, settings))


def make_graph(fragments: Fragments, affinities: Affinities, floor: float, settings: Settings) -> RegionGraph:
    return agglomerate(
        fragments.labels,
        affinities,
        floor=floor,
        quantile=settings.quantile,
        long_range=bool(settings.long_range),
    )


def _cut_voxels(affinities: Affinities, threshold: float, mask: np.ndarray | None, settings: Settings) -> Cut:
    if settings.method == "components":
        labels = voxels.components(affinities, threshold, mask)
    else:
        method = voxels.watershed if settings.method == "watershed" else mutex
        labels = method(affinities, threshold, mask, settings)
    return _tidy(Cut(threshold, Fragments(labels)), settings, lambda: region_contacts(labels, affinities))


def cuts(
    affinities: Affinities,
    thresholds: Sequence[float],
    settings: Settings,
    mask: np.ndarray | None = None,
    fragments: Fragments | None = None,
) -> Iterator[Cut]:
    """The segmentation at each threshold. One agglomeration, of `fragments` if given, serves them all."""
    if settings.method != "agglomerate":
        for threshold in thresholds:
            yield _cut_voxels(affinities, threshold, mask, settings)
        return
    affinities = affinities.in_levels()
    fragments = fragments or make_fragments(affinities, mask, settings)
    graph = make_graph(fragments, affinities, min(thresholds), settings)
    for threshold in thresholds:
        yield cut_graph(fragments, graph, threshold, settings)
