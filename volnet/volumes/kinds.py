"""What a volume seems to be, going by its description and a few blocks."""

from collections.abc import Iterable

import numpy as np

from volnet.volumes.labels import signs
from volnet.volumes.volume import VolumeInfo

_NOISY = 0.6  # in labels nearly every voxel equals the next, and in a noisy image few do
_RAMPS = 0.3  # more `signs.blending` than even small objects have
_MANY_VALUES = 12  # more than nested classes have
_MANY_CONTACTS = 16  # more than an object has in dense tissue


def likely_kind(info: VolumeInfo, blocks: Iterable[np.ndarray]) -> str:
    """One of "affinities", "probabilities", "mask", "labels" and "image"."""
    if info.attrs.get("offsets"):
        return "affinities"
    blocks = list(blocks)
    values = np.concatenate([block.ravel() for block in blocks])
    values = values[np.isfinite(values)]
    whole = info.dtype.kind != "f" or bool((values == np.round(values)).all())
    unit = bool(values.size and values.min() >= 0 and values.max() <= 1)
    several = (info.channels or 1) > 1 and not info.colour
    polar = (unit or info.dtype == np.uint8) and _is_polar(values * 255.0 if unit else values)
    if several and (info.channels or 1) >= 3 and (polar or (unit and np.median(values) > 0.25)):
        return "affinities"
    if not whole:
        return "probabilities" if polar else "image"
    if several:
        return "image"
    if info.dtype.itemsize == 1 and len(np.unique(values[values != 0])) <= 1:
        return "mask"
    if are_labels([block.reshape(-1, *block.shape[-2:]) for block in blocks]) is not False:
        return "labels"
    return "probabilities" if polar else "image"


def are_labels(blocks: signs.Blocks) -> bool | None:
    """Whether `(z, y, x)` blocks hold labels or a mask, and not an image. None where they could be either.

    Neither the type nor the number of values tells. Labels are flat up to an outline, and there jump to any
    other id. An image is noisy, or else smooth, and then passes through each grey on its way to another.
    """
    dtype = blocks[0].dtype
    blocks = [np.nan_to_num(block, posinf=0, neginf=0) for block in blocks]
    values = np.array(signs.distinct(blocks), dtype)
    if dtype.kind == "f" and (values % 1).any():
        return False
    if len(values) <= 2 or (dtype.kind != "f" and values[-1] >= 2**32):
        return True
    rows = [np.moveaxis(np.searchsorted(values, block), axis, 0) for block in blocks for axis in (1, 2)]
    here, beside = (np.concatenate([row[side].ravel() for row in rows]) for side in (np.s_[:-1], np.s_[1:]))
    if not (differ := here != beside).any():
        return True
    # An image is flat too in its background, and where it is padded or saturated.
    telling = ~np.isin(np.arange(len(values)), (0, len(values) - 1, int(np.bincount(here).argmax())))
    inner = differ[telling[here] & telling[beside]]
    change = inner.mean() if len(inner) >= 16 else 0
    here, beside = here[differ], beside[differ]
    steps = np.abs(here - beside)
    are_alike = steps.mean() < 0.9 * np.abs(here - np.roll(beside, len(beside) // 3 + 7)).mean()
    if change > _NOISY:
        # Noise alone is a camera's if it has a camera's range, and more than a few scattered values.
        low, high = float(values[0]), float(values[-1])
        is_dense = len(values) > min(4 * _MANY_VALUES, (high - low) / 2)
        return False if are_alike or (is_dense and high < 2**24 and dtype != np.uint64) else None
    ramps, by_one = signs.blending(blocks, values.tolist()), np.mean(steps == 1)
    is_terraced = len(values) >= _MANY_VALUES and by_one > 0.9
    if by_one > 0.5 and ramps > (_RAMPS / 3 if is_terraced else _RAMPS):
        return False
    # In an image that was enlarged by repeating its voxels, each grey meets many others.
    contacts = len(np.unique(here * len(values) + beside)) / len(values)
    is_blocky = are_alike and change > 0.1 and contacts > _MANY_CONTACTS
    return None if ramps > _RAMPS or is_terraced or is_blocky else True


def _is_polar(values: np.ndarray) -> bool:
    """Whether values from 0 to 255 crowd the ends, as a prediction's do.

    Fluorescence crowds the low end too, but its histogram falls all the way, up to any saturated voxels.
    """
    low, _, upper, top, full = np.histogram(values, (0, 32, 192, 224, 255, 256))[0] / max(values.size, 1)
    rises = top > max(1.3 * upper, 0.001) or (full > 0 and (values == 0).mean() + full > 0.95)
    return bool((low > 0 and rises and low + top + full > 0.4) or 0.5 < top + full < 1)
