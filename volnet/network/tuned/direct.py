"""PyTorch's own convolution, as one of the methods that a layer can be given."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.grad import conv3d_weight

from volnet.geometry import Box
from volnet.network.tuned.layer import Ending, Layer
from volnet.network.tuned.memory import Arena
from volnet.network.tuned.voxelwise import add, scale


def _exact_input(layer: Layer, x: Tensor) -> Tensor:
    whole = torch.nn.functional.pad(x, layer.margins(x)) if any(layer.margins(x)) else x
    return whole[..., *Box.of(layer.extent).slices].contiguous(memory_format=torch.channels_last_3d)


@dataclass(frozen=True)
class Direct:
    def filters(self, weight: Tensor, arena: Arena) -> Tensor:
        return weight.contiguous(memory_format=torch.channels_last_3d)

    def convolve(self, layer: Layer, x: Tensor, filters: Tensor, ending: Ending, arena: Arena) -> Tensor:
        sums = torch.conv3d(_exact_input(layer, x), filters, None, layer.stride, 0, layer.dilation)
        if ending.addend is not None:
            sums = add(sums, ending.addend, arena)
        return scale(
            sums, None, torch.ones(layer.outputs, dtype=x.dtype), ending.bias, ending.function, arena
        )

    def weight_gradient(self, layer: Layer, x: Tensor, gradient: Tensor, arena: Arena) -> Tensor:
        shape = (layer.outputs, layer.inputs, *layer.kernel)
        return conv3d_weight(_exact_input(layer, x), shape, gradient, layer.stride, 0, layer.dilation)
