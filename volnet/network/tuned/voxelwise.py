"""Batch norm with its activation, and the other passes that treat each voxel alone."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from volnet.kernels.net import voxelwise
from volnet.kernels.net.vectors import padded
from volnet.network.tuned.layer import Function, constants_table
from volnet.network.tuned.memory import Arena, address, view


def _run(
    formula: str,
    function: Function,
    volumes: list[Tensor],
    constants: list[Tensor | None],
    arena: Arena,
    target: Tensor | None = None,
) -> Tensor:
    """Apply one of `kernels.net.voxelwise`'s formulas, and return its sums per piece of work and channel."""
    volumes = [arena.readable(volume) for volume in volumes]
    batch, channels, depth, height, _ = volumes[0].shape
    pieces, floats = -(-batch * depth * height // voxelwise.ROWS), padded(channels)
    sums = torch.zeros(pieces, voxelwise.MOST_SUMS, floats, dtype=torch.float32)
    table = constants_table(channels, constants, function)
    first, second, third = map(view, (volumes * 3)[:3])
    routine = voxelwise.formula_row(formula, function.name)
    written = first if target is None else view(target)
    voxelwise.run_rows(
        voxelwise.Voxelwise(routine, first, second, third, written, address(table), address(sums), floats)
    )
    return sums[..., :channels]


def _total(sums: Tensor) -> Tensor:
    return sums.sum(0, dtype=torch.float64)


def add(x: Tensor, y: Tensor, arena: Arena) -> Tensor:
    total = arena.volume(x.shape)
    _run("add", Function(), [x, y], [], arena, total)
    return total


def scale(
    x: Tensor, centre: Tensor | None, factor: Tensor, shift: Tensor | None, function: Function, arena: Arena
) -> Tensor:
    """`function((x - centre) * factor + shift)`, with constants per channel."""
    y = arena.volume(x.shape)
    _run("scale", function, [x], [centre, factor, shift], arena, y)
    return y


def activation_gradient(
    gradient: Tensor, y: Tensor, function: Function, arena: Arena
) -> tuple[Tensor, Tensor]:
    """The gradient before the function whose result was `y`, and its sum per channel."""
    before = arena.volume(y.shape)
    sums = _run("activation_gradient", function, [gradient, y], [], arena, before)
    return before, _total(sums)[0].float()


def channel_sums(x: Tensor, arena: Arena) -> Tensor:
    return _total(_run("moments", Function(), [x], [None], arena))[0].float()


def _mean_and_variance(x: Tensor, arena: Arena) -> tuple[Tensor, Tensor]:
    # Summing squares around a guess of the mean keeps a large mean from swamping the variance.
    guess = x[:, :, x.shape[2] // 2, x.shape[3] // 2].mean((0, 2))
    first, second = _total(_run("moments", Function(), [x], [guess], arena)) * (x.shape[1] / x.numel())
    return (guess + first).float(), (second - first**2).clamp_(min=0).float()


class BatchNorm(torch.autograd.Function):
    """`function(norm(x))` for a norm in training, whose running statistics it updates."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, norm: Any, function: Function, arena: Arena
    ) -> Tensor:
        x, count = arena.readable(x), x.numel() // x.shape[1]
        mean, variance = _mean_and_variance(x, arena)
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
        volumes, count = [ctx.arena.readable(gradient), y, x], math.prod(x.shape) // x.shape[1]
        for_bias, moment = _total(_run("norm_sums", ctx.function, volumes, [mean], ctx.arena)).float()
        factor, for_weight, for_x = weight * narrowing, moment * narrowing, ctx.arena.volume(x.shape)
        constants = [mean, factor, factor * narrowing * for_weight / -count, factor * for_bias / -count]
        _run("norm_gradient", ctx.function, volumes, constants, ctx.arena, for_x)
        return for_x, for_weight, for_bias, None, None, None
