"""The one way from affinities to segments: label each block, join the blocks, merge, and tidy.

A volume of one block needs no records and no joining, since its `Pieces` are its fragments.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from volnet.affinities.edges import Affinities
from volnet.affinities.layouts import Layout
from volnet.geometry import Box, Triple
from volnet.jobs.job import Job
from volnet.jobs.sharing import run_shared
from volnet.jobs.stages import Stage
from volnet.jobs.tiling import Tiling
from volnet.kernels.graph.merging import Rule, merge_regions
from volnet.kernels.graph.relabelling import look_up
from volnet.kernels.graph.running import using_threads
from volnet.segmentation.budget import MemoryLimit, default_memory, plan_block
from volnet.segmentation.joining import Joined, Records
from volnet.segmentation.methods.base import Method
from volnet.segmentation.pieces import Pieces, Record, make_record
from volnet.segmentation.regions import FRAGMENTS, Fragments, RegionGraph, merged_ids, pooled_contacts
from volnet.segmentation.source import Block, Source
from volnet.volumes import ArrayVolume, Volume

_LABELLING_SECONDS = 60e-9  # for each voxel


@dataclass(frozen=True)
class Cut:
    """A segmentation: `ids[fragment]` is the fragment's segment. With None, each is its own."""

    threshold: float
    fragments: Fragments
    ids: np.ndarray | None = None

    def labels(self, box: Box | None = None, *, last: bool = False) -> np.ndarray:
        """The `last` that are taken from any cut of these fragments overwrite them, to save memory."""
        labels = self.fragments.read(box or self.fragments.box)
        labels = labels if self.ids is None else look_up(self.ids, labels, in_place=last)
        return labels.view(f"u{labels.itemsize}")


def labellings(method: Method, thresholds: Sequence[float]) -> dict[float, list[float]]:
    """The levels at which blocks are labelled, each with the thresholds that it serves."""
    return {FRAGMENTS: list(thresholds)} if method.merges else {each: [each] for each in thresholds}


def labelling(job: Job, source: Source, tiling: Tiling, levels: Sequence[float]) -> Stage:
    """The stage that stores the `Records` of each level."""

    def read(index: int) -> Block | None:
        with using_threads(1):  # the others are busy with the block before
            return source.read(tiling[index])

    def label(index: int, data: Block | None) -> list[Record]:
        return [make_record(source, tiling, index, data, level) for level in levels]

    def write(index: int, records: list[Record]) -> None:
        for level, record in zip(levels, records, strict=True):
            Records(job, tiling, level).save(index, record)

    title, seconds = "Making fragments", _LABELLING_SECONDS * source.box.size * len(levels)
    return Stage("fragments", title, len(tiling), label, read, write, tiling.__getitem__, seconds=seconds)


def _tidied(
    ids: np.ndarray | None, sizes: np.ndarray, rows: Callable[[], np.ndarray], method: Method
) -> np.ndarray:
    """Each region's segment after the rules for segments of one voxel, and then for small ones.

    `ids` are the segments so far, with None for the regions themselves. `rows` gives the regions' contacts.
    """
    ids = np.arange(len(sizes)) if ids is None else ids
    sizes = np.bincount(ids, sizes).astype(np.int64)
    if method.singletons == "background":
        ids, sizes = _without_small(ids, sizes, 2)
    if not method.absorbs:
        return ids
    # Small segments join their best neighbours. The strongest contact on average goes first.
    pooled = pooled_contacts(rows(), ids, touching=True)
    merges, _ = merge_regions(pooled, sizes, Rule(), floor=-1.0, small=method.absorbed_size)
    joined = merged_ids(len(sizes) - 1, merges)
    return _without_small(joined[ids], np.bincount(joined, sizes), method.least_size)[0]


def _without_small(ids: np.ndarray, sizes: np.ndarray, least: int) -> tuple[np.ndarray, np.ndarray]:
    """The ids and sizes, numbered anew, once the segments of fewer than `least` voxels are 0."""
    stays = sizes >= least
    stays[0] = False
    return (np.cumsum(stays) * stays)[ids], np.concatenate([[0], sizes[stays]])


def cut(
    fragments: Fragments, thresholds: Sequence[float], method: Method, saved: RegionGraph | None = None
) -> Iterator[Cut]:
    """The segmentation at each threshold that these fragments serve, by the merges of `saved` if given."""

    @functools.cache
    def contacts() -> np.ndarray:  # gathered again, since merging has no memory for a copy
        return saved.contacts if saved else fragments.contacts()

    graph = saved or (method.merge(fragments, min(thresholds)) if method.merges and thresholds else None)
    for threshold in thresholds:
        ids = merged_ids(len(fragments.sizes) - 1, graph.merges[graph.levels > threshold]) if graph else None
        if method.singletons != "keep" or method.absorbs:
            ids = _tidied(ids, fragments.sizes, contacts, method)
        yield Cut(threshold, fragments, ids)


def cuts_of_one_block(source: Source, thresholds: Sequence[float]) -> Iterator[Cut]:
    data = source.read(source.box)
    assert data
    for level, served in labellings(source.method, thresholds).items():
        yield from cut(Pieces(source, source.box, data, level), served, source.method)


def cuts_in_memory(
    affinities: Affinities, method: Method, thresholds: Sequence[float], **beside: Volume | None
) -> Iterator[Cut]:
    """Those of an array, as one block. `beside` are the `mask` and `fragments` of a `Source`."""
    first, layout = ArrayVolume(affinities.values), Layout(affinities.offsets)
    source = Source(first, layout, method, **beside, in_memory=affinities)
    return cuts_of_one_block(source.surveyed(), thresholds)


def cuts_of_volume(
    job: Job, source: Source, thresholds: Sequence[float], block: Triple | None, memory: int | None
) -> Iterator[Cut]:
    """Those of a surveyed source of any size, for this process alone. They can be read until the job ends."""
    block = plan_block(source, block, memory, default_memory(), source.first.info.chunks or (1, 1, 1))
    if len(tiling := Tiling(source.box, block)) == 1:
        yield from cuts_of_one_block(source, thresholds)
        return
    limit = MemoryLimit(memory, "Or take a part with --region.")
    for level, served in labellings(source.method, thresholds).items():
        run_shared(labelling(job, source, tiling, [level]), job.progress)
        yield from cut(Joined(source, Records(job, tiling, level), limit), served, source.method)
