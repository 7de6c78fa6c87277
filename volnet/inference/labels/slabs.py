"""Predict and make fragments slab by slab, so that only a few layers of the prediction are on the disk.

Fragments are all that later stages need. The slabs follow each other along the axis with the most blocks:

    predicted blocks    | 1 | 1 | 2 | 2 | 3 | 3 |      the slab in which each is made
    fragments' blocks   |  1  |  2  |  2  |  3  |      the first that has all they read, with their context
    deleted after       | 1 | 2 | 2 | 2 | 3 | 3 |      the last that reads it

No voxel is predicted twice, so the labels are those of the whole prediction. The first slab also has the few
blocks that the survey of the prediction samples.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from volnet.affinities.checks import sample_boxes
from volnet.geometry import Box
from volnet.inference.labels.stack import Stack
from volnet.inference.plan import Plan
from volnet.jobs.stages import Cost, Stage
from volnet.jobs.stores import InFiles
from volnet.jobs.tiling import Tiling

SLAB_BYTES = 1 << 30
_MOST_SLABS = 64
_BLOCKS_PER_WORKER = 16  # in each slab, so that waiting for its last block costs little


def count_slabs(predicted: Tiling, nbytes: int, workers: int) -> int:
    shared = len(predicted) // (_BLOCKS_PER_WORKER * workers) if workers > 1 else _MOST_SLABS
    return max(min(nbytes // SLAB_BYTES, max(predicted.counts), shared, _MOST_SLABS), 1)


def in_slabs(
    predicting: Stage, fragments: Stage, count: int, stack: Stack, plan: Plan, store: InFiles, tiling: Tiling
) -> list[Stage]:
    """The two stages as steps. `tiling` is that of the fragments."""
    axis, source = store.axis, stack.source(store)
    edges = [_edges(plan.tiling, functools.partial(stack.share, plan), along) for along in range(3)]
    (starts, stops), needed = edges[axis], _edges(tiling, lambda at: source.needed(tiling[at]), axis)
    slab_of_layer = np.arange(len(starts)) * count // len(starts)
    # For each layer of the fragments' blocks, the first and last predicted one that it reads.
    first = np.searchsorted(stops, needed[0], "right")
    last = (np.searchsorted(starts, needed[1]) - 1).clip(0)
    labelled = slab_of_layer[last]
    deleted = slab_of_layer.copy()
    for begin, end, slab in zip(first, last, labelled, strict=True):
        deleted[begin : end + 1] = slab

    predicted = _by_block(slab_of_layer, plan.tiling, axis)
    for box in sample_boxes(store.info.shape):
        predicted[stack.touching(plan, box)] = 0
    sizes = np.ravel(math.prod(np.ix_(*(stop - start for start, stop in edges)))) * store.info.voxel_bytes
    labelled, freed = _by_block(labelled, tiling, axis), _by_block(deleted, plan.tiling, axis)

    steps = []
    for slab in range(count):
        own, gone = predicted == slab, freed == slab
        kept = Cost(disk=int(sizes[own].sum()), files=int(own.sum()))
        given_back = Cost(disk=-int(sizes[gone].sum()), files=-int(gone.sum()))
        delete = functools.partial(_delete, store, starts[deleted == slab].tolist())
        made = [
            _some(predicting, np.flatnonzero(own), kept),
            _some(fragments, np.flatnonzero(labelled == slab)),
            Stage(
                "delete",
                "Deleting",
                1,
                delete,
                cost=functools.partial(replace, given_back),
                part_of=fragments.group,
            ),
        ]
        steps += made if count == 1 else [_of_slab(step, slab, count, predicting.name) for step in made]
    # A script may ask for the stage by its name, whatever the volume's size.
    return steps if count == 1 else [*steps, Stage(fragments.group, fragments.title, 0)]


def _edges(tiling: Tiling, box: Callable[[int], Box], axis: int) -> np.ndarray:
    """Where the boxes of each layer of blocks start and stop."""
    stride = math.prod(tiling.counts[axis + 1 :])
    boxes = [box(layer * stride) for layer in range(tiling.counts[axis])]
    return np.array([(each.start[axis], each.stop[axis]) for each in boxes]).T


def _by_block(by_layer: np.ndarray, tiling: Tiling, axis: int) -> np.ndarray:
    return np.broadcast_to(
        np.expand_dims(by_layer, np.delete(range(3), axis).tolist()), tiling.counts
    ).flatten()


def _delete(store: InFiles, starts: list[int], *_: object) -> None:
    store.delete(starts)


def _some(stage: Stage, tasks: np.ndarray, kept: Cost | None = None) -> Stage:
    """Those tasks of a stage, with their share of its cost, unless it is known what they have `kept`."""
    share, box = len(tasks) / stage.count, stage.box
    assert box

    def cost() -> Cost:
        whole = stage.cost()
        own = kept or Cost(disk=round(whole.disk * share), files=round(whole.files * share))
        return replace(own, seconds=whole.seconds * share, memory=whole.memory)

    return replace(
        stage,
        count=len(tasks),
        read=lambda index: stage.read(tasks.item(index)),
        compute=lambda index, data: stage.compute(tasks.item(index), data),
        write=lambda index, result: stage.write(tasks.item(index), result),
        box=lambda index: box(tasks.item(index)),
        cost=cost,
        seconds=stage.seconds * share,
    )


def _of_slab(step: Stage, slab: int, count: int, group: str) -> Stage:
    title = f"{step.title} ({slab + 1} of {count})"
    return replace(step, name=f"{step.name}-{slab + 1}", title=title, part_of=group)
