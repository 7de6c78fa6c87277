"""The few blocks from which labels of any size are read for their meaning."""

import itertools
import math

import numpy as np

from volnet.geometry import Box, triple
from volnet.volumes.cutting import cut, piece_shape
from volnet.volumes.volume import Volume

_WHOLE = 1 << 20  # a box of so many voxels is its own sample
_BLOCKS, _TRIES = 3, 24
_DECODED = 1 << 26  # the voxels that reading may decode, counted in whole chunks
_SEARCHED = 1 << 29


def sample_blocks(volume: Volume, box: Box, *, search: bool = True) -> list[tuple[Box, np.ndarray]]:
    """Up to three blocks of `box` that hold more than one value, the most varied first, or else any one.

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
