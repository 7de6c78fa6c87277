"""Several volumes as one, and a volume in another type."""

from collections.abc import Sequence

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, format_shape, triple
from volnet.volumes.alignment import SIZE_TOLERANCE
from volnet.volumes.views import position
from volnet.volumes.volume import View, Volume, VolumeInfo


class UnfitValueError(InputError):
    """A value does not fit the type asked for, so repeating the command could never finish it."""


def _check_alike(volumes: Sequence[Volume], free: str | None) -> VolumeInfo:
    """What the volumes have in common. They may differ only in their length along the axis `free`."""

    def fixed(info: VolumeInfo) -> list[int]:
        return [
            size for axis, size in zip("czyx", (info.channels or 1, *info.shape), strict=True) if axis != free
        ]

    first, info = volumes[0], volumes[0].info
    for volume in volumes[1:]:
        other = volume.info
        both = "{} {}, but {} {}.".format
        if fixed(other) != fixed(info):
            shapes = [f"is {format_shape(each.array_shape)}" for each in (other, info)]
            rule = f"They may differ only along {free}." if free else "They must have one shape."
            raise InputError(f"{both(volume.name, shapes[0], first.name, shapes[1])} {rule}")
        if other.dtype != info.dtype:
            types = both(volume.name, f"holds {other.dtype}", first.name, f"holds {info.dtype}")
            raise InputError(f"{types} Give --dtype to bring them to one type.")
        if (
            other.voxel_size
            and info.voxel_size
            and not np.allclose(other.voxel_size, info.voxel_size, SIZE_TOLERANCE)
        ):
            sizes = [f"has voxels of {format_shape(size)} nm" for size in (other.voxel_size, info.voxel_size)]
            raise InputError(
                f"{both(volume.name, sizes[0], first.name, sizes[1])} Give --voxel-size if one is wrong."
            )
        if (
            free in (None, "c")
            and other.offset
            and info.offset
            and not np.allclose(other.offset, info.offset)
        ):
            places = [f"starts at {format_shape(offset)}" for offset in (other.offset, info.offset)]
            raise InputError(
                f"{both(volume.name, places[0], first.name, places[1])} They must cover one region."
            )
        for key in ("offsets", "layout") if free != "c" else ():
            if other.attrs.get(key) != info.attrs.get(key):
                stated = [f"has the {key} {each.attrs.get(key, 'unstated')}" for each in (other, info)]
                raise InputError(
                    f"{both(volume.name, stated[0], first.name, stated[1])} Give --to-layout volnet."
                )
        if info.voxel_size is None and other.voxel_size:
            info = info.replace(
                voxel_size=other.voxel_size, offset=info.offset and np.multiply(info.offset, other.voxel_size)
            )
        info = info.replace(
            attrs={key: value for key, value in info.attrs.items() if other.attrs.get(key) == value}
        )
    return info


def concatenated(volumes: Sequence[Volume], axis: str) -> Volume:
    """The volumes end to end along "z", "y" or "x", or as channels along "c"."""
    info = _check_alike(volumes, axis)
    if axis == "c":
        offsets = [volume.info.attrs.get("offsets") for volume in volumes]
        attrs = (
            {**info.attrs, "offsets": [step for steps in offsets for step in steps or ()]}
            if all(offsets)
            else {}
        )
        info = info.replace(
            channels=sum(volume.info.channels or 1 for volume in volumes), attrs=attrs, colour=False
        )

        def stack(box: Box) -> np.ndarray:
            return np.concatenate([volume.read(box).reshape(-1, *box.shape) for volume in volumes])

        return View(volumes, info, stack, "concat", axis)
    along = np.array([letter == axis for letter in "zyx"], int)
    starts = np.cumsum([0 * along, *(along * volume.info.shape for volume in volumes)], axis=0)

    def join(box: Box) -> np.ndarray:
        parts = [
            box.shift(-start).intersect(volume.info.box)
            for volume, start in zip(volumes, starts, strict=False)
        ]
        blocks = [volume.read(part) for volume, part in zip(volumes, parts, strict=True) if part.size]
        return np.concatenate(blocks, "zyx".index(axis) - 3)

    return View(volumes, info.replace(shape=triple(np.maximum(starts[-1], info.shape))), join, "concat", axis)


def averaged(volumes: Sequence[Volume]) -> Volume:
    """The mean of each voxel, in the volumes' own type: integers are rounded."""
    info = _check_alike(volumes, None)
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
    scaled = (
        bool({"offsets", "layout"} & set(volume.info.attrs))
        and "f" in old.kind + dtype.kind
        and np.uint8 in (old, dtype)
    )

    def read(box: Box) -> np.ndarray:
        values = volume.read(box)
        if scaled and old == np.uint8:
            return values.astype(np.result_type(dtype, np.float32)) / 255
        with np.errstate(all="ignore"):
            if scaled:
                result, wrong = (
                    np.rint(values * np.float32(255)).astype(dtype),
                    ~((values >= 0) & (values <= 1)),
                )
            else:
                wrong = _changed(values, result := values.astype(dtype))
        if wrong.any():
            value = values[wrong][0].item()
            remedy = "Choose a wider --dtype."
            if scaled:
                remedy = "Affinities run from 0 to 1."
            elif dtype.kind != "f" and value % 1:
                remedy = (
                    "Keep a float type, or if these are affinities or probabilities, say so with --layout."
                )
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
