"""The gate for masks."""

import numpy as np

from volnet.geometry import Box
from volnet.volumes.volume import View, Volume


def as_mask(volume: Volume) -> Volume:
    """True where any channel but alpha is neither 0 nor NaN, in `(z, y, x)`."""
    info = volume.info

    def read(box: Box) -> np.ndarray:
        values = volume.read(box).reshape(-1, *box.shape)[: 3 if info.colour else None]
        return ((values != 0) & (values == values)).any(axis=0)

    return View(volume, info.replace(dtype=bool, channels=None, attrs={}), read, "mask")
