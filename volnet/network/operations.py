"""What nodes compute, in plain PyTorch, on `(n, c, z, y, x)` tensors."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from volnet.spec.functions import Activation
from volnet.spec.nodes import Node


def combine(node: Node, parts: list[Tensor]) -> Tensor:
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


def activate(activation: Activation, x: Tensor, *, in_place: bool = False) -> Tensor:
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
