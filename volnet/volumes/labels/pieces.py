"""The connected pieces of a mask or a class map, at any size."""

import functools
from collections.abc import Sequence

import numpy as np
import scipy

from volnet.geometry import Box, Triple, triple
from volnet.volumes.cutting import chunks_in, cut, piece_shape
from volnet.volumes.labels.values import among
from volnet.volumes.volume import View, Volume

UNKNOWN = -1


def connected_pieces(
    classes: Volume, per_section: bool, instead: Volume | None = None, block: Triple | None = None
) -> Volume:
    """An id for each piece of one positive value whose voxels share faces. 0 and `UNKNOWN` stay.

    They are numbered from 1 in scan order, so that a mask has the same ids in any format.
    The first read goes through all blocks, to join their pieces in one table. Where a value above 1 turns
    up, `instead` is read if it is given: a sample took for a mask what is none.
    """
    info = classes.info
    shape = block or piece_shape(info.shape, 4, info.chunks or (32, 64, 64), 8 << 20)
    structure = scipy.ndimage.generate_binary_structure(3, 1)
    structure[::2] &= not per_section

    @functools.lru_cache(3)
    def local(box: Box) -> tuple[np.ndarray, np.ndarray, int]:
        values = classes.read(box)
        ids, count = np.zeros(box.shape, np.int32), 0
        for value in range(1, int(values.max()) + 1):
            found, more = scipy.ndimage.label(values == value, structure)
            np.add(found, count, out=ids, where=found > 0)
            count += more
        return values, ids, count

    @functools.cache
    def joined() -> tuple[dict[Box, int], np.ndarray] | None:
        firsts, total, links = {}, 0, [np.zeros((2, 0), np.int64)]
        starts = [np.array([-1])]  # the first voxel of each block's pieces, after the place of label 0
        faces: dict[tuple[int, Triple], Sequence[np.ndarray]] = {}  # by the corner of the block behind them
        for box in cut(info.box, shape):
            values, ids, count = local(box)
            if instead and values.max() > 1:
                return None
            for axis in range(per_section, 3):
                if before := faces.pop((axis, box.start), None):
                    touch = (before[0] == values.take(0, axis)) & (before[0] > 0)
                    pairs = before[1][touch], ids.take(0, axis)[touch].astype(np.int64) + total
                    links.append(np.unique(pairs, axis=1))
                if box.stop[axis] < info.shape[axis]:
                    corner = triple(np.where(np.arange(3) == axis, box.stop, box.start))
                    faces[axis, corner] = values.take(-1, axis), ids.take(-1, axis).astype(np.int64) + total
            starts.append(_first_voxels(ids, box, info.shape))
            firsts[box], total = total, total + count
        ends = np.concatenate(links, axis=1)
        graph = scipy.sparse.coo_array((np.ones(ends.shape[1], bool), tuple(ends)), (total + 1, total + 1))
        count, sets = scipy.sparse.csgraph.connected_components(graph, directed=False)
        earliest = np.full(count, info.box.size)
        np.minimum.at(earliest, sets, np.concatenate(starts))
        return firsts, earliest.argsort().argsort()[sets]

    def read(box: Box) -> np.ndarray:
        if (found := joined()) is None:
            assert instead
            return instead.read(box)
        firsts, table = found
        result = np.empty(box.shape, np.int64)
        for cell, into, within in chunks_in(box.slices, shape):
            whole = Box.of(shape, np.multiply(cell, shape)).intersect(info.box)
            values, ids = (each[within] for each in local(whole)[:2])
            result[into] = np.where(ids > 0, table[firsts[whole] :][ids], values)
        return result

    return View(classes, info.replace(dtype=np.int64), read, "pieces", per_section)


def _first_voxels(ids: np.ndarray, box: Box, shape: Triple) -> np.ndarray:
    """For each id from 1 in a box, its lowest flat index in a volume of this shape."""
    runs = np.flatnonzero(np.diff(ids.ravel(), prepend=np.int32(0)))
    found, at = np.unique(ids.ravel()[runs], return_index=True)
    voxels = np.column_stack(np.unravel_index(runs[at[found > 0]], box.shape)) + box.start
    return np.ravel_multi_index(tuple(voxels.T), shape)


def numbers(
    ids: np.ndarray, foreground: Sequence[int], unknown: Sequence[int], top: float | None, others: bool
) -> np.ndarray:
    """1, 2, ... for the values of `foreground`, `UNKNOWN`, and 0, or 2 for `others`, elsewhere."""
    if top:
        return ((ids > top / 2) == (foreground[0] > top / 2)).astype(np.int16)
    found = np.int16(2) * (ids != 0) if others else np.zeros(ids.shape, np.int16)
    for number, value in enumerate(foreground, 1):
        found[among(ids, [value])] = number
    found[among(ids, unknown)] = UNKNOWN
    return found


def with_marker(unknown: Sequence[int], ids: np.ndarray) -> np.ndarray:
    """Ids in the form of pieces: 64 bits, with one marker."""
    return np.where(among(ids, unknown), UNKNOWN, ids.astype(np.int64))
