"""What a format's reader finds, and how that becomes a volume in z, y, x order."""

import functools
import hashlib
import logging
import math
import shlex
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import fingerprint
from volnet.geometry import Box, Spacing, format_shape, spacing, triple
from volnet.volumes.formats import Format, blamed_on
from volnet.volumes.names import VolumeName
from volnet.volumes.options import AS_STATED, ReadOptions
from volnet.volumes.orientation import ORIENTATION, Orientation
from volnet.volumes.volume import Volume, VolumeInfo

log = logging.getLogger(__name__)

Index = tuple[slice, ...]

# Up to this size a volume is known by its voxels, so that copying or touching its file changes nothing.
# Reading a larger one would cost too much, and it is known by its files' sizes and times.
DIGESTED_BYTES = 128 << 20
# The largest volumes imaged so far have a few 10^15 voxels. A header costs nothing, and can claim any size.
MAX_VOXELS, MAX_EMPTY_VOXELS = 10**16, 10**13


class ChannelsLastError(InputError):
    """An array's last axis seems to be its channels, and nothing says whether it is."""


@dataclass
class Source:
    """An array as it is stored, slowest axis first. What `read` gives is cast to `dtype`.

    `axes` has a letter of "tczyx" for each axis, if the file says. `scale` and `origin` are in nm, for every
    axis or for the spatial ones, in stored order. `record` is what volnet noted when it wrote the array.
    `ome_origin` is as in `VolumeInfo`, and `empty` says that no voxel is stored. `stamp` gives something that
    changes when the array does, where the size and time of the named file would not.
    """

    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Index], np.ndarray]
    axes: str | None = None
    scale: Sequence[float | None] | None = None
    origin: Sequence[float | None] | None = None
    chunks: Sequence[int] | None = None
    colour: bool = False
    attrs: Mapping[str, Any] = field(default_factory=dict)
    record: Mapping[str, Any] = field(default_factory=dict)
    dataset: str | None = None
    close: Callable[[], None] = lambda: None
    ome_origin: Sequence[float | None] | None = None
    empty: bool = False
    stamp: Callable[[], Any] | None = None


def file_stamps(paths: Iterable[Path]) -> str:
    return fingerprint([(path.name, (stat := path.stat()).st_size, stat.st_mtime_ns) for path in paths])


def truncated(name: object, sign: str = "its header claims more than the file holds") -> InputError:
    return InputError(f"{name} is truncated: {sign}. Copy it again.")


def ambiguous(
    name: object, kind: str, choices: Mapping[str, str], remedy: str = "Name one of them"
) -> InputError:
    """For a name that could mean several volumes. `choices` has the name of each, with a word about it."""
    listed = [f"\n  {shlex.quote(each)}  {about}".rstrip() for each, about in choices.items()]
    more = f"\n  and {len(listed) - 30} more" if len(listed) > 30 else ""
    return InputError(f"{name} holds several {kind}. {remedy}:{''.join(listed[:30])}{more}")


class StoredVolume(Volume):
    """A source, with its axes put in order and its geometry in nm."""

    def __init__(self, name: VolumeName, format: Format, source: Source, options: ReadOptions) -> None:
        self.name, self.format, self.source, self.stored_as = name.text, format, source, name
        if source.dtype.kind not in "biuf" or source.dtype.itemsize > 8:
            raise InputError(f"{name} holds values of type {source.dtype}. Give a volume of real numbers.")
        if 0 in source.shape or len(source.shape) < 2:
            shape = format_shape(source.shape) or "one number"
            raise InputError(f"{name} is not a volume: its shape is {shape}. Give an image or a stack.")
        self.axes = axes = _resolve_axes(name, source, options)
        sizes = dict(zip(axes, source.shape, strict=True))
        limit = MAX_EMPTY_VOXELS if source.empty else MAX_VOXELS
        if math.prod(sizes.get(axis, 1) for axis in "zyx") > limit and not name.sparse:
            raise InputError(
                f"{name} declares {format_shape(source.shape)} voxels{' and stores none' * source.empty}. "
                f"The limit{' for an empty volume' * source.empty} is 10^{math.log10(limit):.0f} voxels. "
                "If that shape is right, add @sparse to the name and give --region."
            )
        count = sizes.get("c", 1)
        picked = name.channels or slice(0, None)
        self._channels = slice(picked.start, picked.stop or count)
        if picked.start >= count or self._channels.stop > count:
            raise InputError(f"{name}: the volume has {count} channel(s). Pick within @c=0:{count}.")
        channels = self._channels.stop - picked.start
        attrs = {**source.record.get("attrs", {}), **source.attrs}
        if isinstance(attrs.get("offsets"), list) and len(attrs["offsets"]) == count:
            attrs["offsets"] = attrs["offsets"][self._channels]
        chunks = dict(zip(axes, source.chunks or (), strict=False))
        size, offset, ome_origin = _resolve_geometry(name, source, axes, options)
        if (stated := attrs.pop(ORIENTATION, None)) and not name.unoriented:
            attrs[ORIENTATION] = _resolve_orientation(Orientation(**stated), name, source, axes, size)
        self.info = VolumeInfo(
            triple(sizes.get(axis, 1) for axis in "zyx"),
            source.dtype,
            channels if channels > 1 else None,
            size,
            offset,
            chunks=triple(chunks.get(axis, 1) for axis in "zyx") if chunks else None,
            attrs=attrs,
            colour=(source.colour or source.record.get("colour", False)) and channels == count,
            ome_origin=ome_origin,
        )

    def _read(self, box: Box) -> np.ndarray:
        ranges = dict(zip("czyx", (self._channels, *box.slices), strict=True))
        time = self.stored_as.time or 0
        index = [
            ranges.get(axis, slice(time, time + 1) if size > 1 else slice(0, 1))
            for axis, size in zip(self.axes, self.source.shape, strict=True)
        ]
        with blamed_on(self.name, f"the region {box} cannot be read"):
            array = self.source.read(tuple(index))
        return array.transpose(np.argsort(["czyx".find(axis) for axis in self.axes], kind="stable"))

    def identity(self) -> str:
        return self._identity

    @functools.cached_property
    def _identity(self) -> str:
        info, name, source = self.info.replace(chunks=None), self.stored_as, self.source
        if info.nbytes <= DIGESTED_BYTES:
            return fingerprint(info, hashlib.sha256(self.read().data).hexdigest())
        stamp = source.stamp() if source.stamp else file_stamps([name.path])
        picked = str(self._channels) + f"@{name.time}" * bool(name.time)
        return fingerprint(info, [stamp, source.record.get("fingerprint"), self.axes, picked])

    def close(self) -> None:
        self.source.close()


def _resolve_axes(name: VolumeName, source: Source, options: ReadOptions) -> str:
    """A letter for each stored axis. Of those that are not among "czyx", one index is read."""
    shape, axes = source.shape, source.axes
    if options.axes and (options.overrule or not axes):
        real = [at for at, size in enumerate(shape) if size > 1]
        if len(options.axes) == len(shape):
            axes = options.axes
        elif len(options.axes) == len(real):
            axes = "".join(options.axes[real.index(at)] if at in real else "t" for at in range(len(shape)))
        elif options.overrule:
            raise InputError(
                f"{name}: --axes {options.axes} names {len(options.axes)} axes, but the stored shape is "
                f"{format_shape(shape)}. Give a letter for each axis, in that order."
            )
    if not axes and len(shape) == 4 and shape[0] > 4 and shape[1] == 1 and "offsets" not in source.attrs:
        log.info(f"{name} is read as {shape[0]} sections. Give --axes czyx if they are channels of one.")
        axes = "zcyx"
    stated, axes = bool(axes), axes or _usual_axes(shape)
    c, z, y, x = (dict(zip(axes, shape, strict=True)).get(axis, 1) for axis in "czyx")
    if not (stated or source.record or source.attrs.get("offsets")) and x <= 4 < min(c, y):
        raise ChannelsLastError(
            f"{name} has the shape {format_shape(shape)}, and does not say which axis holds the channels. "
            f"Give --axes zyxc if the last does, or --axes czyx if it has {c} channels of {z} x {y} x {x}."
        )
    times = [size for axis, size in zip(axes, shape, strict=True) if axis == "t" and size > 1]
    if len(times) > 1 or (times and not stated):
        raise InputError(
            f"{name} has the shape {format_shape(shape)}, which is more than channel, z, y and x. "
            "Name its axes, as with --axes tczyx, and add @t=0 to its name to pick a time point."
        )
    if (name.time or 0) >= math.prod(times):
        raise InputError(f"{name}: the volume has {math.prod(times)} time point(s), counted from @t=0.")
    if times and name.time is None:
        remedy = "Add @t=0 to its name to pick a time point"
        if z == 1 or c == 1:
            spare, meaning = ("z", "sections") if z == 1 else ("c", "channels")
            swapped = axes.translate(str.maketrans("t" + spare, spare + "t"))
            remedy += f", or if they are really {meaning}, give --axes {swapped}"
        raise InputError(f"{name} has a time axis of {times[0]} points (its axes are {axes}). {remedy}.")
    if not {"y", "x"} <= set(axes) or any(axes.count(axis) > 1 for axis in "czyx"):
        raise InputError(f'{name} calls its axes "{axes}". Say which is which with --axes, such as zyx.')
    return axes


def _usual_axes(shape: tuple[int, ...]) -> str:
    """Channel, z, y, x from the last axis back, passing over spare axes of size 1."""
    real = list(range(len(shape)))
    while len(real) > 3 and shape[real[-1]] == 1:
        real.pop()
    for at in [at for at in real if shape[at] == 1][: max(len(real) - 4, 0)]:
        real.remove(at)
    letters = dict(zip(reversed(real), "xyzc", strict=False))
    return "".join(letters.get(at, "t") for at in range(len(shape)))


def _by_axis(values: Sequence[float | None] | None, axes: str) -> list[float | None] | None:
    """The z, y and x among values given for every axis, or for the spatial ones only."""
    spatial = [axis for axis in axes if axis in "zyx"]
    for letters in (axes, spatial, "zyx"):
        if values is not None and len(values) == len(letters):
            return [dict(zip(letters, values, strict=True)).get(axis) for axis in "zyx"]
    return None


def _resolve_orientation(
    stated: Orientation, name: VolumeName, source: Source, axes: str, size: Spacing | None
) -> Orientation:
    """With the axes and the voxel size that the user gave."""
    stored = dict(zip(axes, source.axes or axes, strict=True))
    if sorted(order := [stored.get(axis, axis) for axis in "zyx"]) == ["x", "y", "z"]:
        stated = stated.transposed(["zyx".index(axis) for axis in order])
    own = _resolve_geometry(name, source, axes, AS_STATED)[0]
    stated = replace(stated, voxel_size=stated.voxel_size or own)  # `predict` may have taken the model's
    return stated.resized(own, size) if size and size != own else stated


def _resolve_geometry(
    name: VolumeName, source: Source, axes: str, options: ReadOptions
) -> tuple[Spacing | None, Spacing | None, Spacing | None]:
    size = offset = ome_origin = None
    if scale := _by_axis(source.scale, axes):
        if scale[0] is None and ("z" not in axes or source.shape[axes.index("z")] == 1):
            scale[0] = scale[1]  # a lone section has no thickness to state
        if len(known := [value for value in scale if value and 0 < value < math.inf]) == 3:
            size = spacing(known)
    if (origin := _by_axis(source.origin, axes)) and all(math.isfinite(value or 0) for value in origin):
        steps = (1, 1, 1) if size or not scale else scale  # without a voxel size, it counts in voxels
        offset = spacing((value or 0) / (step or 1) for value, step in zip(origin, steps, strict=True))
    if size and (origin := _by_axis(source.ome_origin, axes)):
        ome_origin = spacing(value or 0 for value in origin)
    ome_origin = source.record.get("ome_origin", ome_origin)
    # The record has these only where the format's own fields cannot hold them.
    size = source.record.get("voxel_size", size)
    if not offset or any(source.record.get("offset") or ()):
        offset = source.record.get("offset", offset)
    given = options.voxel_size
    if given and (options.overrule or not size):
        if size and not np.allclose(size, given):
            stated, used = format_shape(size), format_shape(given)
            log.warning(f"{name} states a voxel size of {stated} nm. Using {used}, as given.")
        offset = offset and spacing(np.divide(offset, size or 1) * given)
        ome_origin = ome_origin and spacing(np.divide(ome_origin, size or 1) * given)
        size = given
    return size, offset, ome_origin
