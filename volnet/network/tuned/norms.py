"""Group and instance norm at inference: one pass for the statistics, and one that scales and activates."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor, nn

from volnet.kernels.net import voxelwise
from volnet.kernels.net.jobs import Rows, View, address_of
from volnet.kernels.net.vectors import padded
from volnet.network.module import SectionNorm
from volnet.network.tuned import narrow
from volnet.network.tuned.layer import Function, constants_table
from volnet.network.tuned.memory import Arena, values, view

_SUMMED = 256  # voxels in float32. Longer sums of a ReLU's equal values drift by 1e-4.


class _Passes:
    """Over a part of a volume that has statistics of its own."""

    def __init__(self, x: View, target: View, guess: np.ndarray, function: Function) -> None:
        self._views, self._function = (target, x, x, x), function
        self._rows = Rows(x.rows, max(_SUMMED // x.width, 1))
        self._table, self._count = constants_table(len(guess), [], function), x.rows * x.width
        self._sums = np.empty((self._rows.pieces, voxelwise.MOST_SUMS, self._table.shape[1]), np.float32)
        self._constants = self._table[1:4, : len(guess)]  # centre, factor and shift
        self._constants[0] = guess

    def _run(self, formula: str, function: str) -> None:
        tables = address_of(self._table), address_of(self._sums)
        run = voxelwise.apply_formula(formula, function)
        run(self._rows.pieces, self._rows, self._table.shape[1], self._views, *tables)

    def moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Each channel's mean and variance. Summing around a guess keeps a large mean from swamping that."""
        self._run("moments", "identity")
        guess = self._constants[0]
        first, second = self._sums[..., : len(guess)].sum(0, np.float64) / self._count
        return guess + first, np.maximum(second - first * first, 0)

    def scale(self, *constants: np.ndarray) -> None:
        self._constants[:] = constants
        self._run("scale", self._function.name)


def _parts(x: Tensor, target: Tensor, function: Function, *, per_section: bool) -> Iterator[_Passes]:
    views, (depth, height), voxels = (view(x), view(target)), x.shape[2:4], values(x)
    depth = 1 if per_section else depth
    for n in range(len(x)):
        for z in range(0, x.shape[2], depth):
            source, result = (
                each._replace(address=each.at((n, z, 0, 0)), batch=1, depth=depth) for each in views
            )
            yield _Passes(source, result, voxels[n, :, z + depth // 2, height // 2].mean(1), function)


def means(x: Tensor, arena: Arena) -> Tensor:
    """Over z, y and x."""
    x, found = arena.readable(x), arena.volume((*x.shape[:2], 1, 1, 1))
    values(found)[..., 0, 0, 0] = [part.moments()[0] for part in _parts(x, x, Function(), per_section=False)]
    return found


def group_norm(x: Tensor, norm: nn.GroupNorm, function: Function, arena: Arena, *, in_place: bool) -> Tensor:
    folds = narrow.can_fold(x)
    x = arena.readable(narrow.folded(x) if folds else x)
    y = x if in_place and x.stride(4) >= padded(x.shape[1]) else arena.volume(x.shape)
    channels = np.arange(x.shape[1]) % norm.num_channels
    groups, size = channels // (norm.num_channels // norm.num_groups), x.shape[1] // norm.num_groups
    weight, bias = values(norm.weight)[channels], values(norm.bias)[channels]
    for part in _parts(x, y, function, per_section=isinstance(norm, SectionNorm)):
        own, variances = part.moments()
        mean = np.bincount(groups, own)[groups] / size
        variance = np.bincount(groups, variances + (own - mean) ** 2)[groups] / size
        part.scale(mean, weight / np.sqrt(variance + norm.eps), bias)
    return narrow.unfolded(y, norm.num_channels) if folds else y
