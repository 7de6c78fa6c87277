"""Lets a layer's input gradient do, as it is written, what would otherwise be passes of their own.

A layer that reads a node adds the gradients from the node's later readers to its own. The first reader also
carries that sum back through the node's activation and bias:

    layer -> value -+-> first reader -> value again -> second reader -> value again
                    '-> `_Ended` -> the node's tensor, for whatever else reads it

All these are the same memory. They differ only in what autograd takes their gradient to mean.
"""

from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from volnet.kernels.net.threads import rest
from volnet.network.tuned.layer import Ending, Function
from volnet.network.tuned.memory import Arena
from volnet.network.tuned.voxelwise import apply_ending

_NEXT = "volnet_reading"  # an attribute of a node's tensor


class Reading(NamedTuple):
    """A tensor whose gradient is expected to have gone back through `function(... + bias)`."""

    tensor: Tensor
    bias: Tensor | None = None
    function: Function = Function()


class Reader(Protocol):
    """An operation on a node's value and on other tensors, such as weights."""

    @property
    def arena(self) -> Arena: ...

    def forward(self, x: Tensor, *others: Any) -> tuple[Tensor, list[Tensor]]:
        """The result, and what `backward` needs besides `x`."""

    def backward(
        self, x: Tensor, kept: list[Tensor], gradient: Tensor, ending: Ending, needed: list[bool]
    ) -> list[Tensor | None]:
        """The gradients of `x`, with this ending, and of the others. Only those `needed` must be there."""


def read(reader: Reader, x: Tensor, *others: Tensor | None) -> Tensor:
    """Run a reader under autograd."""
    if not (torch.is_grad_enabled() and hasattr(x, _NEXT)):
        return _Read.apply(*Reading(x), reader, *others)[0]
    result, again = _Read.apply(*getattr(x, _NEXT), reader, *others)
    setattr(x, _NEXT, Reading(again))
    return result


def ended(reading: Reading, arena: Arena) -> Tensor:
    """The tensor with an ordinary gradient."""
    y = _Ended.apply(*reading, arena)
    setattr(y, _NEXT, reading)
    return y


def plainly(x: Tensor) -> Tensor:
    """`x` for an operation that is no reader. An earlier reader may still add its gradient."""
    reading = getattr(x, _NEXT, None)
    return reading.tensor if reading and reading.bias is None and reading.function == Function() else x


def _ending_back(ctx: Any, x: Tensor, later: Tensor | None = None) -> Ending:
    bias = torch.empty(x.shape[1], dtype=x.dtype) if ctx.needs_input_grad[1] else None
    return Ending(bias, later, ctx.function, None if bias is None and ctx.function == Function() else x)


class _Read(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, bias: Tensor | None, function: Function, reader: Reader, *others: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        y, kept = reader.forward(x, *others)
        ctx.save_for_backward(x, *kept)
        ctx.set_materialize_grads(False)
        ctx.function, ctx.reader = function, reader
        return y, x

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None, later: Tensor | None) -> tuple[Tensor | None, ...]:
        (x, *kept), arena = ctx.saved_tensors, ctx.reader.arena
        needs_x, needs_bias, _, _, *needed = ctx.needs_input_grad
        if gradient is not None:
            ending = _ending_back(ctx, x, later)
            found = ctx.reader.backward(
                x, kept, arena.readable(gradient), ending, [needs_x or needs_bias, *needed]
            )
            if not needs_x:  # the net's first layer
                rest()
            return found[0], ending.bias, None, None, *found[1:]
        if later is not None:  # the result went unused
            ending = _ending_back(ctx, x)
            return apply_ending(later, ending, arena), ending.bias, None, None, *[None] * len(needed)
        return (None,) * len(ctx.needs_input_grad)


class _Ended(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, bias: Tensor | None, function: Function, arena: Arena) -> Tensor:
        ctx.save_for_backward(None if function.name == "identity" else y)
        ctx.set_materialize_grads(False)
        ctx.function, ctx.arena = function, arena
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        gradient, (y,) = ctx.arena.readable(gradient), ctx.saved_tensors
        ending = _ending_back(ctx, gradient if y is None else y)
        return apply_ending(gradient, ending, ctx.arena), ending.bias, None, None
