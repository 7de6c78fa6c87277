"""Label one block, and record what joining it to the others takes.

A piece is a label within one block and its halo. Each lies within one fragment of the whole volume, which may
consist of many. The record of a block is a set of named arrays:

    values, lengths     the block's pieces, as runs in scan order
    sizes, firsts       for each piece: its voxels in the block, and the volume's flat index of the first
    names               for each piece of a user's own fragments: its id there
    halo_N, rim_N       the pieces where this block's halo lies in block N, and where N's lies in this one
    contacts_C          column C of the contacts over the edges that start in the block
    bins, counts        the places and values of what is not 0 in their histograms

A block that the mask leaves out has only `sizes` and `firsts`, for the piece 0.
"""

from collections.abc import Mapping

import numpy as np

from volnet.affinities.edges import Affinities
from volnet.affinities.ids import renumber
from volnet.geometry import Box
from volnet.jobs.tiling import Tiling
from volnet.kernels.graph.links import look_up
from volnet.kernels.graph.pairs import MARK, marked_position, remarked
from volnet.segmentation import voxels
from volnet.segmentation.regions import measure_contacts
from volnet.segmentation.source import Block, Source

Record = Mapping[str, np.ndarray]

NOWHERE = np.iinfo(np.int64).max  # the first voxel of a piece that lies wholly in the halo


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """Numbers from 0 up, in the smallest type that holds them."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def _in_volume(positions: np.ndarray, box: Box, volume: Box) -> np.ndarray:
    """Flat indices into a box, as flat indices into the volume. Their order is the same."""
    at = np.unravel_index(positions, box.shape)
    return np.ravel_multi_index(
        [each + start for each, start in zip(at, box.start, strict=True)], volume.shape
    )


def _runs(own: np.ndarray, count: int, block: Box, volume: Box) -> dict[str, np.ndarray]:
    flat = own.reshape(-1)
    starts = np.ones(flat.size, bool)
    np.not_equal(flat[1:], flat[:-1], out=starts[1:])
    places = np.flatnonzero(starts)
    values, lengths = flat[places], np.diff(places, append=flat.size)
    del flat, starts
    sizes, firsts = np.zeros(count + 1, np.int64), np.full(count + 1, NOWHERE)
    np.add.at(sizes, values, lengths)
    np.minimum.at(firsts, values, places)
    sizes[0], firsts[0] = 0, NOWHERE
    firsts[sizes > 0] = _in_volume(firsts[sizes > 0], block, volume)
    return {
        "values": narrowed(values),
        "lengths": narrowed(lengths),
        "sizes": narrowed(sizes),
        "firsts": firsts,
    }


def _drop_singletons(labels: np.ndarray, own: Box) -> None:
    """Give 0 at once to the lone voxels whose neighbours are all in the block. They can be most pieces."""
    sizes = np.zeros(int(labels.max()) + 1, np.int64)
    np.add.at(sizes, labels.reshape(-1), 1)
    inner = np.zeros(len(sizes), bool)
    inner[labels[own.grow(-1).intersect(own).slices]] = True
    stays = (sizes > 1) | ~inner
    stays[0] = False
    look_up(np.cumsum(stays) * stays, labels, in_place=True)


def _faces(labels: np.ndarray, source: Source, tiling: Tiling, index: int) -> dict[str, np.ndarray]:
    block, (before, after) = tiling[index], source.halo
    labelled = source.labelled(block)
    zones = {f"halo_{n}": labelled.intersect(tiling[n]) for n in tiling.touching(labelled) if n != index}
    for n in tiling.touching(block.grow(after, before)):
        if n != index:
            zones[f"rim_{n}"] = source.labelled(tiling[n]).intersect(block)
    return {name: narrowed(labels[zone.relative_to(labelled).slices]) for name, zone in zones.items()}


def _contacts(labels: np.ndarray, edges: Affinities, source: Source, block: Box) -> dict[str, np.ndarray]:
    labelled = source.labelled(block)
    edges = edges.crop(labelled.relative_to(source.needed(block)))
    rows, bins = measure_contacts(labels, edges, source.settings, block.relative_to(labelled))
    marks = rows[:, MARK]
    positions = np.where(marks > 0, marked_position(marks), 0)
    rows[:, MARK] = remarked(marks, _in_volume(positions, labelled, source.box))
    places = np.flatnonzero(bins)
    record = {"bins": places, "counts": bins.reshape(-1)[places]}
    record |= {f"contacts_{column}": numbers for column, numbers in enumerate(rows.T)}
    return {name: narrowed(numbers) for name, numbers in record.items()}


def make_pieces(source: Source, tiling: Tiling, index: int, data: Block | None, threshold: float) -> Record:
    """The record of a block, from what `source.read` gave for it."""
    if data is None:
        return {"sizes": np.zeros(1, np.uint8), "firsts": np.full(1, NOWHERE)}
    block, settings = tiling[index], source.settings
    labelled = source.labelled(block)
    own = block.relative_to(labelled)
    if data.fragments is not None:
        labels, names = renumber(data.fragments, data.mask)
        record = {"names": names}
    else:
        assert data.affinities
        within = labelled.relative_to(source.needed(block))
        labels = voxels.label(data.affinities, threshold, data.mask, settings, within)
        if settings.singletons == "background" and settings.method in ("components", "watershed"):
            _drop_singletons(labels, own)
        record = _faces(labels, source, tiling, index)
    if data.affinities and source.has_contacts:
        record |= _contacts(labels, data.affinities, source, block)
    return record | _runs(labels[own.slices], int(labels.max()), block, source.box)


def stored_contacts(record: Record) -> np.ndarray:
    """A block's contacts, as rows of `kernels.graph.pairs`."""
    return np.stack([record[f"contacts_{column}"].astype(np.int64) for column in range(5)], axis=1)


def paint(record: Record, ids: np.ndarray, block: Box) -> np.ndarray:
    """The voxels of a block, with `ids[piece]` for each piece."""
    if "values" not in record:
        return np.zeros(block.shape, ids.dtype)
    return np.repeat(ids[record["values"]], record["lengths"]).reshape(block.shape)
