"""Group and instance norm at inference: one pass for the statistics, and one that scales and activates."""

import numpy as np
import torch
from torch import Tensor, nn

from volnet.kernels.net.vectors import padded
from volnet.network.module import SectionNorm
from volnet.network.tuned import narrow
from volnet.network.tuned.channelwise import constants, pair
from volnet.network.tuned.layer import Ending, Function
from volnet.network.tuned.memory import Arena, values
from volnet.network.tuned.voxelwise import moments


def statistics(x: Tensor, *, per_section: bool = False) -> np.ndarray:
    """The mean and variance of a readable volume, as (2, n, c, z, 1, 1). z is 1 unless `per_section`."""
    found = np.empty((2, *x.shape[:2], x.shape[2] if per_section else 1, 1, 1))
    for n, z in np.ndindex(len(x), found.shape[3]):
        part = x[n : n + 1, :, z : z + 1] if per_section else x[n : n + 1]
        # Summing squares around a guess of the mean keeps a large mean from swamping the variance.
        guess = values(part)[0, :, part.shape[2] // 2, part.shape[3] // 2].mean(1)
        first, second = values(moments(part, torch.from_numpy(guess))) * (x.shape[1] / part.numel())
        found[:, n, :, z, 0, 0] = guess + first, np.maximum(second - first**2, 0)
    return found


def group_norm(x: Tensor, norm: nn.GroupNorm, function: Function, arena: Arena, *, in_place: bool) -> Tensor:
    folds = narrow.can_fold(x)
    x = arena.readable(narrow.folded(x) if folds else x)
    means, variances = statistics(x, per_section=isinstance(norm, SectionNorm))

    def of_groups(channels: np.ndarray) -> np.ndarray:
        split = channels.reshape(
            len(x), -1, norm.num_groups, norm.num_channels // norm.num_groups, channels.shape[2]
        )
        return np.broadcast_to(split.mean((1, 3), keepdims=True), split.shape).reshape(channels.shape)

    weight, bias = (np.resize(values(each), (x.shape[1], 1, 1, 1)) for each in (norm.weight, norm.bias))
    mean = of_groups(means)
    factor = weight / np.sqrt(of_groups(variances + (means - mean) ** 2) + norm.eps)
    shift = constants(bias - mean * factor, arena).expand(x.shape)
    target = x if in_place and x.stride(4) >= padded(x.shape[1]) else None
    y = pair("product", x, constants(factor, arena), Ending(None, shift, function, target=target), arena)
    return narrow.unfolded(y, norm.num_channels) if folds else y
