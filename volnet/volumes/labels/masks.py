"""The gate for masks."""

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.volumes.cutting import pieces
from volnet.volumes.labels import signs
from volnet.volumes.labels.sample import sample_blocks
from volnet.volumes.labels.values import as_labels
from volnet.volumes.volume import View, Volume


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
