"""One edge's convolution on its chosen plans, with its ending fused and its gradients."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from volnet.geometry import Box, triple
from volnet.network.tuned.direct import Taps
from volnet.network.tuned.layer import Ending, Function, Layer, Method
from volnet.network.tuned.memory import Arena
from volnet.network.tuned.tuning import Pass, choose, methods
from volnet.network.tuned.voxelwise import activation_gradient, moments


@dataclass
class Convolver:
    """Runs an edge's layer, which differs from call to call only in its size."""

    edge: str
    engine: str
    choices: dict[str, str]  # the net's record of plans, shared by its edges
    arena: Arena
    _kept: tuple[Method, Tensor, Tensor] | None = field(default=None, repr=False)

    def __call__(self, layer: Layer, x: Tensor, weight: Tensor, ending: Ending) -> Tensor:
        tensors = (x, weight, ending.bias, ending.addend)
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            return _Convolution.apply(layer, self, ending.function, *tensors)
        return self.forward(layer, x.detach(), weight.detach(), ending, "infer")

    def forward(self, layer: Layer, x: Tensor, weight: Tensor, ending: Ending, purpose: Pass) -> Tensor:
        method = self._method(layer, purpose, x, weight)
        return method.convolve(layer, x, self._filters(method, weight, purpose), ending, self.arena)

    def input_gradient(self, layer: Layer, x: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
        if layer.stride == (1, 1, 1):
            flipped = weight.transpose(0, 1).flip(2, 3, 4)
            return self.forward(layer.reversed(triple(x.shape[2:])), gradient, flipped, Ending(), "backward")
        inner = Box.of(x.shape[2:], layer.pad)
        shape = (*x.shape[:2], *map(max, layer.extent, inner.stop))
        spare = triple(n - extent for n, extent in zip(shape[2:], layer.extent, strict=True))
        whole = torch.conv_transpose3d(gradient, weight, None, layer.stride, 0, spare, 1, layer.dilation)
        return whole[..., *inner.slices]

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor) -> Tensor:
        return self._method(layer, "weights", x, gradient).weight_gradient(layer, x, gradient, self.arena)

    def _filters(self, method: Method, weight: Tensor, purpose: Pass) -> Tensor:
        """At inference they are kept until the weights change, which only a comparison can tell."""
        if purpose != "infer":
            self._kept = None
            return method.filters(weight, self.arena)
        if not (self._kept and self._kept[0] == method and torch.equal(self._kept[1], weight)):
            self._kept = None
            self._kept = method, weight.clone(), method.filters(weight, self.arena).clone()
        return self._kept[2]

    def _method(self, layer: Layer, purpose: Pass, x: Tensor, other: Tensor) -> Method:
        """`other` is the weight or, for the weights' gradient, the output's gradient."""
        known, arena = methods(layer.kernel, layer.stride), self.arena

        def trial(plan: str, part: Layer) -> Callable[[], object]:
            method, some = known[plan], x[: part.batch, :, *Box.of(part.extent).slices]
            if purpose == "weights":
                gradient = other[: part.batch, :, *Box.of(part.size).slices]
                return lambda: method.weight_gradient(part, some, gradient, arena)
            if purpose == "infer":
                filters = method.filters(other, arena)
                return lambda: method.convolve(part, some, filters, Ending(), arena)
            return lambda: method.convolve(part, some, method.filters(other, arena), Ending(), arena)

        key = f"{self.edge} {purpose} {'x'.join(map(str, (layer.batch, *layer.size)))}"
        # A stored plan may be unknown, since it can come from another version.
        if self.engine != "auto" or self.choices.get(key) not in known:
            self.choices[key] = choose(self.engine, layer, purpose, trial)
        return known[self.choices[key]]


class Spreader(Convolver):
    """A transposed convolution whose stride is its size. Its layer is the 1x1x1 one of a single phase."""

    def forward(self, layer: Layer, x: Tensor, weight: Tensor, ending: Ending, purpose: Pass) -> Tensor:
        method = Taps(triple(weight.shape[2:]))
        return method.convolve(layer, x, self._filters(method, weight, purpose), ending, self.arena)

    def input_gradient(self, layer: Layer, x: Tensor, weight: Tensor, gradient: Tensor) -> Tensor:
        filters = Taps().filters(weight, self.arena)
        return Taps().convolve(_gathering(layer, gradient), gradient, filters, Ending(), self.arena)

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor) -> Tensor:
        return Taps().weight_gradient(_gathering(layer, gradient), gradient, x, self.arena)


def _gathering(layer: Layer, gradient: Tensor) -> Layer:
    """The strided convolution of which a spreading one is the transpose."""
    size = triple(fine // coarse for fine, coarse in zip(gradient.shape[2:], layer.size, strict=True))
    return replace(layer, inputs=layer.outputs, outputs=layer.inputs, kernel=size, stride=size)


class _Convolution(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: Layer, convolver: Convolver, function: Function, *tensors: Any) -> Tensor:
        x, weight, bias, addend = tensors
        y = convolver.forward(layer, x, weight, Ending(bias, addend, function), "forward")
        ctx.save_for_backward(x, weight, None if function.name == "identity" else y)
        ctx.function, ctx.layer, ctx.convolver = function, layer, convolver
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight, y), layer, convolver = ctx.saved_tensors, ctx.layer, ctx.convolver
        needs_x, needs_weight, needs_bias, needs_addend = ctx.needs_input_grad[3:]
        gradient, for_bias = convolver.arena.readable(gradient), None
        if y is not None:
            gradient, for_bias = activation_gradient(gradient, y, ctx.function, convolver.arena)
        elif needs_bias:
            for_bias = moments(gradient)[0].float()
        for_weight = convolver.weight_gradient(layer, x, gradient) if needs_weight else None
        for_x = convolver.input_gradient(layer, x, weight, gradient) if needs_x else None
        for_addend = gradient if needs_addend else None
        return None, None, None, for_x, for_weight, for_bias if needs_bias else None, for_addend
