"""Stored values as integer ids, or as a mask."""

from collections.abc import Iterable, Sequence

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.volumes.cutting import pieces, read_samples, sample_blocks
from volnet.volumes.labels import signs
from volnet.volumes.views import position
from volnet.volumes.volume import View, Volume


def as_labels(volume: Volume, nan: int = 0) -> Volume:
    """Integer ids in `(z, y, x)`, from integers, booleans, whole-valued floats or colours."""
    info = volume.info
    if info.colour and info.dtype.kind == "u" and info.dtype.itemsize <= 2:
        return _from_colours(volume)
    if (info.channels or 1) > 1:
        raise InputError(
            f"{volume.name} has {info.channels} channels, and labels have one. Add @c=0 to its name to pick "
            "one, or give --axes if its axes are in another order than channel, z, y, x."
        )
    if info.dtype.kind != "f":
        ids = np.dtype(np.uint8) if info.dtype == bool else info.dtype
        same = ids == info.dtype and info.channels is None
        return volume if same else View(volume, info.replace(dtype=ids, channels=None), volume.read, "labels")

    def read(box: Box) -> np.ndarray:
        values = volume.read(box)
        with np.errstate(invalid="ignore"):
            whole = values.astype(np.int64)
        if (wrong := (whole != values) & ~np.isnan(values)).any():
            raise InputError(
                f"{volume.name} holds {values[wrong][0]:g} at {position(box, wrong)}, which is no label. "
                "Labels are whole numbers: check that this is not an image or a prediction, "
                "nor resized with blending."
            )
        whole[np.isnan(values)] = nan
        return whole

    return View(volume, info.replace(dtype=np.int64, channels=None), read, "labels")


def among(ids: np.ndarray, values: Iterable[int]) -> np.ndarray:
    """Where ids have one of a few values. `np.isin` would round those beyond 2**53."""
    found, high = np.zeros(ids.shape, bool), int(ids.max(initial=0))
    low = 0 if ids.dtype.kind == "u" else int(ids.min(initial=0))
    for value in values:
        if low <= value <= high:
            found |= ids == value
    return found


def without(ids: np.ndarray, values: Iterable[int]) -> np.ndarray:
    """`ids` itself, with 0 in place of these values."""
    ids[among(ids, values)] = 0
    return ids


def zeroed(volume: Volume, values: Sequence[int]) -> Volume:
    return volume.map(lambda ids: without(ids, values), values)


def _from_colours(volume: Volume) -> Volume:
    """An id for each colour. The background is what is transparent, or else black, or else white."""
    info = volume.info
    bits, full = 8 * info.dtype.itemsize, np.iinfo(info.dtype).max
    ids = np.dtype(f"u{4 * info.dtype.itemsize}")
    seen = np.concatenate([block.reshape(len(block), -1) for block in read_samples(volume)], axis=1)
    black, white = (seen[:3] == 0).all(axis=0), (seen[:3] == full).all(axis=0)
    clear = seen[3] == 0 if info.channels == 4 else np.zeros_like(black)
    if clear.all() and not black.all():  # some programs leave alpha at 0 where they mean to have none
        background = "black"
    elif clear.any():
        background = "clear"
    else:
        grey = (seen[:3] == seen[0]).all()
        background = "white" if not grey and white.mean() > 0.2 > 20 * black.mean() else "black"

    def pack(colours: np.ndarray) -> np.ndarray:
        red, green, blue, *alpha = colours.astype(ids)
        packed = (red << 2 * bits) | (green << bits) | blue
        if background != "black":
            empty = alpha[0] == 0 if background == "clear" else packed == (1 << 3 * bits) - 1
            packed[packed == 0] = 1 << 3 * bits
            packed[empty] = 0
        return packed

    key = ("colours",) if background == "black" else ("colours", background)
    return volume.map(pack, *key, dtype=ids, channels=None)


def as_mask(volume: Volume) -> Volume:
    """True where a voxel is not 0, NaN or transparent, in `(z, y, x)`. A blurred mask is cut at half."""
    info = volume.info
    drawn = as_labels(volume) if info.colour and info.channels == 4 and info.dtype.kind == "u" else None

    def level(box: Box) -> np.ndarray:
        values = volume.read(box).reshape(-1, *box.shape)[: 3 if info.colour else None]
        values = np.nan_to_num(values) if info.dtype.kind == "f" else values
        return values[0] if len(values) == 1 else np.abs(values).max(axis=0)

    def read(box: Box) -> np.ndarray:
        return level(box) > top / 2 if top else (drawn.read(box) if drawn else level(box)) != 0

    levels, top = View(volume, info.replace(channels=None), level), None
    mask = info.replace(dtype=bool, channels=None, attrs={})
    if info.dtype != bool:
        blocks = [block for _, block in sample_blocks(levels, info.box, search=False)]
        values = signs.distinct(blocks)
        top = signs.blurred_mask_top(blocks) if len(values) > 4 else None
        unlike = 2 <= len(values) <= 3 or signs.is_image(blocks, values)
        if unlike and not top and 0 not in values and all(read(box).all() for box in pieces(info)):
            raise InputError(
                f"{volume.name} is 0 nowhere, so it would mask nothing: it holds values from {values[0]:g} "
                f"to {values[-1]:g}. Save the mask with 0 outside, or to use every voxel, leave it out."
            )
    return View(volume, mask, read, *(("mask", top) if top else ("mask",)))
