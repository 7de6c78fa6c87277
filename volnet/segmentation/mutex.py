"""The mutex watershed on affinities: which edges it uses, with what weights and in what order."""

import numpy as np

from volnet.affinities.edges import Affinities, as_levels, edge_ends, edges_within
from volnet.affinities.layouts import Offsets
from volnet.errors import InputError
from volnet.geometry import Triple
from volnet.kernels.graph.links import compacted
from volnet.kernels.graph.mutex import mutex_sets
from volnet.kernels.graph.running import index_type, run
from volnet.kernels.graph.sets import number_sets
from volnet.kernels.graph.sort import falling_keys, sort_by_key
from volnet.segmentation.settings import Settings


def _is_long(offset: Triple) -> bool:
    return sum(map(abs, offset)) > 1


def _biases(affinities: Affinities, bias: tuple[float, ...] | None) -> tuple[float, ...]:
    count = len(affinities.offsets)
    if bias is not None and len(bias) == count:
        return bias
    if bias is not None and len(bias) != 1:
        raise InputError(
            f"--bias has {len(bias)} numbers. Give one for all long-range channels, or {count}: one for each."
        )
    return tuple(bias[0] if bias and _is_long(offset) else 0.0 for offset in affinities.offsets)


def _used_edges(affinities: Affinities, mask: np.ndarray | None, strides: Triple | None) -> np.ndarray:
    """The edges within the mask. Of the long-range ones, every `strides`-th from the first in the volume."""
    used = edges_within(np.ones(affinities.shape, bool) if mask is None else mask, affinities.offsets)
    for channel, offset in zip(used, affinities.offsets, strict=True):
        if strides and _is_long(offset):
            inside = channel[edge_ends(affinities.shape, offset)[0]]
            on_grid = np.zeros_like(inside)
            on_grid[tuple(slice(None, None, stride) for stride in strides)] = True
            inside &= on_grid
    return used


def _bytes_if_exact(values: np.ndarray) -> np.ndarray:
    """Floats that were bytes become bytes again, or their rounding errors would decide every tie."""
    if values.dtype == np.uint8:
        return values
    tolerance = max(np.finfo(values.dtype).eps, np.finfo(np.float32).eps)
    for section in values.reshape(-1, *values.shape[2:]):
        if abs(as_levels(section) / np.float32(255) - section).max() > tolerance:
            return values
    return as_levels(values)


def _drop_loners(used: np.ndarray, attracts: np.ndarray, offsets: Offsets) -> None:
    """A voxel that nothing attracts stays alone whatever repels it, so its edges need no visit."""
    ends = [edge_ends(used.shape[1:], offset) for offset in offsets]
    social = np.logical_or.reduce(attracts)
    for channel, (near, far) in zip(attracts, ends, strict=True):
        social[far] |= channel[near]
    for channel, (near, far) in zip(used, ends, strict=True):
        channel[near] &= social[near] & social[far]


def _sorted_edges(affinities: Affinities, used: np.ndarray, zeros: np.ndarray, kind_bits: int) -> np.ndarray:
    """The edges for `mutex_sets`, by falling size of `value - zero`, then channel, then position."""
    values = _bytes_if_exact(affinities.values)
    is_bytes = values.dtype == np.uint8
    weights = (np.arange(256) / 255 - zeros[:, None]).round(12)
    # Bytes have few weights, so their ranks make keys that one pass sorts.
    ranks = np.unique(-abs(weights), return_inverse=True)[1].reshape(weights.shape).astype(np.uint32)
    precision = np.result_type(values, np.float32)
    cuts = (
        (np.count_nonzero(weights <= 0, axis=1) - 1).astype(np.int16) if is_bytes else zeros.astype(precision)
    )
    _drop_loners(used, used & (values > cuts[:, None, None, None]), affinities.offsets)
    ends = np.cumsum([0, *map(np.count_nonzero, used)])
    edges = np.empty(ends[-1], index_type(used[0].size << kind_bits))
    keys = np.empty(ends[-1], np.uint32 if is_bytes else precision)
    voxels = np.arange(used[0].size, dtype=edges.dtype).reshape(used[0].shape) << kind_bits

    def list_channel(channel: int) -> None:
        span, chosen = slice(ends[channel], ends[channel + 1]), values[channel][used[channel]]
        if is_bytes:
            keys[span] = ranks[channel].take(chosen)
        else:
            np.subtract(chosen, cuts[channel], out=keys[span])
        edges[span] = voxels[used[channel]] | channel << 1 | (chosen <= cuts[channel])

    run(list_channel, [(channel,) for channel in range(len(values))])
    return sort_by_key(keys if is_bytes else falling_keys(keys), edges)


def mutex(
    affinities: Affinities, threshold: float, mask: np.ndarray | None, settings: Settings
) -> np.ndarray:
    """Labels in scan order, from the weights `affinity + bias - threshold`."""
    depth, height, width = affinities.shape
    kind_bits = (2 * len(affinities.offsets) - 1).bit_length()
    zeros = threshold - np.array(_biases(affinities, settings.bias))
    edges = _sorted_edges(affinities, _used_edges(affinities, mask, settings.strides), zeros, kind_bits)
    jumps = np.array(affinities.offsets) @ np.array([height * width, width, 1])
    labels = number_sets(mutex_sets(depth * height * width, edges, kind_bits, jumps)).reshape(
        affinities.shape
    )
    return labels if mask is None else compacted(labels, mask)
