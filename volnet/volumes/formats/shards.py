"""The shards of a large store, which keep its files few. A cluster allows a user about a million."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

from volnet.geometry import Triple, triple
from volnet.volumes import VolumeInfo

FEW_FILES = 4096
SHARD_BYTES = 256 << 20  # before compression, with all channels. A writer holds a whole one


def doubled(shape: Triple, chunks: Triple) -> Iterator[Triple]:
    """`chunks`, and then twice as long along x, y and z in turn, as far as `shape`.

    That is the order of the bits in Neuroglancer's compressed Morton code.
    """
    yield chunks
    sizes, axes = list(chunks), itertools.cycle((2, 1, 0))
    while sizes != list(shape):
        if sizes[axis := next(axes)] < shape[axis]:
            sizes[axis] = min(2 * sizes[axis], shape[axis])
            yield triple(sizes)


def shard_shapes(
    info: VolumeInfo, chunks: Triple, block: Triple | None, *, any_multiple: bool = False
) -> list[Triple]:
    """What a file may hold, from one chunk up to a shard that leaves few files, or is as large as may be.

    Each shard divides `block`. Where a shard may be `any_multiple` of a chunk, that itself can be one.
    """

    def divides(part: Triple, whole: Triple) -> bool:
        return bool((np.equal(np.mod(whole, part), 0) | np.greater_equal(whole, info.shape)).all())

    larger = list(doubled(info.shape, chunks))[1:]
    if block:
        block = triple(map(min, block, info.shape))
        larger = [shape for shape in larger if divides(shape, block) and shape != block]
        larger += [block] * (
            divides(chunks, block) and (any_multiple or block in doubled(info.shape, chunks))
        )
    shapes, files_per_cell = [chunks], info.channels or 1
    for shape in larger:
        cells = math.prod(-(-size // step) for size, step in zip(info.shape, shapes[-1], strict=True))
        if cells * files_per_cell <= FEW_FILES or math.prod(shape) * info.voxel_bytes > SHARD_BYTES:
            break
        shapes, files_per_cell = [*shapes, shape], 1
    return shapes
