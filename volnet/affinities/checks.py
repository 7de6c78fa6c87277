"""Refuse affinities whose values contradict what was assumed of them. A few small samples decide."""

import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from volnet.affinities.layouts import DEFAULT_OFFSETS, ZNN_OFFSETS, Layout, Offsets, format_offsets, is_long
from volnet.errors import InputError
from volnet.geometry import Box, Triple, triple
from volnet.kernels import graph as kernels

Squares = dict[tuple[int, int], np.ndarray]

_PLACES = ((0.5, 0.5, 0.5), (0.1, 0.1, 0.1), (0.1, 0.9, 0.9), (0.9, 0.1, 0.9), (0.9, 0.9, 0.1))


def sample_boxes(shape: Triple, sample: Triple = (8, 40, 40)) -> list[Box]:
    """Small boxes of one shape, in the middle and towards four corners. A small volume is its own."""
    if math.prod(shape) <= len(_PLACES) * math.prod(sample):
        return [Box.of(shape)]
    size = np.minimum(shape, sample)
    return list(dict.fromkeys(Box.of(size, ((shape - size) * place).astype(int)) for place in _PLACES))


def _sample(read: Callable[[Box], np.ndarray], shape: Triple) -> np.ndarray | None:
    """`(channel, box, z, y, x)` bytes of the boxes that vary, if they hold probabilities."""
    samples = (np.ascontiguousarray(read(box)) for box in sample_boxes(shape))
    spans = [(box, box.min(), box.max()) for box in samples if box.dtype.kind in "buif"]
    if not (varied := [span for span in spans if span[1] < span[2]]):
        return None
    boxes, lows, highs = zip(*varied, strict=True)
    full = np.iinfo(boxes[0].dtype).max if boxes[0].dtype.kind == "u" and max(highs) > 1 else 1
    if min(lows) < -0.01 or max(highs) > 1.01 * full:
        return None
    if full != 255:
        boxes = tuple(np.rint(box * np.float32(255 / full)).clip(0, 255).astype(np.uint8) for box in boxes)
    return np.stack(boxes, axis=1)


def _are_classes(sample: np.ndarray) -> bool:
    """Whether the channels add up to 1 wherever they are not blank."""
    sums = sample.sum(axis=0, dtype=np.int32)
    filled, whole = int(np.count_nonzero(sums)), int(np.count_nonzero(abs(sums - 255) <= 8))
    return filled > max(sums.size / 4, 100) and whole > 0.95 * filled


def _squares(sample: np.ndarray, axes: Sequence[int]) -> Squares:
    """For each two axes, flags at the first corners of their squares. Of a prediction, none is at a mask."""
    graded = np.count_nonzero(np.bincount(sample[0].ravel()[::7])) > 8
    inside, squares = sample.any(axis=0) | (not graded), {}
    for i, j in itertools.combinations(axes, 2):
        used = np.array(inside)
        for axis in (i, j):
            flat, stride = used.reshape(-1), math.prod(sample.shape[axis + 3 :])
            flat[:-stride] &= flat[stride:].copy()
            used.swapaxes(0, axis + 1)[-1] = False
        squares[i, j] = used.view(np.uint8).reshape(-1)
    return squares


def _open_squares(sample: np.ndarray, offsets: Offsets, squares: Squares) -> np.ndarray:
    """How often, and how clearly, just one side of a square is cut: as the values are, and inverted."""
    strides, total = [math.prod(sample.shape[axis + 3 :]) for axis in range(3)], np.zeros(2)
    edges = {  # each at the first of its two voxels
        axis: channel.reshape(-1)[strides[axis] * (offset[axis] < 0) :]
        for channel, offset in zip(sample, offsets, strict=True)
        for axis in range(3)
        if offset[axis]
    }
    for (i, j), used in squares.items():
        sides = edges[i], edges[i][strides[j] :], edges[j], edges[j][strides[i] :]
        total += kernels.squares.odd_sides(*sides, used[: -strides[i] - strides[j]])
    return total / 255**2


def _clearly_fewer(count: float, other: float, share: float = 0.8) -> bool:
    """Whether a count is below a share of another, and by more than chance."""
    return bool(count < min(share * other, other - 5 * math.sqrt(other)))


def _solidity(flags: np.ndarray) -> float:
    """Of the voxels that are flagged in any channel, the share that are in all."""
    return int(np.count_nonzero(flags.all(axis=0))) / max(int(np.count_nonzero(flags.any(axis=0))), 1)


def _is_inverted(sample: np.ndarray, offsets: Offsets, axes: Sequence[int], squares: Squares) -> bool:
    """Whether the low values are the objects, in the order of channels that fits best."""
    along = {axis: sample[c] for c, offset in enumerate(offsets) for axis in axes if offset[axis]}
    high = np.stack([along[axis] for axis in axes]) > sample.max() // 2
    if _solidity(~high) < 0.5:
        return False
    if _solidity(high) < 0.2:
        # A thin boundary is a sheet of the edges that cross it, so each channel changes most along its axis.
        changes = np.array(
            [[np.count_nonzero(np.diff(each, axis=axis + 1)) for axis in axes] for each in high]
        )
        if _clearly_fewer((changes.sum() - changes.trace()) / (len(axes) - 1), changes.trace(), 0.92):
            return True
    # Noise in high values opens squares too, but as many in either direction.
    plain, inverted = _open_squares(sample, offsets, squares)
    _, turned = _open_squares(sample, tuple(triple(-step for step in offset) for offset in offsets), squares)
    share = 0.3 if 2 * np.count_nonzero(high) < high.size else 0.15
    return _clearly_fewer(inverted, plain, share) and _clearly_fewer(inverted, turned, 0.5)


def _readings(sample: np.ndarray, axes: Sequence[int]) -> list[Offsets]:
    """Each order of three channels, in both directions. A flat axis takes the channel that says least."""
    spread = sample.reshape(3, -1).std(axis=1, dtype=np.float32) if len(axes) < 3 else None
    readings = []
    for order, sign in itertools.product(itertools.permutations(DEFAULT_OFFSETS), (1, -1)):
        used = [any(offset[axis] for axis in axes) for offset in order]
        if spread is None or spread[used].min() >= spread[used.index(False)] / 4:
            readings.append(tuple(triple(sign * step for step in offset) for offset in order))
    return readings


def _options(offsets: Offsets, inverted: bool) -> str:
    named = {DEFAULT_OFFSETS: "volnet"} | ({} if inverted else {ZNN_OFFSETS: "znn"})
    given = "" if offsets in named else f' --offsets "{format_offsets(offsets)}"'
    return f"--layout {'elf' if inverted else named.get(offsets, 'volnet')}{given}"


def check_layout(layout: Layout, read: Callable[[Box], np.ndarray], shape: Triple, name: str) -> None:
    """Refuse values that contradict the order, direction or polarity that `layout` only assumes."""
    own = layout.offsets
    nearest = [c for c, offset in enumerate(own) if not is_long(offset)]
    axes = [axis for axis in range(3) if shape[axis] > 1 and any(own[c][axis] for c in nearest)]
    if layout.declared or len(axes) < 2 or (sample := _sample(read, shape)) is None:
        return
    insist = f"To read it as it is, give --layout {layout.assumed or 'volnet'}."
    if _are_classes(sample):
        raise InputError(
            f"The {len(sample)} channels of {name} add up to 1, so they are probabilities of classes. "
            f"Pick one as in NAME@c=0, and give --layout boundary or --layout interior. {insist}"
        )
    if (sample == sample[0]).all() and sample.mean() < sample.max() / 2:
        raise InputError(
            f"The {len(sample)} channels of {name} are equal, so it is one probability map. Pick one as in "
            f"NAME@c=0, and give --layout boundary or --layout interior. {insist}"
        )
    if (
        95 <= sample.max() <= 100
        and (sample >= 90).mean() > 0.01
        and read(Box.of((1, 1, 1))).dtype == np.uint8
    ):
        raise InputError(
            f"{name} holds uint8 up to only {sample.max()}, where 255 would be certainty. They look like "
            f"percentages: divide by 100, and store them as floats. {insist}"
        )
    sample, usual = np.ascontiguousarray(sample[nearest]), tuple(own[c] for c in nearest)
    readings = _readings(sample, axes) if layout.assumed else [usual]
    squares = _squares(sample, axes)
    table = np.array([_open_squares(sample, reading, squares) for reading in readings])
    inverted = _is_inverted(sample, readings[table.sum(axis=1).argmin()], axes, squares)
    counts = table[:, int(inverted)]
    moved = usual not in readings or _clearly_fewer(counts.min(), counts[readings.index(usual)])
    if moved or inverted:
        best = readings[counts.argmin()] if moved else own
        faults = [f"its channels are the edges {format_offsets(best)}"] if moved else []
        faults += ["1 means boundary"] if inverted else []
        raise InputError(
            f"{name} states no layout, and by its values {' and '.join(faults)}. "
            f"Give {_options(best, inverted)}. {insist}"
        )
