"""What edges, combinations and activations compute, in plain PyTorch, on `(n, c, z, y, x)` tensors."""

import functools
import math

import torch
import torch.nn.functional as F
from torch import Tensor

from volnet.geometry import Triple
from volnet.spec import edges
from volnet.spec.functions import Activation
from volnet.spec.nodes import Node
from volnet.spec.windows import Window


def pad(x: Tensor, windows: list[Window], value: float = 0.0) -> Tensor:
    """Pad as an edge's windows ask."""
    widths = [width for window in reversed(windows) for width in (window.before, window.after)]
    return F.pad(x, widths, value=value) if any(widths) else x


def trim(x: Tensor, before: list[int], after: list[int]) -> Tensor:
    """A view without some voxels at each end of z, y and x."""
    kept = [slice(a, n - b) for a, b, n in zip(before, after, x.shape[2:], strict=True)]
    return x[..., kept[0], kept[1], kept[2]]


def convolve(
    edge: edges.Weighted, x: Tensor, kernel: Tensor, windows: list[Window], dilation: Triple
) -> Tensor:
    stride = [window.stride for window in windows]
    before, after = [window.before for window in windows], [window.after for window in windows]
    if isinstance(edge, edges.ConvTranspose):
        return trim(F.conv_transpose3d(x, kernel, stride=stride), before, after)
    if before == after:
        return F.conv3d(x, kernel, stride=stride, padding=before, dilation=dilation)
    return F.conv3d(pad(x, windows), kernel, stride=stride, dilation=dilation)


def apply_fixed(
    edge: edges.Edge, x: Tensor, windows: list[Window], dilation: Triple, training: bool
) -> Tensor:
    """An edge without weights. The result may be `x` itself, or a view of it."""
    match edge:
        case edges.MaxFilter():
            return F.max_pool3d(pad(x, windows, -math.inf), edge.size, stride=1, dilation=dilation)
        case edges.MaxPool():
            return F.max_pool3d(x, edge.size, edge.stride)
        case edges.AveragePool():
            # The CPU has no average pooling in bf16.
            return F.avg_pool3d(x.to(torch.promote_types(x.dtype, torch.float32)), edge.size, edge.stride).to(
                x.dtype
            )
        case edges.Upsample():
            size = [n * factor for n, factor in zip(x.shape[2:], edge.size, strict=True)]
            return F.interpolate(x, size, mode="trilinear" if edge.mode == "linear" else "nearest-exact")
        case edges.Crop():
            return trim(x, [-window.before for window in windows], [-window.after for window in windows])
        case edges.Dropout():
            return F.dropout(x, edge.rate, training)
        case edges.Softmax():
            return x.softmax(1)
        case edges.Reduce():
            reduce = getattr(torch, {"max": "amax", "min": "amin"}.get(edge.op, edge.op))
            return reduce(x, [axis + 1 for axis in sorted(edge.axes)], keepdim=True)
        case _:
            assert isinstance(edge, edges.Identity)
            return x


def combine(node: Node, parts: list[Tensor], shape: tuple[int, ...]) -> Tensor:
    """Join what the edges deliver into a node's `(c, z, y, x)`, broadcasting axes of size 1."""
    if len(parts) == 1:
        return parts[0]
    if node.combine == "concat":
        full = [-1, *(-1 if axis == node.axis else size for axis, size in enumerate(shape))]
        return torch.cat([part.expand(full) for part in parts], node.axis + 1)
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
