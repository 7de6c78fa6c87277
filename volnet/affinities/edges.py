"""Affinities in memory, checked and with 1 meaning one object, and the forms that the kernels take."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.affinities.checks import check_layout
from volnet.affinities.layouts import DEFAULT_OFFSETS, Layout, Offsets, resolve_layout
from volnet.errors import InputError
from volnet.geometry import Box, Triple, triple
from volnet.kernels import graph as kernels

_ROUNDING = 1e-3  # how far outside 0 to 1 averaging or resampling may have left a value


def edge_ends(shape: Sequence[int], offset: Sequence[int]) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
    """Indices of the voxels `v` and `v + offset`, for every `v` where both lie in the volume."""
    whole = Box.of(shape)
    far = whole.intersect(whole.shift(offset))
    if far.size == 0:
        return (slice(0, 0),) * 3, (slice(0, 0),) * 3
    return far.shift(-step for step in offset).slices, far.slices


def full_scale(values: np.ndarray) -> int:
    """The value that stands for an affinity of 1."""
    return 255 if values.dtype == np.uint8 else 1


def as_levels(values: np.ndarray) -> np.ndarray:
    """Affinities rounded to bytes, so that sums are exact and every stored type gives the same segments."""
    if values.dtype == np.uint8:
        return values
    levels = np.empty(values.shape, np.uint8)
    flat, out, piece = values.reshape(-1), levels.reshape(-1), 2**16
    for start in range(0, flat.size, piece):  # in pieces that stay in the cache
        out[start : start + piece] = np.rint(flat[start : start + piece] * np.float32(255))
    return levels


def nearest_channels(offsets: Offsets) -> list[int | None]:
    """For z, y and x, the channel between neighbours along it, in either direction."""
    place = {offset: channel for channel, offset in enumerate(offsets)}
    return [place.get(back, place.get(triple(-step for step in back))) for back in DEFAULT_OFFSETS]


def linked_axes(offsets: Offsets, shape: Triple) -> np.ndarray:
    """For z, y and x, whether there are edges between neighbours along it."""
    return np.array([channel is not None for channel in nearest_channels(offsets)]) & np.greater(shape, 1)


@dataclass(frozen=True)
class Affinities:
    """`values[c, v]` is the edge from `v` to `v + offsets[c]`: a float from 0 to 1, or a byte up to 255.

    The values of edges that leave the volume are never used.
    """

    values: np.ndarray
    offsets: Offsets

    @property
    def shape(self) -> Triple:
        return triple(self.values.shape[1:])

    def crop(self, box: Box) -> "Affinities":
        return Affinities(np.ascontiguousarray(self.values[:, *box.slices]), self.offsets)

    def in_levels(self) -> "Affinities":
        """The same edges as bytes, for several steps that would each round them."""
        return Affinities(as_levels(self.values), self.offsets)

    def without_long_range(self) -> "Affinities":
        """Only the channels between neighbours, if there are any."""
        if self.offsets[:3] == DEFAULT_OFFSETS:
            return Affinities(self.values[:3], DEFAULT_OFFSETS)
        used = [each for each in self.nearest_channels() if each is not None]
        if 0 < len(used) < len(self.offsets):
            return Affinities(self.values[used], tuple(self.offsets[each] for each in used))
        return self

    def nearest_channels(self) -> list[int | None]:
        return nearest_channels(self.offsets)

    def axes(self) -> np.ndarray:
        return linked_axes(self.offsets, self.shape)

    def nearest(self) -> np.ndarray:
        """The edges between neighbours, in the default layout, with 0 along an axis that has none."""
        if self.offsets[:3] == DEFAULT_OFFSETS:
            return self.values[:3]
        channels = self.nearest_channels()
        if channels == [None] * 3:
            raise InputError(
                "No offset links neighbouring voxels, as -1,0,0 does. Only mutex can do without, "
                "and then not with --min-size."
            )
        nearest = np.zeros((3, *self.shape), self.values.dtype)
        for axis, channel in enumerate(channels):
            if channel is not None:
                kept, stored = self.nearest_places(axis, channel)
                nearest[axis][kept] = self.values[channel][stored]
        return nearest

    def nearest_places(self, axis: int, channel: int) -> tuple[tuple[slice, ...], tuple[slice, ...]]:
        """Where the edges along an axis lie in `nearest()`, and where in their own channel."""
        usual, own = DEFAULT_OFFSETS[axis], self.offsets[channel]
        return edge_ends(self.shape, usual)[0], edge_ends(self.shape, own)[0]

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
    highest = kernels.running.run(
        np.max, [(bits[start:stop],) for start, stop in kernels.running.parts(bits.size)]
    )
    return bool(max(highest) <= floats.dtype.type(1).view(bits.dtype))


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
            f"z,y,x = {','.join(map(str, np.add(first[-3:], origin)))}. "
            "Predict it again, or set such values to 0."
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
    values = np.zeros((len(offsets), *interior.shape), interior.dtype)
    for channel, offset in zip(values, offsets, strict=True):
        near, _ = edge_ends(interior.shape, offset)
        if channel[near].size:
            channel[near] = interior[near]
            length = max(map(abs, offset))
            for k in range(1, length + 1):
                shift = (round(step * k / length) for step in offset)
                on_line = tuple(slice(s.start + d, s.stop + d) for s, d in zip(near, shift, strict=True))
                np.minimum(channel[near], interior[on_line], out=channel[near])
    return values


def is_binary(parts: Iterable[np.ndarray], name: str) -> bool:
    """Whether the parts of a volume hold uint8 or uint16 up to exactly 1. The first high value settles it."""
    highest = 0
    for part in parts:
        high = {"u1": 2, "u2": 2**14}.get(part.dtype.str[1:])
        if high is None or (highest := max(highest, int(part.max()))) >= high:
            return False
    if highest > 1:
        cause = (
            "They look like bytes: store them as uint8"
            if highest < 256
            else "Store them as floats from 0 to 1"
        )
        raise InputError(
            f"{name} holds uint16 up to only {highest}, where 65535 would be certainty. {cause}."
        )
    return bool(highest)


def interpret(array: np.ndarray, layout: Layout, name: str, origin: Triple = (0, 0, 0)) -> Affinities:
    """The affinities that an array holds in a layout. The array, which starts at `origin`, is not changed."""
    binary = is_binary([array[..., -1, :], array], name) if layout.binary is None else layout.binary
    values = check_values(array.astype(np.uint8) * np.uint8(255) if binary else array, name, origin)
    offsets = layout.offsets
    if layout.inverted:
        values = full_scale(values) - values
    if layout.is_map:
        return Affinities(weaker_voxels(values.reshape(values.shape[-3:]), offsets), offsets)
    values = values.reshape(len(offsets), *values.shape[-3:])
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
