"""A volume on a grid of another voxel size. The two grids share their first corner:

    stored     |  0  |  1  |  2  |  3  |  4  |
    resampled  |    0    |    1    |    2    |       step = 5 / 3

A voxel's value depends on its place in the whole grid alone, so any box reads the same bits.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Spacing, Triple, triple
from volnet.volumes.volume import View, Volume

REVISION = 1  # raise it when the same volume and grid come to give other values
READ_BYTES = 64 << 20  # the most that is read at once
TILE_VOXELS = 1 << 21  # the most that is interpolated at once
VOTE_VOXELS = 1 << 15
LARGEST_STEP = 32  # an image shrinks further in several passes, so that one voxel never needs much memory
_ROW_VOXELS = 4096  # a flat file is read quickest in rows of about this length


@dataclass(frozen=True)
class _Axis:
    """Along one axis, each new voxel spans `step` of the `length` stored ones.

    Their weights fall linearly from its centre, to 0 at `radius`.
    """

    length: int
    step: float
    radius: float

    def centres(self, index: np.ndarray) -> np.ndarray:
        # Rounding keeps a centre that meets a stored one from taking a trace of the next.
        return np.round((index + 0.5) * self.step - 0.5, 6).clip(0, self.length - 1)

    def needs(self, start: int, stop: int) -> tuple[int, int]:
        """The range of stored voxels that have any weight in a range of new ones."""
        first, last = self.centres(np.array([start, stop - 1]))
        return max(math.floor(first - self.radius) + 1, 0), min(math.ceil(last + self.radius), self.length)

    def taps(self, start: int, stop: int) -> tuple[np.ndarray, np.ndarray]:
        """Indices within `needs` and their weights, as (tap, new voxel). The first tap is the nearest."""
        centres = self.centres(np.arange(start, stop))
        low, high = self.needs(start, stop)
        around = np.floor(centres - self.radius) + 1 + np.arange(math.ceil(2 * self.radius))[:, None]
        index = np.take_along_axis(around, np.abs(around - centres).argsort(axis=0, kind="stable"), axis=0)
        weights = (self.radius - np.abs(index - centres)).clip(0)
        weights[(index < 0) | (index >= self.length) | (weights < 1e-9)] = 0
        index = np.where(weights > 0, index, index[0]).astype(np.intp)
        used = weights.any(axis=1)
        return index[used].clip(low, high - 1) - low, (weights / sum(weights))[used]


Taps = Sequence[tuple[np.ndarray, np.ndarray]]


def resampled(
    volume: Volume, voxel_size: Spacing | None = None, *, shape: Triple | None = None, labels: bool = False
) -> Volume:
    """`volume` with voxels of `voxel_size` nm, in its own type and place.

    `shape` is by default the one that comes nearest to the same extent. Given alone, it keeps the extent and
    decides the voxel size. Given both, labels return to the very grid that their image came from.

    An image is interpolated linearly, over a width that grows as it shrinks, against aliasing. Of `labels`,
    each voxel takes the one with the greatest linear weight at its centre, so no value is new.
    """
    info = volume.info
    if voxel_size is None:
        steps = np.divide(info.shape, shape or info.shape)
        voxel_size = info.voxel_size and tuple(steps * info.voxel_size)
    elif info.voxel_size is None:
        raise InputError(
            f"{volume.name} states no voxel size to resample from. Give --voxel-size z,y,x in nm."
        )
    else:
        steps = np.divide(voxel_size, info.voxel_size)
    steps[np.isclose(steps, 1, rtol=1e-9, atol=0)] = 1
    shape = shape or triple(max(math.floor(count + 0.5), 1) for count in info.shape / steps)
    if shape == info.shape and (steps == 1).all():
        return volume
    # An offset without a voxel size counts in voxels.
    offset = info.offset if info.voxel_size or not info.offset else info.offset / steps
    return _on_grid(volume, steps, shape, labels or info.dtype == bool, voxel_size=voxel_size, offset=offset)


def _on_grid(volume: Volume, steps: np.ndarray, shape: Triple, labels: bool, **place: object) -> Volume:
    if not labels and steps.max() > LARGEST_STEP:
        first = np.where(steps > LARGEST_STEP, LARGEST_STEP // 4, 1)
        coarser = _on_grid(volume, first, triple(-(-np.array(volume.info.shape) // first)), labels)
        return _on_grid(coarser, steps / first, shape, labels, **place)
    stored = volume.info
    axes = [
        _Axis(length, step, 1 if labels else max(step, 1))
        for length, step in zip(stored.shape, steps.tolist(), strict=True)
    ]
    chunks = stored.chunks and triple(np.ceil(stored.chunks / np.maximum(steps, 1)).astype(int))
    info = stored.replace(shape=shape, chunks=chunks, **place)
    grain = stored.chunks or (1, 1, _ROW_VOXELS)

    def read(box: Box) -> np.ndarray:
        result = np.empty((info.channels or 1, *box.shape), info.dtype)
        for part, needed in _split(box, axes, READ_BYTES // stored.voxel_bytes, grain):
            array = volume.read(needed).reshape(-1, *needed.shape)
            for tile, within in _split(part, axes, TILE_VOXELS // len(array), (1, 1, 8)):
                taps = list(map(_Axis.taps, axes, tile.start, tile.stop))
                values = array[..., *within.relative_to(needed).slices]
                values = _vote(values, taps) if labels else _interpolate(values, taps, steps)
                result[..., *tile.relative_to(box).slices] = values
        return result

    return View(volume, info, read, "resampled", REVISION, steps, labels)


def _split(box: Box, axes: Sequence[_Axis], voxels: int, grain: Triple) -> Iterator[tuple[Box, Box]]:
    """Parts of `box`, each with the stored box that it needs, neither of more than so many `voxels`.

    The axis that crosses the most grains is halved, so that few chunks are decoded twice.
    """
    needed = Box(*map(triple, zip(*map(_Axis.needs, axes, box.start, box.stop), strict=True)))
    if max(box.size, needed.size) <= voxels or box.size == 1:
        yield box, needed
        return
    lengths = np.maximum(needed.shape, box.shape) / grain
    along = np.arange(3) == np.where(np.greater(box.shape, 1), lengths, 0).argmax()
    middle = np.add(box.start, box.stop) // 2
    yield from _split(Box(box.start, triple(np.where(along, middle, box.stop))), axes, voxels, grain)
    yield from _split(Box(triple(np.where(along, middle, box.start)), box.stop), axes, voxels, grain)


def _interpolate(image: np.ndarray, taps: Taps, steps: np.ndarray) -> np.ndarray:
    """Weighted means, axis by axis, the one that shrinks most first.

    Differences from the nearest voxel are summed, so that a constant region keeps its very value.
    """
    values = image.astype(np.result_type(image.dtype, np.float32))
    for axis in np.argsort(-steps, kind="stable"):
        index, weights = taps[axis]
        nearest = values.take(index[0], axis + 1)
        total = nearest.copy()
        for at, weight in zip(index[1:], weights[1:].astype(values.dtype), strict=True):
            weight = weight.reshape(-1, *[1] * (2 - axis))
            with np.errstate(invalid="ignore"):  # among infinite values
                np.add(total, (values.take(at, axis + 1) - nearest) * weight, out=total, where=weight > 0)
        values = total
    return values if image.dtype.kind == "f" else np.rint(values, out=values)


def _vote(labels: np.ndarray, taps: Taps) -> np.ndarray:
    """The label with the most weight among up to eight neighbours. A tie goes to the nearest, not to an id.

    Channels vote together, so that no colour is new either.
    """
    bits = labels.view(f"u{labels.itemsize}")  # in which NaN equals itself
    result, mixed = bits, np.zeros(bits.shape[1:], bool)
    for axis in (2, 1, 0):
        near, far = taps[axis][0][[0, -1]]
        result, other = result.take(near, axis + 1), result.take(far, axis + 1)
        mixed = mixed.take(near, axis) | mixed.take(far, axis) | (result != other).any(axis=0)
    undecided = np.flatnonzero(mixed)
    for start in range(0, len(undecided), VOTE_VOXELS):
        where = np.unravel_index(undecided[start : start + VOTE_VOXELS], mixed.shape)
        sides = [
            zip(index[:, at], weights[:, at], strict=True)
            for (index, weights), at in zip(taps, where, strict=True)
        ]
        corners = [(bits[:, z, y, x], a * b * c) for (z, a), (y, b), (x, c) in itertools.product(*sides)]
        totals = [sum((ids == other).all(axis=0) * weight for other, weight in corners) for ids, _ in corners]
        winners = np.choose(np.argmax(totals, axis=0), [ids for ids, _ in corners])
        result[:, where[0], where[1], where[2]] = winners
    return result.view(labels.dtype)
