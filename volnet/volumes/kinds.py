"""What a volume seems to be, going by its description and a few blocks."""

from collections.abc import Iterable

import numpy as np

from volnet.volumes.labels import signs
from volnet.volumes.volume import VolumeInfo

# In labels nearly every voxel equals the next, and in a noisy image almost none does.
FLAT_SHARE = 0.6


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
    wide = info.dtype.kind != "f" and info.dtype.itemsize >= 4
    if wide or signs.change(blocks, (-1,)) <= 1 - FLAT_SHARE:  # zeros do not count: images are padded too
        return "labels"
    return "probabilities" if polar else "image"


def _is_polar(values: np.ndarray) -> bool:
    """Whether values from 0 to 255 crowd the ends, as a prediction's do.

    Fluorescence crowds the low end too, but its histogram falls all the way, up to any saturated voxels.
    """
    low, _, upper, top, full = np.histogram(values, (0, 32, 192, 224, 255, 256))[0] / max(values.size, 1)
    rises = top > max(1.3 * upper, 0.001) or (full > 0 and (values == 0).mean() + full > 0.95)
    return bool((low > 0 and rises and low + top + full > 0.4) or 0.5 < top + full < 1)
