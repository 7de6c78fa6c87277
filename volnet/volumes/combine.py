"""Several volumes as one, and a volume in another type."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Spacing, format_shape, triple
from volnet.volumes.alignment import SIZE_TOLERANCE
from volnet.volumes.orientation import oriented_placement
from volnet.volumes.views import position
from volnet.volumes.volume import View, Volume, VolumeInfo


class UnfitValueError(InputError):
    """A value does not fit the type asked for, so repeating the command could never finish it."""


def _refuse_unlike(first: Volume, volume: Volume, info: VolumeInfo, free: str | None) -> None:
    """`info` is what the volumes before this one have in common."""
    other = volume.info

    def unlike(phrase: str, describe: Callable[[Any], object], remedy: str) -> InputError:
        ours, theirs = (phrase.format(describe(each)) for each in (info, other))
        return InputError(f"{volume.name} {theirs}, but {first.name} {ours}. {remedy}")

    def differ(ours: Spacing | None, theirs: Spacing | None, tolerance: float = 1e-5) -> bool:
        return bool(ours and theirs and not np.allclose(theirs, ours, tolerance))

    sizes = zip("czyx", (info.channels or 1, *info.shape), (other.channels or 1, *other.shape), strict=True)
    if any(ours != theirs for axis, ours, theirs in sizes if axis != free):
        rule = f"They may differ only along {free}." if free else "They must have one shape."
        raise unlike("is {}", lambda each: format_shape(each.array_shape), rule)
    if other.dtype != info.dtype:
        raise unlike("holds {}", lambda each: each.dtype, "Give --dtype to bring them to one type.")
    if differ(info.voxel_size, other.voxel_size, SIZE_TOLERANCE):
        remedy = "Give --voxel-size if one is wrong."
        raise unlike("has voxels of {} nm", lambda each: format_shape(each.voxel_size), remedy)
    if free in (None, "c") and differ(info.offset, other.offset):
        raise unlike("starts at {}", lambda each: format_shape(each.offset), "They must cover one region.")
    if (placed := oriented_placement(first, volume)) and free in (None, "c") and abs(placed[1]).max() > 0.5:
        raise InputError(f"{volume.name} lies elsewhere than {first.name}. They must cover one region.")
    keys = [key for key in ("offsets", "layout") if other.attrs.get(key) != info.attrs.get(key)]
    if keys and free != "c":
        remedy = "Give --to-layout volnet."
        raise unlike(f"has the {keys[0]} {{}}", lambda each: each.attrs.get(keys[0], "unstated"), remedy)


def _common_info(volumes: Sequence[Volume], free: str | None) -> VolumeInfo:
    """What the volumes have in common. They may differ only in their length along the axis `free`."""
    info = volumes[0].info
    for volume in volumes[1:]:
        _refuse_unlike(volumes[0], volume, info, free)
        if info.voxel_size is None and (size := volume.info.voxel_size):
            info = info.replace(voxel_size=size, offset=info.offset and np.multiply(info.offset, size))
        attrs = {key: value for key, value in info.attrs.items() if volume.info.attrs.get(key) == value}
        info = info.replace(attrs=attrs)
    return info


def concatenated(volumes: Sequence[Volume], axis: str) -> Volume:
    """The volumes end to end along "z", "y" or "x", or as channels along "c"."""
    info = _common_info(volumes, axis)
    if axis == "c":
        offsets = [volume.info.attrs.get("offsets") or [] for volume in volumes]
        attrs = {**info.attrs, "offsets": list(itertools.chain(*offsets))} if all(offsets) else {}
        channels = sum(volume.info.channels or 1 for volume in volumes)

        def stack(box: Box) -> np.ndarray:
            return np.concatenate([volume.read(box).reshape(-1, *box.shape) for volume in volumes])

        return View(
            volumes, info.replace(channels=channels, attrs=attrs, colour=False), stack, "concat", axis
        )
    along = np.array([letter == axis for letter in "zyx"], int)
    starts = np.cumsum([0 * along, *(along * volume.info.shape for volume in volumes)], axis=0)

    def join(box: Box) -> np.ndarray:
        parts = [box.shift(-starts[at]).intersect(volume.info.box) for at, volume in enumerate(volumes)]
        blocks = [volume.read(part) for volume, part in zip(volumes, parts, strict=True) if part.size]
        return np.concatenate(blocks, "zyx".index(axis) - 3)

    return View(volumes, info.replace(shape=triple(np.maximum(starts[-1], info.shape))), join, "concat", axis)


def averaged(volumes: Sequence[Volume]) -> Volume:
    """The mean of each voxel, in the volumes' own type: integers are rounded."""
    info = _common_info(volumes, None)
    if info.dtype.kind != "f" and info.dtype.itemsize > 2:
        raise InputError(
            f"{volumes[0].name} holds {info.dtype}, as labels do, and their mean would be other ids. "
            "Average the affinities instead, or give --dtype float64."
        )

    def read(box: Box) -> np.ndarray:
        total = np.zeros(info.shape_of(box), np.result_type(info.dtype, np.float32))
        for volume in volumes:
            total += volume.read(box).reshape(total.shape)
        total /= len(volumes)
        return total if info.dtype.kind == "f" else np.rint(total, out=total)

    return View(volumes, info, read, "mean")


def cast(volume: Volume, dtype: np.dtype) -> Volume:
    """The same values in another type. One that does not fit is refused, and never wrapped or clipped.

    Stated affinities and probability maps are the exception: they run from 0 to 255 as `uint8`, and from 0
    to 1 as floats, so they are scaled.
    """
    old = volume.info.dtype
    if dtype == old:
        return volume
    is_stated = bool({"offsets", "layout"} & set(volume.info.attrs))
    scaled = is_stated and "f" in old.kind + dtype.kind and np.uint8 in (old, dtype)

    def read(box: Box) -> np.ndarray:
        values = volume.read(box)
        if scaled and old == np.uint8:
            return values.astype(np.result_type(dtype, np.float32)) / 255
        with np.errstate(all="ignore"):
            result = (np.rint(values * np.float32(255)) if scaled else values).astype(dtype)
            wrong = ~((values >= 0) & (values <= 1)) if scaled else _changed(values, result)
        if wrong.any():
            value = values[wrong][0].item()
            remedy = "Choose a wider --dtype."
            if scaled:
                remedy = "Affinities run from 0 to 1."
            elif dtype.kind != "f" and value % 1:
                remedy = "Keep a float type, or for affinities or probabilities, give --layout."
            raise UnfitValueError(
                f"{volume.name} holds {value} at {position(box, wrong)}, which {dtype} cannot. {remedy}"
            )
        return result

    return View(volume, volume.info.replace(dtype=dtype), read, "cast")


def _changed(values: np.ndarray, result: np.ndarray) -> np.ndarray:
    """Where a cast did more than round a fraction to a shorter float."""
    old, new = values.dtype, result.dtype
    if old.kind == "f" and new.kind == "f":
        may_be_ids = new.itemsize < old.itemsize == 8 and bool((values == np.rint(values)).all())
        return result != values if may_be_ids else np.isinf(result) & np.isfinite(values)
    if "f" not in old.kind + new.kind:
        return result != values  # NumPy compares signed and unsigned integers exactly
    floats, integers = (values, result) if old.kind == "f" else (result, values)
    if integers.dtype == bool:
        return floats != integers
    # A comparison would round both sides to float64, in which 2**53 + 1 equals 2**53, so cast back instead.
    limits = np.iinfo(integers.dtype)
    inside = (floats >= np.float64(limits.min)) & (floats < np.float64(limits.max + 1))
    return ~inside | (result.astype(old) != values)
