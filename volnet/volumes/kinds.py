"""What a volume seems to be, judged from its description and a few blocks."""

from collections.abc import Iterable

import numpy as np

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
    if several and (info.channels or 1) >= 3 and (unit or (info.dtype == np.uint8 and _is_polar(values))):
        return "affinities"
    if not whole:
        return "probabilities" if unit and _is_polar(values * 255) else "image"
    if several:
        return "image"
    if info.dtype.itemsize == 1 and len(np.unique(values[values != 0])) <= 1:
        return "mask"
    # Pairs of zeros say nothing, since an image is padded with them too.
    flat = sum(int(((block[..., 1:] == block[..., :-1]) & (block[..., 1:] != 0)).sum()) for block in blocks)
    pairs = sum(int((block[..., 1:] != 0).sum()) for block in blocks)
    wide = info.dtype.kind != "f" and info.dtype.itemsize >= 4
    if wide or flat >= FLAT_SHARE * pairs:
        return "labels"
    return "probabilities" if info.dtype == np.uint8 and _is_polar(values) else "image"


def _is_polar(values: np.ndarray) -> bool:
    """Whether values from 0 to 255 crowd the ends, as a prediction's do and an image's do not."""
    low, high = (values < 32).mean(), (values >= 224).mean()
    return bool((low > 0 and high > 0 and low + high > 0.4) or 0.5 < high < 1)
