"""The ZALIS weights of a batch. They lie on a spanning tree at most, so they are kept as a list."""

from collections.abc import Iterator

import numpy as np
import torch

from volnet.affinities.zalis import zalis
from volnet.kernels.graph.running import run, using_threads
from volnet.spec.training import Zalis
from volnet.targets.codes import UNKNOWN
from volnet.training.objectives.objective import Objective

Listed = tuple[np.ndarray, np.ndarray, np.ndarray]


def bottlenecks(values: np.ndarray, codes: np.ndarray, objective: Objective, settings: Zalis) -> Listed:
    """Flat places in `(n, c, z, y, x)` values, whether each should join (1) or part (0), and its weight."""

    def listed(index: int) -> Listed:
        parts = _of_patch(values[index], codes[index], objective, settings)
        places, joined, pairs = map(np.concatenate, zip(*parts, strict=True))
        total = max(pairs.sum(), 1) if settings.norm == "mean" else 1
        return places + index * values[0].size, joined, (pairs / total).astype(np.float32)

    with using_threads(torch.get_num_threads()):
        patches = run(listed, [(index,) for index in range(len(values))])
    places, joined, pairs = map(np.concatenate, zip(*patches, strict=True))
    return places, joined, pairs


def _of_patch(
    values: np.ndarray, codes: np.ndarray, objective: Objective, settings: Zalis
) -> Iterator[Listed]:
    reading, offsets, depth = objective.reading, None, len(codes)
    assert reading
    if reading.offsets:  # paths use only the edges between neighbours
        channels = np.flatnonzero(np.abs(reading.offsets).sum(axis=1) == 1)
        offsets = [reading.offsets[channel] for channel in channels]
    else:
        channels = np.array([reading.channels])
        depth = 1 if objective.target.per_section else depth  # a map's edges along z must not count then
    for first in range(0, len(codes), depth):
        part = codes[first : first + depth]
        found = zalis(
            values[channels if offsets else reading.channels, first : first + depth],
            np.maximum(part, 0),
            settings.constrained,
            mask=part != UNKNOWN,
            normalization="none" if settings.norm == "mean" else settings.norm,
            layout=reading.layout,
            offsets=offsets,
        )
        for joined, counts in enumerate((found.merger.ravel(), found.splitter.ravel())):
            counted = np.flatnonzero(counts != 0)
            channel, voxel = np.divmod(counted, part.size)
            places = channels[channel] * codes.size + first * codes[0].size + voxel
            yield places, np.full(len(places), joined, np.float32), counts[counted]
