"""The edges that are linear and treat each axis and each channel alone, such as upsampling."""

import functools
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from volnet.kernels.net import resampling
from volnet.kernels.net.jobs import address_of, cut_rows
from volnet.kernels.net.vectors import padded
from volnet.network.tuned.layer import Ending, Finishing
from volnet.network.tuned.memory import Arena, view


class Weights:
    """Along one axis, the `results` take these `shares` of the `sources`. `shape` counts both."""

    def __init__(
        self, results: np.ndarray, sources: np.ndarray, shares: np.ndarray, shape: tuple[int, int]
    ) -> None:
        self.shape, self._terms = shape, (results, sources, shares)
        order = np.lexsort((sources, results))
        order = order[shares[order] != 0]
        starts = np.searchsorted(results[order], np.arange(shape[0] + 1))
        self._tables = starts.astype(np.int64), sources[order].astype(np.int64), shares[order].astype("f4")
        self.record = tuple(map(address_of, self._tables))

    @functools.cached_property
    def transposed(self) -> "Weights":
        results, sources, shares = self._terms
        return Weights(sources, results, shares, self.shape[::-1])


@functools.lru_cache(maxsize=256)
def upsampling(mode: str, size: int, factor: int) -> Weights:
    """Voxels are cells, and past the outermost centres the values stay level."""
    fine = np.arange(size * factor)
    centres = fine // factor if mode == "nearest" else np.clip((fine + 0.5) / factor - 0.5, 0, size - 1)
    below, beyond = np.divmod(centres, 1)
    return Weights(np.r_[fine, fine], np.r_[below, below + 1], np.r_[1 - beyond, beyond], (len(fine), size))


def resample(x: Tensor, along: tuple[Weights, ...], ending: Ending, arena: Arena) -> Tensor:
    x, shape = arena.readable(x), (*x.shape[:2], *(weights.shape[0] for weights in along))
    rows = cut_rows(shape[0] * shape[2] * shape[3])
    finishing, run = Finishing(ending, shape, rows.pieces, arena), resampling.resample(ending.form)
    matrices = (weights.record for weights in along)
    run(rows.pieces, rows, *matrices, view(x), finishing.record, scratch=x.shape[4] * padded(x.shape[1]))
    return finishing.outcome()


class Resampling(NamedTuple):
    """A `gradients.Reader`, with weights along z, y and x."""

    along: tuple[Weights, ...]
    arena: Arena

    def forward(self, x: Tensor, *others: Any) -> tuple[Tensor, list[Tensor]]:
        return resample(x, self.along, Ending(), self.arena), []

    def backward(
        self, x: Tensor, kept: list[Tensor], gradient: Tensor, ending: Ending, needed: list[bool]
    ) -> list[Tensor | None]:
        return [resample(gradient, tuple(weights.transposed for weights in self.along), ending, self.arena)]
