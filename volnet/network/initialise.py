"""Starting values for weights and biases."""

import math

import torch
from torch import Tensor

from volnet.geometry import Triple
from volnet.spec.functions import Initialiser


def initial_values(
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
