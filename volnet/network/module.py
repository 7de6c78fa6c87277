"""A graph as a plain PyTorch module. Faster engines override its steps, and keep its parameters."""

import functools
import math
from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from volnet.errors import InputError
from volnet.geometry import Triple, format_shape
from volnet.spec.edges import Context, Conv, ConvTranspose, Weighted
from volnet.spec.functions import Activation, Initialiser
from volnet.spec.graph import Graph
from volnet.spec.nodes import Node


def state_key(layer: str, part: str) -> str:
    """The name in a state dict of an edge's `weight`, or a node's `bias` or `norm`."""
    return f"{layer.replace('%', '%25').replace('.', '%2E')}/{part}"  # PyTorch splits names at dots


def layer_of(key: str) -> str:
    """The edge or node that an entry of a state dict belongs to."""
    return key.rpartition("/")[0].replace("%2E", ".").replace("%25", "%")


class Network(nn.Module):
    """From `(n, c, z, y, x)` to the same, or dicts of them by node name where there are several."""

    def __init__(self, graph: Graph, seed: int = 0) -> None:
        super().__init__()
        self.graph = graph
        self.choices: dict[str, str] = {}
        random = torch.Generator().manual_seed(seed)
        for name, node in graph.nodes.items():
            for edge_name in graph.into(name):
                if isinstance(edge := graph.edges[edge_name], Weighted) and edge.share is None:
                    weight = _initial_weight(edge, graph.weight_shape(edge_name), random)
                    setattr(self, state_key(edge_name, "weight"), nn.Parameter(weight, not edge.frozen))
            if node.bias:
                bias = _initial_values(node.init, (node.channels,), node.channels, random)
                setattr(self, state_key(name, "bias"), nn.Parameter(bias, not node.frozen))
            if node.norm:
                self.add_module(state_key(name, "norm"), _make_norm(node).requires_grad_(not node.frozen))
        self.train()

    def train(self, mode: bool = True) -> "Network":
        super().train(mode)
        for name, node in self.graph.nodes.items():
            if node.frozen and (norm := self.norm(name)):
                norm.eval()  # frozen statistics too
        return self

    @property
    def device(self) -> torch.device:
        return next((tensor.device for tensor in self.state_dict().values()), torch.device("cpu"))

    def weight(self, edge_name: str) -> nn.Parameter:
        """The stored weights of a convolution, which may be another edge's."""
        return getattr(self, state_key(self.graph.owner(edge_name), "weight"))

    def kernel(self, edge_name: str) -> Tensor:
        """The weights as PyTorch's correlation takes them, with `repeat` and `flip` applied."""
        edge, kernel = self.graph.edges[edge_name], self.weight(edge_name)
        assert isinstance(edge, Weighted)
        averaged = block_means(kernel, edge.repeat) if isinstance(edge, Conv) else kernel
        return averaged.flip(2, 3, 4) if edge.flip else averaged

    def bias(self, node: str) -> Tensor | None:
        return getattr(self, state_key(node, "bias"), None)

    def norm(self, node: str) -> nn.Module | None:
        return getattr(self, state_key(node, "norm"), None)

    def forward(
        self, x: Tensor | Mapping[str, Tensor], *, logits: bool = False
    ) -> Tensor | dict[str, Tensor]:
        """With `logits`, outputs come without their final sigmoid or softmax."""
        values = dict(x) if isinstance(x, Mapping) else {self.graph.inputs[0]: x}
        for name, value in values.items():
            if not isinstance(value, Tensor) or value.ndim != 5:
                given = format_shape(value.shape) if isinstance(value, Tensor) else type(value).__name__
                raise InputError(f'Input "{name}" must be a tensor of shape (n, c, z, y, x), not {given}.')
        if not torch.compiler.is_compiling():  # to a tracer, sizes are symbols that a check would fix
            self.graph.shapes({name: value.shape[1:] for name, value in values.items()})
        outputs = self.compute(values, logits)
        return outputs if len(outputs) > 1 else outputs[self.graph.outputs[0]]

    def compute(self, values: dict[str, Tensor], logits: bool) -> dict[str, Tensor]:
        """The outputs from checked inputs. `values` holds each node until its last use."""
        graph = self.graph
        for name, finished in graph.last_uses.items():
            if name in values:
                continue
            bare = logits and not graph.out_of(name) and graph.squashing(name) is not None
            if bare and graph.nodes[name].only_combines:  # the softmax is its one edge
                values[name] = values[graph.edges[graph.into(name)[0]].source]
            else:
                values[name] = self.compute_node(name, values, activate=not bare)
            for source in finished:
                values.pop(source, None)
        return {name: values[name] for name in graph.outputs}

    def compute_node(self, name: str, values: Mapping[str, Tensor], *, activate: bool = True) -> Tensor:
        """A node's value, from those of the nodes that its edges read."""
        graph, node = self.graph, self.graph.nodes[name]
        parts = [self.apply_edge(edge, values[graph.edges[edge].source]) for edge in graph.into(name)]
        x = combined = _combine(node, parts)  # it may be another node's value, which must stay
        del parts
        if (bias := self.bias(name)) is not None:
            x = x + bias.to(x.dtype).view(-1, 1, 1, 1)
        if (norm := self.norm(name)) is not None:
            self._check_enough_to_normalise(name, x, norm)
            # PyTorch's group norm is off by 1e-4 on a large tensor with its channels last.
            x = norm(x if node.norm == "batch" or torch.is_grad_enabled() else x.contiguous())
        return apply_activation(node.activation, x, in_place=x is not combined) if activate else x

    def context(self, edge_name: str) -> Context:
        return Context(self.graph.windows[edge_name], self.graph.dilation(edge_name), self.training)

    def apply_edge(self, edge_name: str, x: Tensor) -> Tensor:
        edge = self.graph.edges[edge_name]
        kernel = self.kernel(edge_name) if isinstance(edge, Weighted) else None
        return edge.apply(x, self.context(edge_name)._replace(kernel=kernel))

    def _check_enough_to_normalise(self, name: str, x: Tensor, norm: nn.Module) -> None:
        node = self.graph.nodes[name]
        if node.norm == "batch":
            count = len(x) if norm.training else 2
        else:
            count = node.channels // (node.groups or node.channels)
        if count * math.prod(x.shape[2 + node.per_section :]) == 1:
            raise InputError(
                f'node "{name}" has one value at this size, and its {node.norm} norm needs more. '
                "Use a larger patch or batch, or remove the norm."
            )


def _combine(node: Node, parts: list[Tensor]) -> Tensor:
    """Join what the edges deliver into a node's `(c, z, y, x)`, broadcasting axes of size 1."""
    if len(parts) == 1:
        return parts[0]
    if node.combine == "concat":
        axis = node.axis + 1
        across = torch.broadcast_shapes(*(part.narrow(axis, 0, 1).shape for part in parts))
        return torch.cat([part.expand(*across[:axis], -1, *across[axis + 1 :]) for part in parts], axis)
    pair = {"product": torch.mul, "max": torch.maximum}.get(node.combine, torch.add)
    total = functools.reduce(pair, parts)
    return total / len(parts) if node.combine == "mean" else total


def apply_activation(activation: Activation, x: Tensor, *, in_place: bool = False) -> Tensor:
    """With `in_place`, `x` may be overwritten."""
    match activation.type, activation.args:
        case "linear", (a, b):
            return x if activation.is_identity else a * x + b
        case "relu", _:
            return F.relu(x, in_place)
        case "leaky_relu", (slope,):
            return F.leaky_relu(x, slope, in_place and slope > 0)
        case "elu", (alpha,):
            return F.elu(x, alpha, in_place and alpha > 0)
        case "gelu", _:
            return F.gelu(x)
        case "gelu_tanh", _:
            return F.gelu(x, approximate="tanh")
        case "silu" | "mish" | "softplus" | "hard_swish", _:
            return getattr(F, activation.type.replace("_", ""))(x)
        case "clip", (low, high):
            return x.clamp(low, high)
        case "tanh", (a, b):
            return x.tanh() if (a, b) == (1, 1) else a * (b * x).tanh()
        case "soft_sign", _:
            return F.softsign(x)
        case "sigmoid", _:
            return x.sigmoid()
        case "forward_sigmoid", _:
            return x.detach().sigmoid() + (x - x.detach()) if x.requires_grad else x.sigmoid()
        case _:
            assert activation.type == "softmax"
            return x.softmax(1)


def _initial_values(
    init: Initialiser, shape: tuple[int, ...], fan_in: float, random: torch.Generator
) -> Tensor:
    """`fan_in` is the number of values that each output voxel sums."""
    values = torch.zeros(shape, device="cpu")
    match init.type, init.args:
        case "constant", (value,):
            values.fill_(value)
        case "uniform", (low, high):
            values.uniform_(low, high, generator=random)
        case "gaussian", (mean, deviation):
            values.normal_(mean, deviation, generator=random)
        case "bernoulli", (chance,):
            values.bernoulli_(chance, generator=random)
        case "xavier", _:
            values.uniform_(-math.sqrt(3 / fan_in), math.sqrt(3 / fan_in), generator=random)
        case "msra", _:
            values.normal_(0, math.sqrt(2 / fan_in), generator=random)
    return values


def block_means(weight: Tensor, block: Triple) -> Tensor:
    """A kernel with each block replaced by its mean, which is what `repeat` asks for."""
    if max(block) == 1:
        return weight
    split = [n for size, by in zip(weight.shape[2:], block, strict=True) for n in (size // by, by)]
    blocks = weight.reshape(*weight.shape[:2], *split)
    return blocks.mean((3, 5, 7), keepdim=True).expand_as(blocks).reshape(weight.shape)


def _initial_weight(edge: Weighted, shape: tuple[int, ...], random: torch.Generator) -> Tensor:
    if isinstance(edge, ConvTranspose):
        fan_in = shape[0] / edge.groups * math.prod(edge.size) / math.prod(edge.stride)
        return _initial_values(edge.init, shape, fan_in, random)
    assert isinstance(edge, Conv)
    values = _initial_values(edge.init, shape, math.prod(shape[1:]), random)
    return block_means(values, edge.repeat).contiguous()


class SectionNorm(nn.GroupNorm):
    """A group norm of each z section alone."""

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(1, 2).flatten(0, 1)).unflatten(0, (len(x), -1)).transpose(1, 2)


def _make_norm(node: Node) -> nn.Module:
    if node.norm == "batch":
        return nn.BatchNorm3d(node.channels, node.epsilon)
    kind = SectionNorm if node.per_section else nn.GroupNorm
    return kind(node.groups or node.channels, node.channels, node.epsilon)  # an instance is a group of one
