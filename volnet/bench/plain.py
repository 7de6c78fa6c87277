"""The peer: a net as an expert would write it in plain PyTorch.

Channels-last tensors and weights, the bias inside the convolution, and sums and activations in place.
"""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from volnet.network import operations
from volnet.network.module import Network
from volnet.spec import edges


def _as_slices(x: Tensor) -> Tensor:
    """(n, c, z, y, x) as (n z, c, y, x). For a channels-last tensor that is only a view."""
    return x.transpose(1, 2).flatten(0, 1)


def _as_volumes(x: Tensor, batch: int) -> Tensor:
    return x.unflatten(0, (batch, -1)).transpose(1, 2)


class PlainNetwork(nn.Module):
    """A copy of `network`. With `slices`, layers one voxel deep run as 2D operations on a batch of slices."""

    def __init__(self, network: Network, *, slices: bool) -> None:
        super().__init__()
        self.graph, self.slices = network.graph, slices
        self.kernels, self.biases, self.norms = nn.ParameterDict(), nn.ParameterDict(), nn.ModuleDict()
        for name, edge in self.graph.edges.items():
            if isinstance(edge, edges.Weighted):
                kernel = network.kernel(name).detach().clone(memory_format=torch.channels_last_3d)
                self.kernels[name] = nn.Parameter(kernel)
        for name in self.graph.nodes:
            if (bias := network.bias(name)) is not None:
                self.biases[name] = nn.Parameter(bias.detach().clone())
            if (norm := network.norm(name)) is not None:
                self.norms[name] = copy.deepcopy(norm)
        self.train(network.training)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        values = {name: x.contiguous(memory_format=torch.channels_last_3d) for name, x in inputs.items()}
        for name, finished in self.graph.last_uses.items():
            if name not in values:
                values[name] = self._node(name, values)
                for source in finished:
                    values.pop(source, None)
        return values[self.graph.outputs[0]]

    def _node(self, name: str, values: dict[str, Tensor]) -> Tensor:
        first, *others = sorted(self.graph.into(name), key=lambda edge: edge not in self.kernels)
        x = self._edge(first, values, self.biases.get(name))
        for edge in others:
            x += self._edge(edge, values, None)
        if name in self.norms:
            x = self.norms[name](x)
        return operations.activate(self.graph.nodes[name].activation, x, in_place=first in self.kernels)

    def _edge(self, name: str, values: dict[str, Tensor], bias: Tensor | None) -> Tensor:
        edge, windows, dilation = self.graph.edges[name], self.graph.windows[name], self.graph.dilation(name)
        x, padding, stride = values[edge.source], [w.before for w in windows], [w.stride for w in windows]
        flat = self.slices and windows[0].span == stride[0] == 1
        if isinstance(edge, edges.ConvTranspose):
            return F.conv_transpose3d(x, self.kernels[name], bias, stride)
        if isinstance(edge, edges.Conv) and flat:
            y = F.conv2d(
                _as_slices(x), self.kernels[name][:, :, 0], bias, stride[1:], padding[1:], dilation[1:]
            )
            return _as_volumes(y, len(x))
        if isinstance(edge, edges.Conv):
            return F.conv3d(x, self.kernels[name], bias, stride, padding, dilation)
        if isinstance(edge, edges.MaxFilter | edges.MaxPool) and flat:
            return _as_volumes(
                F.max_pool2d(_as_slices(x), edge.size[1:], stride[1:], 0, dilation[1:]), len(x)
            )
        return edge.apply(x, edges.Context(windows, dilation, self.training))
