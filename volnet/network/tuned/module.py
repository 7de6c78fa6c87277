"""The net on the vector kernels. What they do not cover is left to PyTorch, node by node."""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from volnet.geometry import Box, triple
from volnet.kernels.net.activations import FUNCTIONS, GRADIENTS
from volnet.kernels.net.threads import rest, set_threads
from volnet.network.module import Network, apply_activation
from volnet.network.tuned import gradients, has_tuned_convolution, has_tuned_maximum, selection, voxelwise
from volnet.network.tuned.convolution import Convolver, Spreader
from volnet.network.tuned.layer import Ending, Function, Layer
from volnet.network.tuned.memory import Arena, assign
from volnet.network.tuned.resampling import Resampling, upsampling
from volnet.spec import edges
from volnet.spec.functions import Activation
from volnet.spec.graph import Graph


def _suits_kernels(x: Tensor) -> bool:
    """Whether `x` is plain float32 data on the CPU, and not a stand-in that a tracer follows."""
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or type(x) not in (Tensor, nn.Parameter)
    if traced or torch.is_autocast_enabled("cpu"):
        return False
    return x.is_cpu and x.dtype == torch.float32 and x.numel() > 0


def _fusable(activation: Activation) -> Function | None:
    """The kernels' form of an activation, if they can compute it and, where needed, its gradient."""
    if activation.is_identity:
        return Function()
    function = Function(activation.type, *activation.args)
    if torch.is_grad_enabled():
        return function if function.name in GRADIENTS and function.a > 0 else None
    return function if function.name in FUNCTIONS else None


@functools.lru_cache(maxsize=4096)
def _fused_edge(graph: Graph, node: str, sources: tuple[torch.Size, ...]) -> str | None:
    """The last convolution into a node that delivers the whole of its sum."""
    results = {
        edge: graph.edge_shape(edge, shape) for edge, shape in zip(graph.into(node), sources, strict=True)
    }
    if len(results) > 1 and graph.nodes[node].combine != "sum":
        return None
    shape = tuple(map(max, zip(*results.values(), strict=True)))
    return next(
        (e for e in reversed(results) if has_tuned_convolution(graph.edges[e]) and results[e] == shape), None
    )


@functools.lru_cache(maxsize=4096)
def _plan_layer(graph: Graph, edge_name: str, shape: torch.Size) -> Layer:
    edge, windows = graph.edges[edge_name], graph.windows[edge_name]
    outputs, *size = graph.edge_shape(edge_name, shape)
    if not isinstance(edge, edges.Conv | edges.MaxFilter | edges.MaxPool):  # see `Spreader`
        return Layer(shape[0], shape[1], outputs, triple(shape[2:]), (1, 1, 1))
    stride, pad = triple(w.stride for w in windows), triple(w.before for w in windows)
    return Layer(shape[0], shape[1], outputs, triple(size), edge.size, graph.dilation(edge_name), stride, pad)


class _Copy(torch.autograd.Function):
    """An ordinary contiguous tensor. NumPy asks for huge pages, which cost far less to touch first."""

    @staticmethod
    def forward(ctx: Any, y: Tensor) -> Tensor:
        return assign(torch.from_numpy(np.empty(y.shape, np.float32)), y)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class TunedNetwork(Network):
    """`engine` is "auto", "winograd" or "fft". The kernels use as many threads as PyTorch does."""

    lends_outputs = False
    """Whether outputs may stay channels-last in the arena, which saves a copy but keeps the arena alive."""

    def __init__(self, graph: Graph, seed: int = 0, engine: str = "auto") -> None:
        super().__init__(graph, seed)
        self._arena = Arena()
        self._convolvers: dict[str, Convolver] = {}
        for name, edge in graph.edges.items():
            if has_tuned_convolution(edge):
                kind = Convolver if isinstance(edge, edges.Conv) else Spreader
                self._convolvers[name] = kind(name, engine, self.choices, self._arena)

    def compute(self, values: dict[str, Tensor], logits: bool) -> dict[str, Tensor]:
        if not all(map(_suits_kernels, values.values())):
            return super().compute(values, logits)
        set_threads(torch.get_num_threads())
        outputs = super().compute(values, logits)
        if not self.lends_outputs:
            outputs = {name: _Copy.apply(y) for name, y in outputs.items()}
        rest()
        return outputs

    def release_memory(self) -> None:
        """Give back the memory that passes reuse. The next pass takes it again."""
        self._arena.release()

    def compute_node(self, name: str, values: Mapping[str, Tensor], *, activate: bool = True) -> Tensor:
        """One convolution into a summing node also does the node's sum, bias, norm and activation."""
        graph, node = self.graph, self.graph.nodes[name]
        inputs = {edge: values[graph.edges[edge].source] for edge in graph.into(name)}
        suited = all(map(_suits_kernels, inputs.values()))
        last = _fused_edge(graph, name, tuple(x.shape for x in inputs.values())) if suited else None
        if last is None or not _suits_kernels(self.weight(last)):
            return super().compute_node(name, values, activate=activate)
        layer = self._layer(last, x := inputs.pop(last))
        others = itertools.starmap(self.apply_edge, inputs.items())
        addend = functools.reduce(torch.add, others) if inputs else None
        if addend is not None and addend.shape != (shape := (len(x), *graph.edge_shape(last, x.shape))):
            addend = addend.expand(shape)
        kernel, bias, norm = self.kernel(last), self.bias(name), self.norm(name)
        if isinstance(norm, nn.BatchNorm3d) and not norm.training and addend is None:
            factor, bias = _folded(norm, bias)
            axis = (-1, 1, 1, 1) if isinstance(graph.edges[last], edges.ConvTranspose) else (-1, 1, 1, 1, 1)
            kernel, norm = kernel * factor.view(axis), None
        function = _fusable(node.activation) if activate else Function()
        convolve = functools.partial(self._convolvers[last], layer, x, kernel)
        if norm is None and function:
            return convolve(Ending(bias, addend, function))
        return self._normalise(name, convolve(Ending(bias, addend)), norm, activate)

    def apply_edge(self, edge_name: str, x: Tensor) -> Tensor:
        edge, context = self.graph.edges[edge_name], self.context(edge_name)
        if self._tuned(edge_name, x):
            return self._convolvers[edge_name](self._layer(edge_name, x), x, self.kernel(edge_name), Ending())
        if has_tuned_maximum(edge) and _suits_kernels(x):
            maximum = selection.Maximum(self._layer(edge_name, x), self._arena)
            return gradients.read(maximum, context.pad(x, -math.inf))
        if type(edge) is edges.Upsample and _suits_kernels(x):
            along = (upsampling(edge.mode, n, by) for n, by in zip(x.shape[2:], edge.size, strict=True))
            return gradients.read(Resampling(tuple(along), self._arena), x)
        x = gradients.plainly(x)
        if type(edge) is edges.Crop and _suits_kernels(x) and x.requires_grad:
            box = Box.of(self.graph.edge_shape(edge_name, x.shape)[1:], (-w.before for w in context.windows))
            return x if box.shape == x.shape[2:] else selection.Crop.apply(x, box, self._arena)
        return super().apply_edge(edge_name, x)

    def _tuned(self, edge_name: str, x: Tensor) -> bool:
        return edge_name in self._convolvers and _suits_kernels(x) and _suits_kernels(self.weight(edge_name))

    def _layer(self, edge_name: str, x: Tensor) -> Layer:
        return _plan_layer(self.graph, edge_name, x.shape)

    def _normalise(self, name: str, x: Tensor, norm: nn.Module | None, activate: bool) -> Tensor:
        """The norm and activation of a sum that has its bias."""
        activation = self.graph.nodes[name].activation
        function = _fusable(activation) if activate else Function()
        fused = function or Function()
        if norm is not None:
            self._check_enough_to_normalise(name, x, norm)
        if isinstance(norm, nn.BatchNorm3d) and norm.training:
            x = voxelwise.BatchNorm.apply(x, norm.weight, norm.bias, norm, fused, self._arena)
        elif isinstance(norm, nn.BatchNorm3d) and not torch.is_grad_enabled():
            x = voxelwise.scale(x, None, *_folded(norm, None), fused, self._arena)
        else:
            x, function = x if norm is None else norm(x), None
        return apply_activation(activation, x) if activate and not function else x


def _folded(norm: nn.BatchNorm3d, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """The factor and shift to which a bias and then a batch norm at inference amount."""
    assert norm.running_mean is not None and norm.running_var is not None
    factor = norm.weight * (norm.running_var + norm.eps).rsqrt()
    centre = norm.running_mean if bias is None else norm.running_mean - bias
    return factor, norm.bias - centre * factor
