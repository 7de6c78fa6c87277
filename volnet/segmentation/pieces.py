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

import functools
from collections.abc import Mapping

import numpy as np

from volnet.affinities.ids import renumber
from volnet.geometry import Box
from volnet.jobs.tiling import Tiling
from volnet.kernels.graph import pairs
from volnet.kernels.graph.merging import NO_HISTOGRAMS
from volnet.kernels.graph.pairs import MARK
from volnet.kernels.graph.relabelling import label_sizes, look_up
from volnet.segmentation.regions import contact_edges
from volnet.segmentation.source import Block, Source

Record = Mapping[str, np.ndarray]

NOWHERE = np.iinfo(np.int64).max  # the first voxel of a piece that lies wholly in the halo


class Pieces:
    """The labels of a block and its halo. Those of a volume in one block are its `Fragments`."""

    def __init__(self, source: Source, block: Box, data: Block, threshold: float) -> None:
        self.source, self.data, self.block, self.box = source, data, block, source.labelled(block)
        self.own, self._part = block.relative_to(self.box), self.box.relative_to(source.needed(block))
        if data.fragments is not None:
            self.labels, self.names = renumber(data.fragments, data.mask)
        else:
            assert data.affinities
            self.labels = source.method.label_part(data.affinities, threshold, data.mask, self._part)

    def read(self, box: Box) -> np.ndarray:
        return np.ascontiguousarray(self.labels[box.relative_to(self.box).slices])

    @functools.cached_property
    def sizes(self) -> np.ndarray:
        return label_sizes(self.labels)

    @functools.cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        assert self.data.affinities
        return contact_edges(self.data.affinities.crop(self._part), self.source.method.scoring.long_range)

    @functools.cached_property
    def _contacts(self) -> np.ndarray:
        """Over the edges that start in the block, so that the figures of blocks add up."""
        return pairs.contacts(self.labels, *self._edges, self.own)

    def contacts(self, *, saved: bool = False) -> np.ndarray:
        return self._contacts.copy()

    def histograms(self, rows: np.ndarray) -> np.ndarray:
        if not self.source.method.scoring.histograms:
            return NO_HISTOGRAMS
        return pairs.contact_histograms(self.labels, *self._edges, rows, self.own)


def narrowed(numbers: np.ndarray) -> np.ndarray:
    """Numbers from 0 up, in the smallest type that holds them."""
    return numbers.astype(np.min_scalar_type(numbers.max(initial=0)))


def _in_volume(positions: np.ndarray, box: Box, volume: Box) -> np.ndarray:
    """Flat indices into a box, as flat indices into the volume. Their order is the same."""
    at = map(np.add, np.unravel_index(positions, box.shape), box.start)
    return np.ravel_multi_index(tuple(at), volume.shape)


def _runs(pieces: Pieces) -> dict[str, np.ndarray]:
    flat, count = pieces.labels[pieces.own.slices].reshape(-1), int(pieces.labels.max())
    starts = np.ones(flat.size, bool)
    np.not_equal(flat[1:], flat[:-1], out=starts[1:])
    places = np.flatnonzero(starts)
    values, lengths = flat[places], np.append(places[1:], flat.size)
    lengths -= places
    del flat, starts
    sizes, firsts = np.zeros(count + 1, np.int64), np.full(count + 1, NOWHERE)
    np.add.at(sizes, values, lengths)
    np.minimum.at(firsts, values, places)
    sizes[0], firsts[0] = 0, NOWHERE
    firsts[sizes > 0] = _in_volume(firsts[sizes > 0], pieces.block, pieces.source.box)
    record = {"values": values, "lengths": lengths, "sizes": sizes}
    return {name: narrowed(numbers) for name, numbers in record.items()} | {"firsts": firsts}


def _drop_singletons(labels: np.ndarray, inside: Box) -> None:
    """Give 0 at once to the lone voxels `inside`, which no other block labels. They can be most pieces."""
    sizes = label_sizes(labels)
    inner = np.zeros(len(sizes), bool)
    inner[labels[inside.slices]] = True
    stays = (sizes > 1) | ~inner
    stays[0] = False
    look_up(np.cumsum(stays) * stays, labels, in_place=True)


def _faces(pieces: Pieces, tiling: Tiling, index: int) -> dict[str, np.ndarray]:
    block, (before, after) = tiling[index], pieces.source.halo
    zones = {f"halo_{n}": pieces.box.intersect(tiling[n]) for n in tiling.touching(pieces.box) if n != index}
    for n in tiling.touching(block.grow(after, before)):
        if n != index:
            zones[f"rim_{n}"] = pieces.source.labelled(tiling[n]).intersect(block)
    return {name: narrowed(pieces.read(zone)) for name, zone in zones.items()}


def _contacts(pieces: Pieces) -> dict[str, np.ndarray]:
    rows = pieces.contacts()
    bins, marks = pieces.histograms(rows), rows[:, MARK]
    positions = np.where(marks > 0, pairs.marked_position(marks), 0)
    rows[:, MARK] = pairs.remarked(marks, _in_volume(positions, pieces.box, pieces.source.box))
    places = np.flatnonzero(bins)
    record = {"bins": places, "counts": bins.reshape(-1)[places]}
    record |= {f"contacts_{column}": numbers for column, numbers in enumerate(rows.T)}
    return {name: narrowed(numbers) for name, numbers in record.items()}


def make_record(source: Source, tiling: Tiling, index: int, data: Block | None, threshold: float) -> Record:
    """The record of a block, from what `source.read` gave for it."""
    if data is None:
        return {"sizes": np.zeros(1, np.uint8), "firsts": np.full(1, NOWHERE)}
    pieces, method = Pieces(source, tiling[index], data, threshold), source.method
    if method.singletons == "background" and method.exact and not method.merges:
        _drop_singletons(pieces.labels, pieces.own.grow(-np.max(source.halo)).intersect(pieces.own))
    record = {"names": pieces.names} if source.fragments else _faces(pieces, tiling, index)
    if data.affinities and (method.merges or method.absorbs):
        record |= _contacts(pieces)
    return record | _runs(pieces)
