"""The tuned net, with kernels at inference for the layers that it otherwise leaves to PyTorch.

They are those of other programs' U-Nets: group and instance norm, concatenations, gates, grouped and
overlapping transposed convolutions, pads, averages and resizes.
"""

import itertools
from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from volnet.kernels.net.vectors import LANES, padded
from volnet.network.tuned import channelwise, has_tuned_maximum, narrow, selection, separable
from volnet.network.tuned.layer import Ending, Function
from volnet.network.tuned.memory import assign
from volnet.network.tuned.module import TunedNetwork, _fusable, _fused_edge, _suits_kernels
from volnet.network.tuned.norms import group_norm, means
from volnet.network.tuned.parts import InParts, Rewritten
from volnet.network.tuned.resampling import resample, upsampling
from volnet.network.tuned.voxelwise import apply_ending
from volnet.spec import edges
from volnet.spec.graph import Graph

_R = TypeVar("_R", bound=Rewritten)
_VIEWS = (edges.Identity, edges.Crop, edges.Dropout)


def _infers(*tensors: Tensor) -> bool:
    return not torch.is_grad_enabled() and all(map(_suits_kernels, tensors))


class InferringNetwork(TunedNetwork):
    def __init__(self, graph: Graph, seed: int = 0, engine: str = "auto") -> None:
        super().__init__(graph, seed, engine)
        self._rewritten: dict[tuple[str, type], Any] = {}
        self._rewriting = engine, self.choices, self._arena

    def _as(self, kind: type[_R], edge: str) -> _R:
        if (edge, kind) not in self._rewritten:
            self._rewritten[edge, kind] = kind(edge, *self._rewriting)
        return self._rewritten[edge, kind]

    def compute_node(self, name: str, values: Mapping[str, Tensor], *, activate: bool = True) -> Tensor:
        graph, node = self.graph, self.graph.nodes[name]
        inputs = {edge: values[graph.edges[edge].source] for edge in graph.into(name)}
        folds = node.channels < LANES and all(
            x.shape[1] == node.channels and narrow.can_fold(x) for x in inputs.values()
        )
        is_fused = len(inputs) <= 2 and _fused_edge(graph, name, tuple(x.shape for x in inputs.values()))
        if (is_fused and not folds) or node.axis or node.combine == "mean" or not _infers(*inputs.values()):
            return super().compute_node(name, values, activate=activate)
        shapes = {edge: graph.edge_shape(edge, x.shape) for edge, x in inputs.items()}
        shape = tuple(map(max, zip(*shapes.values(), strict=True)))
        function = None if node.norm else _fusable(node.activation) if activate else Function()
        ending, batch = Ending(self.bias(name), None, function or Function()), max(map(len, inputs.values()))
        if len(inputs) == 1 or (node.combine == "sum" and set(shapes.values()) == {shape}):
            *others, last = sorted(inputs, key=lambda edge: type(graph.edges[edge]) not in _VIEWS)
            y = None
            for edge in others:
                y = self._edge(edge, inputs[edge], Ending(addend=y))
            y = self._edge(last, inputs[last], ending._replace(addend=y))
        elif node.combine == "concat":
            y = self._concatenate(inputs, shapes, (batch, node.channels, *shape[1:]), ending)
        else:
            y, *parts = itertools.starmap(self.apply_edge, inputs.items())
            for index, part in enumerate(parts, 1):
                own = ending if index == len(parts) else Ending()
                y = channelwise.pair(node.combine, y, part, own, self._arena)
        return y if function else self._normalise(name, y, self.norm(name), activate)

    def _concatenate(
        self,
        inputs: Mapping[str, Tensor],
        shapes: Mapping[str, tuple[int, ...]],
        shape: tuple[int, ...],
        ending: Ending,
    ) -> Tensor:
        """Each part's last vector runs into the next part, which is written after it, or into spare room."""
        stops = list(itertools.accumulate(each[0] for each in shapes.values()))
        spans = list(itertools.pairwise([0, *stops]))
        y = self._arena.volume((shape[0], max(a + padded(b - a) for a, b in spans), *shape[2:]))
        for (edge, x), (start, stop) in zip(inputs.items(), spans, strict=True):
            bias = None if ending.bias is None else ending.bias[start:stop]
            own = ending._replace(bias=bias, target=y[:, start:stop])
            if (len(x), *shapes[edge][1:]) == (shape[0], *shape[2:]):
                self._edge(edge, x, own)
            else:
                part = self._arena.readable(self.apply_edge(edge, x))
                apply_ending(part.expand(shape[0], -1, *shape[2:]), own, self._arena)
        return y[:, : shape[1]]

    def apply_edge(self, edge_name: str, x: Tensor) -> Tensor:
        if _infers(x) and (y := self._on_kernels(edge_name, x, Ending())) is not None:
            return y
        return super().apply_edge(edge_name, x)

    def _edge(self, name: str, x: Tensor, ending: Ending) -> Tensor:
        if (y := self._on_kernels(name, x, ending)) is not None:
            return y
        y = super().apply_edge(name, x)
        is_bare = ending.bias is ending.addend is ending.target is None and ending.function == Function()
        return y if is_bare else apply_ending(y, ending, self._arena)

    def _on_kernels(self, name: str, x: Tensor, ending: Ending) -> Tensor | None:
        """An edge with its ending in one pass, if there is a kernel for that."""
        edge, windows, arena = self.graph.edges[name], self.graph.windows[name], self._arena
        if isinstance(edge, edges.Weighted) and not _suits_kernels(self.weight(name)):
            return None
        if name in self._convolvers:
            layer = self._layer(name, x)
            folds = type(edge) is edges.Conv and narrow.Folded.suits(layer, x, ending)
            convolve = self._as(narrow.Folded, name) if folds else self._convolvers[name]
            return convolve(layer, x, self.kernel(name), ending)
        if (
            type(edge) is edges.ConvTranspose
            and edge.groups == 1
            and narrow.Shuffled.suits(self.weight(name))
        ):
            return self._as(narrow.Shuffled, name)(x, self.kernel(name), windows, ending)
        if type(edge) is edges.Conv or type(edge) is edges.ConvTranspose:
            dilation = self.graph.dilation(name)
            return self._as(InParts, name)(x, self.kernel(name), edge.groups, windows, dilation, ending)
        if has_tuned_maximum(edge) and all(each.before == 0 >= each.after for each in windows):
            pooled = selection.Maximum(self._layer(name, x), arena).forward(x)[0]  # cropping needs no copy
            return apply_ending(pooled, ending, arena)
        if type(edge) is edges.PRelu:
            return channelwise.pair("prelu", x, self.kernel(name).view(1, -1, 1, 1, 1), ending, arena)
        if type(edge) is edges.Upsample:
            return resample(x, tuple(map(upsampling, [edge.mode] * 3, x.shape[2:], edge.size)), ending, arena)
        if type(edge) is edges.Pad and edge.mode == "constant":
            padded_x = separable.with_margins(
                x, [(each.before, each.after) for each in windows], edge.value, arena
            )
            return apply_ending(padded_x, ending, arena)
        if type(edge) in (edges.AveragePool, edges.Resize, edges.Pad):
            return resample(
                x, tuple(map(separable.along_axis, [edge] * 3, x.shape[2:], windows)), ending, arena
            )
        if type(edge) is edges.Reduce and (edge.op, edge.axes) == ("mean", {1, 2, 3}):
            return apply_ending(means(x, arena), ending, arena)
        return None

    def _normalise(self, name: str, x: Tensor, norm: nn.Module | None, activate: bool) -> Tensor:
        graph, node = self.graph, self.graph.nodes[name]
        if isinstance(norm, nn.GroupNorm) and _infers(x, norm.weight):
            self._check_enough_to_normalise(name, x, norm)
            function, (first, *others) = (
                _fusable(node.activation) if activate else Function(),
                graph.into(name),
            )
            is_new = bool(others) or isinstance(
                graph.edges[first], edges.Weighted
            )  # and no other node's value
            x = group_norm(x, norm, function or Function(), self._arena, in_place=is_new)
            norm, activate = None, not function
        if activate and node.activation.type == "softmax" and norm is None and _infers(x):
            x = assign(
                self._arena.floats(x.numel()).view(x.shape), x
            )  # PyTorch is slow on a few channels last
        return super()._normalise(name, x, norm, activate)
