"""One edge's convolution on its chosen plans, with its ending fused and its gradients."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from volnet.geometry import Box, triple
from volnet.network.tuned import gradients
from volnet.network.tuned.direct import Taps
from volnet.network.tuned.layer import Ending, Function, Layer, Method
from volnet.network.tuned.memory import Arena, values
from volnet.network.tuned.tiled import Tiled
from volnet.network.tuned.tuning import Pass, choose, methods
from volnet.network.tuned.voxelwise import apply_ending


@dataclass
class Convolver:
    """Runs an edge's layer, which differs from call to call only in its size."""

    edge: str
    engine: str
    choices: dict[str, str]  # the net's record of plans, shared by its edges
    arena: Arena
    _kept: tuple[Method, np.ndarray, Tensor] | None = field(default=None, repr=False)

    def __call__(self, layer: Layer, x: Tensor, weight: Tensor, ending: Ending) -> Tensor:
        tensors = (x, weight, ending.bias, ending.addend)
        if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
            reader = _Convolution(self, layer, ending.function, self.arena)
            bias = None if ending.bias is None else ending.bias.detach()  # the readers find its gradient
            y = gradients.read(reader, x, weight, ending.addend, bias)
            return gradients.ended(gradients.Reading(y, ending.bias, ending.function), self.arena)
        return self.forward(layer, x.detach(), weight.detach(), ending, "infer")

    def forward(self, layer: Layer, x: Tensor, weight: Tensor, ending: Ending, purpose: Pass) -> Tensor:
        method = self._method(layer, purpose, x, weight)
        return method.convolve(layer, x, self._filters(method, weight, purpose), ending, self.arena)

    def input_gradient(
        self, layer: Layer, x: Tensor, weight: Tensor, gradient: Tensor, ending: Ending
    ) -> Tensor:
        if layer.stride == (1, 1, 1):
            back = layer.reversed(triple(x.shape[2:]))
            method = self._method(back, "backward", gradient, weight)
            filters = method.filters(weight, self.arena, reverse=True)
            return method.convolve(back, gradient, filters, ending, self.arena)
        inner = Box.of(x.shape[2:], layer.pad)
        shape = (*x.shape[:2], *map(max, layer.extent, inner.stop))
        spare = triple(n - extent for n, extent in zip(shape[2:], layer.extent, strict=True))
        whole = torch.conv_transpose3d(gradient, weight, None, layer.stride, 0, spare, 1, layer.dilation)
        return apply_ending(whole[..., *inner.slices], ending, self.arena)

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor) -> Tensor:
        return self._method(layer, "weights", x, gradient).weight_gradient(layer, x, gradient, self.arena)

    def gradients(
        self, layer: Layer, x: Tensor, weight: Tensor, gradient: Tensor, ending: Ending
    ) -> tuple[Tensor, Tensor]:
        """Both. They share their tiles, unless the input has more of them than the output."""
        if layer.stride == (1, 1, 1) and max(layer.kernel) > 1 and layer.size == x.shape[2:]:
            back = layer.reversed(layer.size)
            if isinstance(method := self._method(back, "gradients", gradient, weight), Tiled):
                return method.gradients(back, gradient, weight, ending, x, self.arena)
        for_x = self.input_gradient(layer, x, weight, gradient, ending)
        return for_x, self.weight_gradient(layer, x, gradient)

    def _filters(self, method: Method, weight: Tensor, purpose: Pass) -> Tensor:
        """At inference they are kept until the weights change, which only a comparison can tell."""
        if purpose != "infer":
            self._kept = None
            return method.filters(weight, self.arena)
        if not (self._kept and self._kept[0] == method and np.array_equal(self._kept[1], values(weight))):
            self._kept = None
            self._kept = method, values(weight).copy(), method.filters(weight, self.arena).clone()
        return self._kept[2]

    def _method(self, layer: Layer, purpose: Pass, x: Tensor, other: Tensor) -> Method:
        """`other` is the weight or, for the weights' gradient, the output's gradient."""
        known, arena = methods(layer.kernel, layer.stride), self.arena

        def trial(plan: str, part: Layer) -> Callable[[], object]:
            method, reverse = known[plan], purpose in ("backward", "gradients")
            some = x[: part.batch, :, *Box.of(part.extent).slices]
            if purpose == "infer":
                filters = method.filters(other, arena)
                return lambda: method.convolve(part, some, filters, Ending(), arena)
            partner = arena.zeros(part.shape)
            if purpose == "gradients" and isinstance(method, Tiled):
                return lambda: method.gradients(part, some, other, Ending(), partner, arena)

            def run() -> None:
                if purpose != "weights":
                    filters = method.filters(other, arena, reverse=reverse)
                    method.convolve(part, some, filters, Ending(), arena)
                if purpose in ("weights", "gradients"):
                    method.weight_gradient(part, some, partner, arena)

            return run

        key = f"{self.edge} {purpose} {layer.batch}x{'x'.join(map(str, layer.size))}"
        # A stored plan may be unknown, since it can come from another version.
        if self.engine != "auto" or self.choices.get(key) not in known:
            self.choices[key] = choose(self.engine, layer, purpose, trial)
        return known[self.choices[key]]


class Spreader(Convolver):
    """A transposed convolution whose stride is its size. Its layer is the 1x1x1 one of a single phase."""

    def forward(self, layer: Layer, x: Tensor, weight: Tensor, ending: Ending, purpose: Pass) -> Tensor:
        method = Taps(triple(weight.shape[2:]))
        return method.convolve(layer, x, self._filters(method, weight, purpose), ending, self.arena)

    def input_gradient(
        self, layer: Layer, x: Tensor, weight: Tensor, gradient: Tensor, ending: Ending
    ) -> Tensor:
        filters = Taps().filters(weight, self.arena)
        return Taps().convolve(_gathering(layer, gradient.shape), gradient, filters, ending, self.arena)

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor) -> Tensor:
        return Taps().weight_gradient(_gathering(layer, gradient.shape), gradient, x, self.arena)


@functools.lru_cache(maxsize=1024)
def _gathering(layer: Layer, shape: torch.Size) -> Layer:
    """The strided convolution of which a spreading one is the transpose."""
    size = triple(fine // coarse for fine, coarse in zip(shape[2:], layer.size, strict=True))
    return replace(layer, inputs=layer.outputs, outputs=layer.inputs, kernel=size, stride=size)


class _Convolution(NamedTuple):
    """A `gradients.Reader`. The gradient that it gets has already gone back through its function and bias."""

    convolver: Convolver
    layer: Layer
    function: Function
    arena: Arena

    def forward(self, x: Tensor, *others: Any) -> tuple[Tensor, list[Tensor]]:
        weight, addend, bias = others
        ending = Ending(bias, addend, self.function)
        return self.convolver.forward(self.layer, x, weight, ending, "forward"), [weight]

    def backward(
        self, x: Tensor, kept: list[Tensor], gradient: Tensor, ending: Ending, needed: list[bool]
    ) -> list[Tensor | None]:
        (needs_x, needs_weight, needs_addend, _), (weight,) = needed, kept
        for_x = for_weight = None
        if needs_x and needs_weight:
            for_x, for_weight = self.convolver.gradients(self.layer, x, weight, gradient, ending)
        elif needs_x:
            for_x = self.convolver.input_gradient(self.layer, x, weight, gradient, ending)
        elif needs_weight:
            for_weight = self.convolver.weight_gradient(self.layer, x, gradient)
        return [for_x, for_weight, gradient if needs_addend else None, None]
