"""The mutex watershed, on the weights `affinity + bias - threshold`."""

from dataclasses import dataclass

import numpy as np

from volnet.affinities.edges import Affinities, as_levels, edge_ends, edges_within
from volnet.affinities.layouts import Offsets, is_long
from volnet.errors import InputError
from volnet.geometry import Box, Triple, parse_triple, split_numbers, triple
from volnet.kernels import graph as kernels
from volnet.options import number, option
from volnet.segmentation.methods.base import Method

# No context makes it exact. This much spans a membrane and a thin neurite.
_CONTEXT = 16
_HALO = 2, 2, 2


@dataclass(frozen=True)
class Mutex(Method):
    name = "mutex"
    sweep = tuple(step / 10 for step in range(3, 9))
    exact = False

    bias: tuple[float, ...] | None = option(
        None,
        "Add this to the long-range channels, or one number to each channel. Below 0 parts more.",
        lambda given: tuple(map(number(float, -1, 1), split_numbers(given))),
        "NUMBER[,...]",
        shapes=True,
    )
    strides: Triple | None = option(
        None, "Use only every so many long-range edges.", parse_triple, "Z,Y,X", shapes=True
    )

    def context(self, offsets: Offsets, shape: Triple) -> Triple:
        reach = np.abs(offsets).max(axis=0)
        return triple(np.maximum(reach, _CONTEXT) * (reach > 0))

    def halo(self, offsets: Offsets) -> tuple[Triple, Triple]:
        return _HALO, _HALO

    def aligned(self, box: Box) -> Box:
        """Neighbours agree better where they keep the same long-range edges."""
        return box.grow(np.mod(box.start, self.strides or 1), 0)

    def voxel_bytes(self, channels: int) -> int:
        return 40 + 22 * channels

    def label(self, affinities: Affinities, threshold: float, mask: np.ndarray | None) -> np.ndarray:
        shape = depth, height, width = affinities.shape
        kind_bits = (2 * len(affinities.offsets) - 1).bit_length()
        zeros = threshold - np.array(self._biases(affinities.offsets))
        edges = _sorted_edges(affinities, self._used_edges(affinities, mask), zeros, kind_bits)
        jumps = np.array(affinities.offsets) @ np.array([height * width, width, 1])
        sets = kernels.mutex.mutex_sets(depth * height * width, edges, kind_bits, jumps)
        labels = kernels.sets.number_sets(sets).reshape(shape)
        return labels if mask is None else kernels.relabelling.compacted(labels, mask)

    def joined(self, overlaps: np.ndarray) -> np.ndarray:
        """Those that are most of both their labels, since two blocks see the halo differently."""
        counts = overlaps[:, kernels.pairs.COUNT]
        sizes = [np.bincount(side, counts)[side] for side in overlaps[:, :2].T]
        return overlaps[2 * counts > np.maximum(*sizes)]

    def _biases(self, offsets: Offsets) -> tuple[float, ...]:
        bias = self.bias or (0.0,)
        if len(bias) == 1 and len(offsets) > 1:
            return tuple(bias[0] * is_long(offset) for offset in offsets)
        if len(bias) != len(offsets):
            raise InputError(
                f"--bias has {len(bias)} numbers. "
                f"Give one for all long-range channels, or {len(offsets)}: one for each."
            )
        return bias

    def _used_edges(self, affinities: Affinities, mask: np.ndarray | None) -> np.ndarray:
        """The edges within the mask. Of the long-range ones, every `strides`-th from the first."""
        used = edges_within(np.ones(affinities.shape, bool) if mask is None else mask, affinities.offsets)
        for channel, offset in zip(used, affinities.offsets, strict=True):
            if self.strides and is_long(offset):
                inside = channel[edge_ends(affinities.shape, offset)[0]]
                on_grid = np.zeros_like(inside)
                on_grid[tuple(slice(None, None, stride) for stride in self.strides)] = True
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


def _drop_isolated(used: np.ndarray, attracts: np.ndarray, offsets: Offsets) -> None:
    """A voxel that nothing attracts stays alone whatever repels it, so its edges need no visit."""
    ends = [edge_ends(used.shape[1:], offset) for offset in offsets]
    attracted = np.logical_or.reduce(attracts)
    for channel, (near, far) in zip(attracts, ends, strict=True):
        attracted[far] |= channel[near]
    for channel, (near, far) in zip(used, ends, strict=True):
        channel[near] &= attracted[near] & attracted[far]


def _sorted_edges(affinities: Affinities, used: np.ndarray, zeros: np.ndarray, kind_bits: int) -> np.ndarray:
    """The edges for `mutex_sets`, by falling size of `value - zero`, then channel, then position."""
    values = _bytes_if_exact(affinities.values)
    is_bytes = values.dtype == np.uint8
    weights = (np.arange(256) / 255 - zeros[:, None]).round(12)
    # Bytes have few weights, so their ranks make keys that one pass sorts.
    ranks = np.unique(-abs(weights), return_inverse=True)[1].reshape(weights.shape).astype(np.uint32)
    precision = np.result_type(values, np.float32)
    last_repulsive = (np.count_nonzero(weights <= 0, axis=1) - 1).astype(np.int16)
    cuts = last_repulsive if is_bytes else zeros.astype(precision)
    _drop_isolated(used, used & (values > cuts[:, None, None, None]), affinities.offsets)
    ends = np.cumsum([0, *map(np.count_nonzero, used)])
    edges = np.empty(ends[-1], kernels.indices.index_type(used[0].size << kind_bits))
    keys = np.empty(ends[-1], np.uint32 if is_bytes else precision)
    voxels = np.arange(used[0].size, dtype=edges.dtype).reshape(used[0].shape) << kind_bits

    def list_channel(channel: int) -> None:
        span, chosen = slice(ends[channel], ends[channel + 1]), values[channel][used[channel]]
        if is_bytes:
            keys[span] = ranks[channel].take(chosen)
        else:
            np.subtract(chosen, cuts[channel], out=keys[span])
        edges[span] = voxels[used[channel]] | channel << 1 | (chosen <= cuts[channel])

    kernels.running.run(list_channel, [(channel,) for channel in range(len(values))])
    return kernels.sort.sort_by_key(keys if is_bytes else kernels.sort.falling_keys(keys), edges)
