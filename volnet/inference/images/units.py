"""Bring grey values of one type to the unit of the type that a model was trained on.

This matters only where the model's scaling is fixed. One that is measured from the volume has no unit.
"""

import logging

import numpy as np

from volnet.errors import InputError
from volnet.inference.images.statistics import read_finite, tiles
from volnet.progress import Progress, Update, silent
from volnet.volumes import Volume

# What programs multiply 8-bit values by when they save them in a wider type.
_WIDENINGS = {"uint16": (1, 257, 256), "float32": (1, 1 / 255), "float64": (1, 1 / 255)}

log = logging.getLogger(__name__)


def unit_factor(volume: Volume, trained: str | None, progress: Progress = silent) -> float:
    """What to multiply the volume's values by, to get those of training data of the type `trained`."""
    given = volume.info.dtype
    if trained is None or trained == given.name or (trained.startswith("float") and given.kind == "f"):
        return 1.0
    if trained == "uint8" and (widening := _find_widening(volume, progress)):
        if widening != 1:
            log.info("%s is 8-bit data times %.6g, and is scaled back for the model.", volume.name, widening)
        return 1 / widening
    raise InputError(
        f"{volume.name} is {given.name}, but the model was trained on {trained} with a fixed scaling, and "
        f"nothing says which {given.name} value means which {trained} one. Save the volume as {trained}, "
        "or train with the normalisation `volume` or `section`, which hold for any type."
    )


def _find_widening(volume: Volume, progress: Progress) -> float | None:
    """The factor that turns some 8-bit volume into this one, if there is one."""
    possible, tiling = list(_WIDENINGS.get(volume.info.dtype.name, (1,))), tiles(volume, volume.info.box, 32)
    for index, box in enumerate(tiling):
        values = read_finite(volume, box)
        possible = [factor for factor in possible if _is_8_bit(values / factor)]
        if not possible:
            return None
        progress(Update("Measuring", index + 1, len(tiling), "blocks"))
    return possible[0]


def _is_8_bit(values: np.ndarray) -> bool:
    return bool(np.abs(values - values.round().clip(0, 255)).max() < 1e-3)
