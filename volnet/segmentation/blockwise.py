"""From the joined fragments of all blocks to segments: the step that holds the whole region graph."""

import contextlib
import functools
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Triple
from volnet.jobs.executors.local import BlockJob, run_blocks
from volnet.jobs.tiling import Tiling
from volnet.progress import Progress
from volnet.segmentation.budget import Room, contact_bytes, default_memory, plan_block
from volnet.segmentation.cuts import Cut, cuts, tidy_cut
from volnet.segmentation.joining import Joined, Records, join
from volnet.segmentation.pieces import make_pieces
from volnet.segmentation.regions import RegionGraph, agglomerate, merge_order, merged_ids
from volnet.segmentation.settings import Settings
from volnet.segmentation.source import Source
from volnet.segmentation.voxels import FRAGMENTS


def labellings(settings: Settings, thresholds: Sequence[float]) -> dict[float, list[float]]:
    """The thresholds at which blocks are labelled, each with those that it serves."""
    if settings.method == "agglomerate":
        return {FRAGMENTS: list(thresholds)}
    return {threshold: [threshold] for threshold in thresholds}


def _lean_contacts(fragments: Joined, settings: Settings) -> np.ndarray:
    """The contacts in 32 bits if those can hold them, and else in 64."""
    rows = fragments.narrow_contacts(contact_bytes(settings, narrow=True))
    return fragments.contacts(contact_bytes(settings)) if rows is None else rows


def _merges(fragments: Joined, floor: float, settings: Settings) -> tuple[np.ndarray, np.ndarray]:
    rows = _lean_contacts(fragments, settings)
    return merge_order(rows, fragments.histograms(rows, settings.quantile), fragments.sizes, floor, settings)


def whole_graph(fragments: Joined, settings: Settings) -> RegionGraph:
    """Every contact with its place, and the merges of every threshold."""
    rows = fragments.contacts(contact_bytes(settings, kept=True))
    return agglomerate(rows, fragments.histograms(rows, settings.quantile), fragments.sizes, settings)


def block_cuts(
    fragments: Joined, thresholds: Sequence[float], settings: Settings, graph: RegionGraph | None = None
) -> Iterator[Cut]:
    """The segmentation at each threshold that these fragments serve, by the merges of `graph` if given."""

    @functools.cache
    def contacts() -> np.ndarray:  # gathered again, since merging has no room for a copy
        return graph.contacts if graph else _lean_contacts(fragments, settings)

    if settings.method != "agglomerate":
        yield tidy_cut(thresholds[0], fragments, None, contacts, settings)
    elif thresholds:
        merges, levels = (
            (graph.merges, graph.levels) if graph else _merges(fragments, min(thresholds), settings)
        )
        for threshold in thresholds:
            ids = merged_ids(fragments.count, merges[levels > threshold])
            yield tidy_cut(threshold, fragments, ids, contacts, settings)


def _through(
    folder: Path, source: Source, tiling: Tiling, thresholds: Sequence[float], room: Room, progress: Progress
) -> Iterator[Cut]:
    def labelled(level: float) -> Records:
        records = Records(tiling, lambda index: folder / f"{level}-{index}.npz", progress)
        job = BlockJob(
            "Making fragments",
            tiling,
            read=source.read,
            compute=lambda box, data: make_pieces(source, tiling, tiling.touching(box)[0], data, level),
            write=lambda box, record: np.savez(records.path(tiling.touching(box)[0]), **record),
        )
        run_blocks(job, progress=progress)
        return records

    for level, served in labellings(source.settings, thresholds).items():
        yield from block_cuts(join(source, labelled(level), room), served, source.settings)


@contextlib.contextmanager
def stored_cuts(
    source: Source,
    thresholds: Sequence[float],
    block: Triple | None,
    memory: int | None,
    scratch: Path | None,
    progress: Progress,
) -> Iterator[Iterator[Cut]]:
    """The cuts of affinities of any size, for this process alone. They can be read until the context ends."""
    source = source.with_background()
    grain = source.first.info.chunks or (1, 1, 1)
    tiling = Tiling(source.box, plan_block(source, block, memory, default_memory(), grain))
    if len(tiling) == 1:
        yield cuts(source.affinities(source.box), thresholds, source.settings)
        return
    try:
        if scratch:
            scratch.expanduser().mkdir(parents=True, exist_ok=True)
        temporary = tempfile.TemporaryDirectory(prefix="volnet-", dir=scratch and scratch.expanduser())
    except OSError as error:
        raise InputError(
            f"{scratch or 'The temporary folder'} cannot be written: {error.strerror}. "
            "Give another --scratch."
        ) from error
    with temporary as folder:
        yield _through(
            Path(folder), source, tiling, thresholds, Room(memory, "Or take a part with --region."), progress
        )
