"""Pads, averages and resizes as a sparse matrix along each axis, for `resampling`."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from volnet.geometry import Box
from volnet.network.tuned.memory import Arena, assign, values
from volnet.network.tuned.resampling import Weights
from volnet.spec import edges
from volnet.spec.windows import Window

_NUMPY_MODES: dict[str, Any] = {"reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def with_margins(x: Tensor, ends: Sequence[tuple[int, int]], value: float, arena: Arena) -> Tensor:
    """Padded with a constant, which a copy does faster than a matrix."""
    inner = Box.of(x.shape[2:], (before for before, _ in ends))
    whole = arena.volume((*x.shape[:2], *np.add(inner.stop, [after for _, after in ends]).tolist()))
    for axis, part in enumerate(inner.slices, 2):
        margins = values(whole).swapaxes(0, axis)
        margins[: part.start] = margins[part.stop :] = value
    assign(whole[..., *inner.slices], x)
    return whole


@functools.lru_cache(maxsize=256)
def _padding(size: int, window: Window, mode: str) -> Weights:
    sources = np.pad(np.arange(size), (window.before, window.after), _NUMPY_MODES[mode])
    return Weights(np.arange(len(sources)), sources, np.ones(len(sources)), (len(sources), size))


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
    if isinstance(edge, edges.Pad):
        return _padding(size, window, edge.mode)
    if isinstance(edge, edges.AveragePool):
        return _averaging(size, window, edge.count_padding)
    assert isinstance(edge, edges.Resize)
    return _resizing(size, window.size(size), edge.mode)
