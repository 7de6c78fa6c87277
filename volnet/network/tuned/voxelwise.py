"""Batch norm with its activation, and the other passes that treat each voxel alone."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from volnet.kernels.net import voxelwise
from volnet.kernels.net.finish import Form
from volnet.kernels.net.jobs import Rows, address_of, cut_rows
from volnet.kernels.net.vectors import padded
from volnet.network.tuned.layer import Ending, Finishing, Function, constants_table
from volnet.network.tuned.memory import Arena, view


def _run(
    formula: str, function: Function, volumes: list[Tensor], constants: list[Tensor | None], target: Tensor
) -> np.ndarray:
    """Apply a formula to readable `volumes`, and return its sums per piece of work and channel."""
    views, channels = tuple(map(view, (target, *(volumes * 3)[:3]))), target.shape[1]
    rows, table = Rows(views[0].rows, voxelwise.ROWS), constants_table(channels, constants, function)
    sums = np.empty((rows.pieces, voxelwise.MOST_SUMS, padded(channels)), np.float32)
    run = voxelwise.apply_formula(formula, function.name)
    run(rows.pieces, rows, padded(channels), views, address_of(table), address_of(sums))
    return sums[..., :channels]


def _total(sums: np.ndarray) -> Tensor:
    return torch.from_numpy(sums.sum(0, dtype=np.float64))


def apply_ending(sums: Tensor, ending: Ending, arena: Arena) -> Tensor:
    """For sums that no kernel of ours has made."""
    sums = arena.readable(sums)
    if ending.form == Form() and ending.bias is None and ending.target is None:
        return sums
    rows = cut_rows(view(sums).rows)
    finishing = Finishing(ending, sums.shape, rows.pieces, arena)
    voxelwise.apply_finish(ending.form)(rows.pieces, rows, view(sums), finishing.record)
    return finishing.outcome()


def scale(
    x: Tensor, centre: Tensor | None, factor: Tensor, shift: Tensor | None, function: Function, arena: Arena
) -> Tensor:
    """`function((x - centre) * factor + shift)`, with constants per channel."""
    y = arena.volume(x.shape)
    _run("scale", function, [arena.readable(x)], [centre, factor, shift], y)
    return y


def moments(x: Tensor, centre: Tensor | None = None) -> Tensor:
    """For each channel of a readable volume, the sums of `x - centre` and of its square."""
    return _total(_run("moments", Function(), [x], [centre], x))


class BatchNorm(torch.autograd.Function):
    """`function(norm(x))` for a norm in training, whose running statistics it updates."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, function: Function, arena: Arena
    ) -> Tensor:
        x, count = arena.readable(x), x.numel() // x.shape[1]
        # Summing squares around a guess of the mean keeps a large mean from swamping the variance.
        guess = x[:, :, x.shape[2] // 2, x.shape[3] // 2].mean((0, 2))
        first, second = moments(x, guess) * (1 / count)
        mean, variance = (guess + first).float(), (second - first**2).clamp_(min=0).float()
        norm.num_batches_tracked += 1
        rate = 1 / int(norm.num_batches_tracked) if norm.momentum is None else norm.momentum
        norm.running_mean.lerp_(mean, rate)
        norm.running_var.lerp_(variance * (count / (count - 1)), rate)
        narrowing = (variance + norm.eps).rsqrt()
        y = scale(x, mean, weight * narrowing, bias, function, arena)
        ctx.save_for_backward(x, y, weight, mean, narrowing)
        ctx.function, ctx.arena = function, arena
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, y, weight, mean, narrowing = ctx.saved_tensors
        volumes, count = [x, y, ctx.arena.readable(gradient)], x.numel() // x.shape[1]
        for_bias, moment = _total(_run("norm_sums", ctx.function, volumes, [mean], x)).float()
        factor, for_weight, for_x = weight * narrowing, moment * narrowing, ctx.arena.volume(x.shape)
        constants = [mean, factor, factor * for_bias / -count, factor * narrowing * for_weight / -count]
        _run("norm_gradient", ctx.function, volumes, constants, for_x)
        return for_x, for_weight, for_bias, None, None, None
