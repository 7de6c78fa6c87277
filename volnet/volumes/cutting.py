"""Cutting a volume into chunks for storage, pieces small enough to stream, and samples of the whole."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from volnet.geometry import Box, Triple, triple
from volnet.volumes.volume import Volume, VolumeInfo
from volnet.volumes.writer import Writer

CHUNK_BYTES = 2 << 20
PIECE_BYTES = 32 << 20
_WHOLE = 1 << 20  # a box of so many voxels is its own sample
_BLOCKS, _TRIES = 3, 24
_DECODED = 1 << 26  # the voxels that reading may decode, counted in whole chunks
_SEARCHED = 1 << 29
SHOWN_VOXELS = 1 << 30


def default_chunks(info: VolumeInfo) -> Triple:
    """Chunks of at most 2 MB a channel, about as long in nm on every axis."""
    chunks, size = [1, 1, 1], info.voxel_size or (1, 1, 1)
    while 2 * math.prod(chunks) * info.dtype.itemsize <= CHUNK_BYTES:
        if not (short := [axis for axis in (2, 1, 0) if chunks[axis] < info.shape[axis]]):
            break
        chunks[min(short, key=lambda axis: chunks[axis] * size[axis])] *= 2
    return triple(map(min, chunks, info.shape))


def chunks_within(info: VolumeInfo, block: Triple) -> Triple:
    """Chunks that divide `block`, and are as near the usual size as its factors allow."""
    chunks, size = list(map(min, block, info.shape)), info.voxel_size or (1, 1, 1)
    while math.prod(chunks) * info.dtype.itemsize > CHUNK_BYTES:
        cuts = [(axis, by) for axis in range(3) for by in (2, 3, 5, 7) if chunks[axis] % by == 0]
        if not cuts:
            break
        axis, by = max(cuts, key=lambda cut: chunks[cut[0]] * size[cut[0]] / cut[1])
        chunks[axis] //= by
    return triple(chunks)


def piece_shape(shape: Triple, voxel_bytes: int, grain: Sequence[int], budget: int = PIECE_BYTES) -> Triple:
    """Whole grains within `budget` bytes, and at least one. Rows grow first, as files hold them."""
    piece = list(map(min, grain, shape))
    for axis in (2, 1, 0):
        times = max(budget // (math.prod(piece) * voxel_bytes), 1)
        piece[axis] = min(piece[axis] * times, shape[axis])
    return triple(piece)


def cut(box: Box, shape: Triple) -> Iterator[Box]:
    """The boxes of `shape` that fill `box`, in scan order. Those at its far faces are smaller."""
    for start in itertools.product(*map(range, box.start, box.stop, shape)):
        yield Box.of(shape, start).intersect(box)


def chunks_in(index: Sequence[slice], steps: Sequence[int]) -> Iterator[Iterator[tuple[Any, ...]]]:
    """Each chunk that a region of any rank meets: its cell, and their overlap in the region and in itself."""

    def along(span: slice, step: int) -> Iterator[tuple[int, slice, slice]]:
        for at in range(span.start // step, -(-span.stop // step)):
            a, b = max(at * step, span.start), min((at + 1) * step, span.stop)
            yield at, slice(a - span.start, b - span.start), slice(a - at * step, b - at * step)

    return (zip(*axes, strict=True) for axes in itertools.product(*map(along, index, steps)))


def pieces(info: VolumeInfo, grain: Sequence[int] | None = None) -> list[Box]:
    """Boxes that cover a volume, each of whole chunks and light enough to hold."""
    return list(cut(info.box, piece_shape(info.shape, info.voxel_bytes, grain or info.chunks or (1, 1, 1))))


def samples(info: VolumeInfo, count: int = 5, voxels: int = 1 << 18) -> list[Box]:
    """A few small boxes along the volume's diagonal, which stand for the whole."""
    depth = min(info.shape[0], 4)
    side = math.isqrt(voxels // depth)
    shape = np.minimum(info.shape, (depth, side, side))
    starts = {triple((np.subtract(info.shape, shape) * at).astype(int)) for at in np.linspace(0, 1, count)}
    return [Box.of(shape, start) for start in sorted(starts)]


def read_samples(volume: Volume | Writer, **size: int) -> list[np.ndarray]:
    """The voxels of the `samples` of a volume, or of an output that is being written."""
    return [volume.read(box) for box in samples(volume.info, **size)]


def read_until_shown(volume: Volume, *, thorough: bool) -> Iterator[np.ndarray]:
    """The samples, and if `thorough` then shuffled pieces, until enough of them hold more than 0."""
    yield from map(volume.read, samples(volume.info))
    boxes, shown = pieces(volume.info) if thorough else [], 0
    for index in np.random.default_rng(0).permutation(len(boxes)):
        yield (values := volume.read(boxes[index]))
        if (shown := shown + boxes[index].size * bool(values.any())) >= SHOWN_VOXELS:
            return


def sample_blocks(volume: Volume, box: Box, *, search: bool = True) -> list[tuple[Box, np.ndarray]]:
    """Up to three blocks of labels that hold more than one value, the most varied first, or else any one.

    With `search`, labels so sparse that the blocks miss them are looked for from the start of `box` on.
    """
    if box.size <= _WHOLE:
        return [(box, volume.read(box))]
    chunks = np.array(volume.info.chunks or (1, 1, 1))
    depth = min(box.shape[0], max(min(12, _DECODED // 2 // math.prod(chunks[1:])), 2))
    shape = np.minimum(box.shape, (depth, *[192 if depth > 2 else 512] * 2))
    cost = math.prod(-(-shape // chunks) * chunks)
    # Multiples of these three spread evenly over a cube. No block is central, where a flip changes least.
    places = (0.3 + np.arange(_TRIES)[:, None] * [0.8192, 0.6710, 0.5497]) % 1
    found: list[tuple[int, Box, np.ndarray]] = []
    for place in places[: max(_DECODED // cost, 2)]:
        part = Box.of(shape, triple((place * (box.shape - shape)).astype(int))).shift(box.start)
        block = volume.read(part)
        found.append((int(np.count_nonzero(block[..., 1:] != block[..., :-1])), part, block))
        found = sorted(found, key=lambda each: -each[0])[:_BLOCKS]
        if len(found) == _BLOCKS and found[-1][0]:
            break
    if search and not found[0][0] and not found[0][2].any():
        piece = piece_shape(box.shape, volume.info.voxel_bytes, volume.info.chunks or (1, 1, 1))
        searched = Box.of(np.minimum(box.shape, np.multiply(piece, 1024)), box.start)
        for part in itertools.islice(cut(searched, piece), max(_SEARCHED // math.prod(piece), 1)):
            if (block := volume.read(part)).any():
                first = np.add(np.unravel_index((block != 0).argmax(), block.shape), part.start)
                part = Box.of(shape, triple(np.clip(first - shape // 4, box.start, box.stop - shape)))
                return [(part, volume.read(part))]
    return [(part, block) for changes, part, block in found if changes] or [found[0][1:]]
