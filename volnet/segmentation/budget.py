"""How much memory the steps of a segmentation in blocks take, and the blocks that fit."""

import functools
import logging
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple, format_shape, triple
from volnet.machine import format_bytes, usable_memory
from volnet.segmentation.methods.base import Method
from volnet.segmentation.source import Source

log = logging.getLogger(__name__)

LIBRARY_BYTES = 300 << 20  # what the process holds before any voxel
_LARGEST_BLOCK = 2**26  # voxels. Larger ones save little context, and a kill loses more
_SMALLEST_SHARE = 2**18  # voxels that are worth a worker
_SMALLEST_SIDE = 8

# The bytes at the peak, for as many fragments as predictions for FIB-25 have, with some to spare.
PIECE_BYTES, _FRAGMENT_BYTES, WRITTEN_BYTES = 48, 48, 20
_NARROW_CONTACT_BYTES, _WIDE_CONTACT_BYTES, _SAVED_CONTACT_BYTES = 72, 104, 200
_HISTOGRAM_BYTES = 1024
NODE_BYTES, LINK_BYTES = 240, 200  # to join a cell's regions, and a link between cells with its nodes
_SWEPT_CONTACT_BYTES = 176
_MEASURED_CONTACT_BYTES = 160  # while a block's are summed
_ABSORBING_BYTES = 52  # for --min-size's wide copy of the contacts, which only agglomeration makes few


def default_memory() -> int:
    return min(usable_memory() // 2, 4 << 30)


def spare(memory: int) -> int:
    """What the libraries leave of so much memory. A limit that they alone would break is for the rest."""
    return max(memory - LIBRARY_BYTES, memory // 2)


def _suggested(needed: int) -> str:
    """A value of --memory that leaves `needed` bytes to spare."""
    memory = min(needed + LIBRARY_BYTES, 2 * needed)
    return f"{math.ceil(memory / 2**30)}G" if memory > 2**30 else f"{math.ceil(memory / 2**20)}M"


def block_bytes(source: Source, block: Triple) -> int:
    """The memory that labelling a block takes, while the next is read."""
    info, contacts = source.first.info, source.fragment_density[1]
    voxels = math.prod(np.minimum(block + source.margin, info.shape).tolist())
    stored = sum(volume.info.voxel_bytes for volume in source.volumes.values())
    work = source.method.voxel_bytes(len(source.layout.offsets) if source.layout else 0)
    work += 4 * bool(source.mask) + 8 * bool(source.fragments) + int(_MEASURED_CONTACT_BYTES * contacts)
    if source.method.scoring.histograms:
        work += int(_HISTOGRAM_BYTES * max(contacts, 1 / 16))
    return voxels * (2 * stored + (info.channels or 3) + work)


def contact_bytes(method: Method, *, narrow: bool = False, saved: bool = False) -> int:
    """The memory that merging takes for each contact. With `saved`, for the whole graph."""
    narrow = narrow and not method.scoring.whole_marks
    table = _SAVED_CONTACT_BYTES if saved else _NARROW_CONTACT_BYTES if narrow else _WIDE_CONTACT_BYTES
    absorbs = method.absorbs and not method.merges
    return table + _HISTOGRAM_BYTES * method.scoring.histograms + _ABSORBING_BYTES * absorbs


def swept_bytes(histograms: bool) -> int:
    """The memory for each contact that a part of the tree merges, with the regions at its ends."""
    return _SWEPT_CONTACT_BYTES + 2 * _HISTOGRAM_BYTES * histograms


def graph_bytes(fragments: float, pieces: float, contacts: float, each: int) -> int:
    """The memory that merging takes, at `contact_bytes` for `each` contact."""
    wide_indices = 36 * (contacts >= 2**30)
    return int(fragments * _FRAGMENT_BYTES + 4 * pieces + contacts * (each + wide_indices))


def saved_graph_bytes(fragments: float, pieces: float, rows: int) -> int:
    """The memory that cutting a graph file takes. A fragment's name and merge take about as much as a row."""
    return graph_bytes(fragments, pieces, rows + fragments, _SAVED_CONTACT_BYTES)


def fit_block(
    shape: Triple,
    grain: Triple,
    context: Triple,
    needs: Callable[[Triple], int],
    memory: int,
    workers: int = 1,
) -> Triple:
    """The largest even blocks, of whole grains if they can be, that `needs` puts within the memory.

    A volume that is worth it gets a block for each worker.
    """
    largest = min(max(math.prod(shape) // workers, _SMALLEST_SHARE), _LARGEST_BLOCK)
    block = list(shape)
    for unit in (grain, triple(_SMALLEST_SIDE)):
        while needs(triple(block)) > spare(memory) or math.prod(block) > largest:
            if not (axes := [axis for axis in range(3) if block[axis] > unit[axis]]):
                break
            axis = max(axes, key=lambda axis: block[axis] / max(context[axis], 4))
            grains = -(-shape[axis] // unit[axis])
            count = -(-grains // ((block[axis] - 1) // unit[axis]))
            block[axis] = -(-grains // count) * unit[axis]
        if needs(triple(block)) <= spare(memory):
            return triple(block)
    raise InputError(
        f"--memory {format_bytes(memory)} is too little even for blocks of {format_shape(block)} with their "
        f"context. Give at least --memory {_suggested(needs(triple(block)))}."
    )


def plan_block(
    source: Source,
    given: Triple | None,
    memory: int | None,
    default: int,
    grain: Triple,
    workers: int = 1,
    graph: float = 0.0,
) -> Triple:
    """The blocks in which to label: those `given`, or those for `memory`, or for the `default` of that.

    A block's `graph` takes so many bytes for each voxel.
    """
    shape, method = source.box.shape, source.method

    def needs(block: Triple) -> int:
        return max(block_bytes(source, block), int(graph * method.exact * math.prod(block)))

    planned = functools.partial(fit_block, shape, grain, source.context, needs, memory or default)
    if given is None and method.exact:
        return planned(workers)
    block = Box.of(given or shape).intersect(source.box).shape
    if not MemoryLimit(memory).holds(needs(block)):
        what = "blocks of" if given else f"labels by {method.name} of all"
        remedy = "a smaller --block" if given else f"--block, which makes {method.name} an approximation"
        limit = MemoryLimit(memory, f"Or give {remedy}, such as {','.join(map(str, planned()))}.")
        limit.require(needs(block), f"{what} {format_shape(block)} voxels")
    if block != shape and not method.exact:
        log.info("In blocks, %s only approximates the labels of the whole volume.", method.name)
    return block


@dataclass(frozen=True)
class MemoryLimit:
    """What the user gave, or else all there is."""

    memory: int | None
    remedy: str = ""

    def holds(self, needed: int) -> bool:
        return needed <= spare(self.memory or usable_memory())

    def require(self, needed: int, what: str) -> None:
        if not self.holds(needed):
            raise InputError(
                f"The {what} would take about {format_bytes(needed)}, and the limit is "
                f"{format_bytes(self.memory or usable_memory())}. Give --memory {_suggested(needed)} on a "
                f"machine that has it. {self.remedy}".strip()
            )
