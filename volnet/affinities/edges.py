"""Affinities in memory, checked and with 1 meaning one object, and the forms that the kernels take."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.affinities.checks import check_layout
from volnet.affinities.layouts import DEFAULT_OFFSETS, Layout, Offsets, resolve_layout
from volnet.errors import InputError
from volnet.geometry import Box, Triple, format_position, triple
from volnet.kernels import graph as kernels

Index = tuple[slice, ...]

_ROUNDING = 1e-3  # how far outside 0 to 1 averaging or resampling may have left a value


def edge_ends(shape: Sequence[int], offset: Sequence[int]) -> tuple[Index, Index]:
    """Indices of the voxels `v` and `v + offset`, for every `v` where both lie in the volume."""
    spans = [(max(-step, 0), length - max(step, 0), step) for length, step in zip(shape, offset, strict=True)]
    if any(stop <= start for start, stop, _ in spans):
        return (slice(0, 0),) * 3, (slice(0, 0),) * 3
    return tuple(slice(a, b) for a, b, _ in spans), tuple(slice(a + step, b + step) for a, b, step in spans)


def full_scale(values: np.ndarray) -> int:
    """The value that stands for an affinity of 1."""
    return 255 if values.dtype == np.uint8 else 1


def as_levels(values: np.ndarray, least: int = 0) -> np.ndarray:
    """Affinities rounded to bytes, so that sums are exact and every stored type gives the same segments."""
    return values if values.dtype == np.uint8 else kernels.levels.round_to_bytes(values, least)


@functools.cache
def nearest_channels(offsets: Offsets) -> Mapping[int, int]:
    """For each axis that has one, the channel between neighbours along it, in either direction."""
    channels = {triple(np.negative(offset)): channel for channel, offset in enumerate(offsets)}
    channels |= {offset: channel for channel, offset in enumerate(offsets)}
    return {axis: channels[back] for axis, back in enumerate(DEFAULT_OFFSETS) if back in channels}


def linked_axes(offsets: Offsets, shape: Triple) -> np.ndarray:
    """For z, y and x, whether there are edges between neighbours along it."""
    return np.array([axis in nearest_channels(offsets) and shape[axis] > 1 for axis in range(3)])


@dataclass(frozen=True)
class Affinities:
    """`values[c, v]` is the edge from `v` to `v + offsets[c]`: a float from 0 to 1, or a byte up to 255.

    The values of edges that leave the volume are never used. Any `foreground` is the probability of an object
    at each voxel, on the same scale.
    """

    values: np.ndarray
    offsets: Offsets
    foreground: np.ndarray | None = None

    @property
    def shape(self) -> Triple:
        return triple(self.values.shape[1:])

    def crop(self, box: Box) -> "Affinities":
        foreground = None if self.foreground is None else self.foreground[box.slices]
        return Affinities(np.ascontiguousarray(self.values[:, *box.slices]), self.offsets, foreground)

    def without_long_range(self) -> "Affinities":
        """Only the channels between neighbours, if there are any."""
        if self.offsets[:3] == DEFAULT_OFFSETS:
            return Affinities(self.values[:3], DEFAULT_OFFSETS)
        used = list(nearest_channels(self.offsets).values())
        return Affinities(self.values[used], tuple(self.offsets[each] for each in used)) if used else self

    def axes(self) -> np.ndarray:
        return linked_axes(self.offsets, self.shape)

    def nearest(self) -> np.ndarray:
        """The edges between neighbours, in the default layout, with 0 along an axis that has none."""
        dtype = np.float32 if self.values.dtype == np.float16 else self.values.dtype  # which kernels can read
        if self.offsets[:3] == DEFAULT_OFFSETS:
            return self.values[:3].astype(dtype, copy=False)
        if not nearest_channels(self.offsets):
            raise InputError(
                "No offset links neighbouring voxels, as -1,0,0 does. Only mutex can do without, "
                "and then not with --min-size."
            )
        nearest = np.zeros((3, *self.shape), dtype)
        for axis, channel, kept, stored in self.nearest_places():
            nearest[axis][kept] = self.values[channel][stored]
        return nearest

    def nearest_places(self) -> Iterator[tuple[int, int, Index, Index]]:
        """Each axis that has edges, their channel, and where they lie in `nearest()` and in that channel."""
        for axis, channel in nearest_channels(self.offsets).items():
            usual, own = DEFAULT_OFFSETS[axis], self.offsets[channel]
            yield axis, channel, edge_ends(self.shape, usual)[0], edge_ends(self.shape, own)[0]

    def cut(self, threshold: float) -> float:
        """The value above which an edge is above `threshold`, compared at the precision that it has."""
        if self.values.dtype == np.uint8:
            return int(np.count_nonzero(np.arange(1, 256) / 255 <= threshold))
        return float(self.values.dtype.type(threshold))


def edges_within(mask: np.ndarray, offsets: Offsets) -> np.ndarray:
    """For each edge, whether both of its voxels lie in the volume and in the mask."""
    inside = np.zeros((len(offsets), *mask.shape), bool)
    for channel, offset in zip(inside, offsets, strict=True):
        near, far = edge_ends(mask.shape, offset)
        channel[near] = mask[near] & mask[far]
    return inside


def _surely_in_range(floats: np.ndarray) -> bool:
    """In one pass: as unsigned integers, negative floats and NaN lie above 1 too."""
    bits = floats.reshape(-1).view(f"u{floats.itemsize}")
    parts = [(bits[start:stop],) for start, stop in kernels.running.parts(bits.size)]
    return bool(max(kernels.running.run(np.max, parts)) <= floats.dtype.type(1).view(bits.dtype))


def check_values(values: np.ndarray, name: str, origin: Triple = (0, 0, 0)) -> np.ndarray:
    """Probabilities as C-ordered native bytes or floats, or a refusal that says what they seem to be.

    `origin` is where the values start in their volume.
    """
    if values.dtype.kind not in "buif" or values.itemsize > 8:
        raise InputError(f"{name} holds {values.dtype}. Affinities are floats from 0 to 1, uint8 or uint16.")
    values = np.ascontiguousarray(values, values.dtype.newbyteorder("="))
    if values.dtype == np.uint8:
        return values
    if values.dtype == np.uint16:
        return values / np.float32(65535)
    if values.dtype.kind == "f" and _surely_in_range(values):
        return values
    low, high = values.min(), values.max()
    if not (np.isfinite(low) and np.isfinite(high)):
        first = np.unravel_index(np.argmin(np.isfinite(values)), values.shape)
        raise InputError(
            f"{name} holds {'NaN' if np.isnan(values[first]) else 'infinity'}, first at "
            f"{format_position(np.add(first[-3:], origin))}. Predict it again, or set such values to 0."
        )
    if low >= -_ROUNDING and high <= 1 + _ROUNDING:
        if values.dtype.kind != "f":
            return values.astype(np.uint8) * np.uint8(255)
        return values if low >= 0 and high <= 1 else values.clip(0, 1)
    if low < 0:
        cause = "They look like logits: apply a sigmoid first."
    elif 32 < high <= 255:
        cause = "They look like bytes: divide by 255, or store them as uint8."
    else:
        cause = "Scale them to that range, or store them as uint8 from 0 to 255."
    raise InputError(
        f"{name} holds {values.dtype} from {low:g} to {high:g}, not affinities from 0 to 1. {cause}"
    )


def weaker_voxels(interior: np.ndarray, offsets: Offsets) -> np.ndarray:
    """Affinities from an interior map: the least probability on the line that each edge spans."""
    whole, values = Box.of(interior.shape), np.zeros((len(offsets), *interior.shape), interior.dtype)
    for channel, offset in zip(values, offsets, strict=True):
        near, length = whole.intersect(whole.shift(np.negative(offset))), max(map(abs, offset))
        channel[near.slices] = interior[near.slices]
        least = channel[near.slices]
        for k in range(1, length + 1 if near.size else 0):
            on_line = near.shift(round(step * k / length) for step in offset)
            np.minimum(least, interior[on_line.slices], out=least)
    return values


def is_binary(parts: Iterable[np.ndarray], name: str) -> bool:
    """Whether the parts of a volume hold uint8 or uint16 up to exactly 1. The first high value decides."""
    highest = 0
    for part in parts:
        high = {"u1": 2, "u2": 2**14}.get(part.dtype.str[1:])
        if high is None or (highest := max(highest, int(part.max()))) >= high:
            return False
    if highest > 1:
        found = f"{name} holds uint16 up to only {highest}, where 65535 would be certainty."
        if highest < 256:
            raise InputError(f"{found} They look like bytes: store them as uint8.")
        raise InputError(f"{found} Store them as floats from 0 to 1.")
    return bool(highest)


def probabilities(array: np.ndarray, layout: Layout, name: str, origin: Triple = (0, 0, 0)) -> np.ndarray:
    """The checked channels of an array, with 1 meaning one object. The array is not changed."""
    binary = is_binary([array[..., -1, :], array], name) if layout.binary is None else layout.binary
    if layout.binary and array.max() > 1:  # a large volume is judged by a part of it
        raise InputError(
            f"{name} holds only 0 and 1 in most of it, but {array.max()} in the block at "
            f"{format_position(origin)}. Store it on one scale, as floats from 0 to 1."
        )
    values = check_values(array > 0 if binary else array, name, origin)
    return (full_scale(values) - values if layout.inverted else values).reshape(-1, *values.shape[-3:])


def interpret(array: np.ndarray, layout: Layout, name: str, origin: Triple = (0, 0, 0)) -> Affinities:
    """The affinities that an array holds in a layout."""
    values, offsets = probabilities(array, layout, name, origin), layout.offsets
    if layout.is_map:
        return Affinities(
            weaker_voxels(values[-1], offsets), offsets, values[0] if layout.has_foreground else None
        )
    if offsets != DEFAULT_OFFSETS and set(offsets) == set(DEFAULT_OFFSETS):  # so that ties fall alike
        values, offsets = values[[offsets.index(offset) for offset in DEFAULT_OFFSETS]], DEFAULT_OFFSETS
    return Affinities(values, offsets)


def from_array(array: Any, layout: str | None, offsets: Any) -> Affinities:
    """The affinities that a caller passed."""
    array, name = np.asarray(array), "The array of affinities"
    found = resolve_layout(name, array.shape, layout=layout, offsets=offsets)
    affinities = interpret(array, found, name)
    check_layout(found, lambda box: array[..., *box.slices], affinities.shape, name)
    return affinities
