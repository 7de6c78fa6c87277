"""Pads, averages and resizes as a sparse matrix along each axis, for `resampling`."""

import functools

import numpy as np
import torch
import torch.nn.functional as F

from volnet.network.tuned.resampling import Weights
from volnet.spec import edges
from volnet.spec.windows import Window

_NUMPY_MODES = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


@functools.lru_cache(maxsize=256)
def padding(size: int, before: int, after: int, mode: str = "constant") -> Weights:
    options = {"mode": _NUMPY_MODES[mode]} if mode in _NUMPY_MODES else {"constant_values": -1}
    sources = np.pad(np.arange(size), (before, after), **options)  # type: ignore[call-overload]
    return Weights(np.arange(len(sources)), sources, (sources >= 0).astype(float), (len(sources), size))


@functools.lru_cache(maxsize=256)
def _averaging(size: int, window: Window, count_padding: bool) -> Weights:
    results, taps = np.indices((window.size(size), window.span))
    sources = results * window.stride - window.before + taps
    inside = (sources >= 0) & (sources < size)
    shares = inside / (window.span if count_padding else inside.sum(1, keepdims=True))
    return Weights(results.ravel(), sources.ravel(), shares.ravel(), (len(results), size))


@functools.lru_cache(maxsize=256)
def _resizing(size: int, new: int, mode: str) -> Weights:
    """From what PyTorch makes of each single voxel, since its rounding decides which is nearest."""
    voxels = torch.eye(size, dtype=torch.float32)[None]
    if mode.startswith("nearest"):
        matrix = F.interpolate(voxels, new, mode=mode.replace("_", "-"))[0].numpy()
    else:
        matrix = F.interpolate(voxels, new, mode="linear", align_corners=mode == "align_corners")[0].numpy()
    sources, results = matrix.nonzero()
    return Weights(results, sources, matrix[sources, results], (new, size))


def along_axis(edge: edges.Edge, size: int, window: Window) -> Weights:
    """For an edge that `is_separable`."""
    if isinstance(edge, edges.Pad):
        return padding(size, window.before, window.after, edge.mode)
    if isinstance(edge, edges.AveragePool):
        return _averaging(size, window, edge.count_padding)
    assert isinstance(edge, edges.Resize)
    return _resizing(size, window.size(size), edge.mode)


def is_separable(edge: edges.Edge) -> bool:
    return type(edge) in (edges.AveragePool, edges.Resize) or (type(edge) is edges.Pad and not edge.value)
