"""Measure a volume's scaling once, then read any box of it as the net should see it."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.inference.images.defects import runs
from volnet.inference.images.percentiles import percentiles
from volnet.inference.images.repairs import Repairs
from volnet.inference.images.statistics import (
    Statistics,
    in_parts,
    read_finite,
    read_mask,
    section_statistics,
    tiles,
)
from volnet.inference.images.survey import survey
from volnet.jobs.sharing import Arrays, parts_of, shared
from volnet.progress import Progress, silent
from volnet.spec.normalization import Normalization
from volnet.volumes import View, Volume, VolumeInfo, read_padded

# What programs multiply 8-bit values by when they save them in a wider type.
_WIDENINGS = {"uint16": (1, 257, 256), "float32": (1, 1 / 255), "float64": (1, 1 / 255)}

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Scaling:
    """`(value - centre) * gain`. Both are `(channel, section)` from section `first`, or have one column.

    With `repairs`, they have a column for every section.
    """

    centre: np.ndarray
    gain: np.ndarray
    first: int = 0
    repairs: Repairs | None = None
    fades: bool = field(default=False, compare=False)
    """As in `Survey`, for a model's summary of its training images."""
    clip: tuple[float, float] | None = None

    def apply(self, values: np.ndarray, z: int) -> np.ndarray:
        """A new float32 array from `(c, z, y, x)` values whose first section is the volume's `z`."""
        start = z - self.first
        sections = slice(None) if self.centre.shape[1] == 1 else slice(start, start + values.shape[1])
        exact = np.result_type(values.dtype, np.float32)  # float32 cannot hold 32-bit grey values
        scaled = values - self.centre[:, sections, None, None].astype(exact)
        scaled *= self.gain[:, sections, None, None].astype(exact)
        return scaled.astype(np.float32, copy=False)

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Scaling":
        repairs = Repairs.from_json(stored["repairs"]) if stored.get("repairs") else None
        clip = stored.get("clip") and tuple(stored["clip"])
        return cls(np.array(stored["centre"]), np.array(stored["gain"]), stored["first"], repairs, clip=clip)

    def followed_by(self, normalization: Normalization) -> "Scaling":
        """With a normalisation's last steps. A blank section, which has no gain, stays 0."""
        mean, std = (np.array(each)[:, None] for each in (normalization.mean, normalization.std))
        centre, gain = np.broadcast_arrays(self.centre + mean * _gain(self.gain), self.gain / std)
        return replace(self, centre=centre, gain=gain, clip=normalization.clip)


def measure_scaling(
    volume: Volume,
    normalization: Normalization,
    *,
    mask: Volume | None = None,
    needed: Box | None = None,
    progress: Progress = silent,
) -> Scaling:
    """The scaling of a whole volume as it is, from its voxels within any `mask` (on the same grid).

    `needed` bounds the boxes that will be read. It spares reading other sections, and changes no value.
    """
    return _measured(volume, normalization, mask, needed, progress).followed_by(normalization)


def _measured(
    volume: Volume, normalization: Normalization, mask: Volume | None, needed: Box | None, progress: Progress
) -> Scaling:
    depth = volume.info.shape[0]
    if not normalization.measured:
        factor = _unit_factor(volume, normalization.dtype, progress)
        low, high = normalization.range or (-1, 1)
        return Scaling(np.full((1, 1), (low + high) / 2 / factor), np.full((1, 1), factor * 2 / (high - low)))
    start, stop = (0, depth) if needed is None else (needed.start[0], needed.stop[0])
    mirrored = range(max(min(start, 2 * depth - stop), 0), min(max(stop, -start), depth))
    if normalization.method == "section":
        return _section_scaling(volume, mirrored, mask, progress)
    if normalization.percentiles:
        return _percentile_scaling(volume, normalization, mirrored, mask, progress)
    statistics = section_statistics(volume, range(depth), mask, progress)
    if mask is not None and not statistics.count.any():
        raise _empty_mask(volume, mask)
    centre, spread = _centre_and_spread(statistics, normalization)
    return Scaling(centre, _gain(spread))


def repaired_scaling(
    volume: Volume,
    normalization: Normalization,
    *,
    mask: Volume | None = None,
    bridges: bool = True,
    level_objects: bool = False,
    progress: Progress = silent,
) -> Scaling:
    """The scaling of a whole volume's imaged voxels, with the repairs that it needs."""
    found = survey(volume, mask, progress, level_objects=level_objects)
    repairs = replace(found.repairs, bridges=bridges)
    if bridged := np.flatnonzero(repairs.bridged).tolist():
        listed = ", ".join(map(str, bridged[:8])) + ", ..." * (len(bridged) > 8)
        log.info("%s: neighbouring sections stand in for what is blank at z = %s.", volume.name, listed)
    if repairs.any_blank:
        log.info("%s has blank parts, which count as outside the volume.", volume.name)
    if not normalization.measured:
        fixed = measure_scaling(volume, normalization, progress=progress)
        centre, gain = (np.broadcast_to(each, found.gain.shape) for each in (fixed.centre, fixed.gain))
        return Scaling(centre, gain, repairs=repairs, clip=fixed.clip)
    if normalization.percentiles:

        def imaged(box: Box) -> np.ndarray:
            return read_mask(mask, box) & ~repairs.outside(volume, box)

        within = View(volume, VolumeInfo(volume.info.shape, np.dtype(bool)), imaged)
        raw = _percentile_scaling(volume, normalization, range(volume.info.shape[0]), within, progress)
        gain, shift = (
            (np.ones_like(found.gain), 0) if normalization.per_section else (found.gain, found.shift)
        )
        return Scaling(raw.centre * gain + shift, raw.gain / gain, 0, repairs).followed_by(normalization)
    statistics = found.statistics
    if mask is not None and not (statistics.count.any() or found.blank or repairs.lost.any()):
        raise _empty_mask(volume, mask)
    centre, spread = _centre_and_spread(statistics, normalization)
    if normalization.method == "section" and len(seen := np.flatnonzero(statistics.count[0])):
        nearest = seen[np.searchsorted(seen, range(len(repairs.lost))).clip(0, len(seen) - 1)]
        centre, spread = statistics.mean[:, nearest], statistics.deviation[:, nearest]
    scaling = Scaling(centre * found.gain + found.shift, _gain(spread * found.gain), 0, repairs, found.fades)
    return scaling.followed_by(normalization)


def read_normalized(
    volume: Volume, scaling: Scaling, box: Box, mode: Literal["symmetric", "constant"] = "symmetric"
) -> np.ndarray:
    """The float32 `(c, z, y, x)` values in `box`. Beyond the volume they are mirrored, or 0."""

    def scaled(inside: Box) -> np.ndarray:
        if scaling.repairs:
            values = scaling.repairs.read(volume, inside, scaling.centre, scaling.gain)
        else:
            values = scaling.apply(read_finite(volume, inside), inside.start[0])
        return values.clip(*scaling.clip) if scaling.clip else values

    info = volume.info.replace(dtype=np.float32, channels=volume.info.channels or 1)
    return read_padded(View(volume, info, scaled), box, mode)


def _centre_and_spread(statistics: Statistics, normalization: Normalization) -> tuple[np.ndarray, np.ndarray]:
    """Of all sections together."""
    whole = statistics.pooled()
    if normalization.method == "range":
        return (whole.low + whole.high) / 2, (whole.high - whole.low) / 2
    return whole.mean, whole.deviation


def _section_scaling(volume: Volume, sections: range, mask: Volume | None, progress: Progress) -> Scaling:
    found = section_statistics(volume, sections, mask, progress)
    mean, deviation = found.mean, found.deviation
    # A section that the mask misses is still context for its neighbours, and is measured whole.
    for start, stop in runs(found.count[0] == 0):
        whole = section_statistics(volume, sections[start:stop], None, progress)
        mean[:, start:stop], deviation[:, start:stop] = whole.mean, whole.deviation
    return Scaling(mean, _gain(deviation), sections.start)


def _percentile_scaling(
    volume: Volume, normalization: Normalization, sections: range, mask: Volume | None, progress: Progress
) -> Scaling:
    """A section that the mask misses is measured whole."""
    wanted, whole = normalization.percentiles or (), volume.info.box

    def of(box: Box) -> np.ndarray | None:
        if (ends := percentiles(volume, box, wanted, mask, progress)) is not None:
            return ends
        if mask and not normalization.per_section:
            raise _empty_mask(volume, mask)
        return percentiles(volume, box, wanted, None, progress)

    boxes = (
        [Box.of((1, *whole.shape[1:]), (z, 0, 0)) for z in sections] if normalization.per_section else [whole]
    )
    parts = parts_of(len(boxes), len(boxes) * boxes[0].size)
    found = shared(parts, lambda part: {"ends": np.array([of(boxes[index]) for index in part])})
    low, high = np.concatenate([each["ends"] for each in found]).T
    return Scaling(low, _gain(high - low), sections.start * normalization.per_section)


def _empty_mask(volume: Volume, mask: Volume) -> InputError:
    return InputError(f"{mask.name}: the mask is 0 everywhere in {volume.name}. Mark the voxels to use.")


def _gain(spread: np.ndarray) -> np.ndarray:
    """One over the spread. A blank section has none, and becomes all 0."""
    return np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)


def _unit_factor(volume: Volume, trained: str | None, progress: Progress) -> float:
    """What to multiply the volume's values by, to get those of training data of the type `trained`.

    This matters only where the model's scaling is fixed. One that is measured from the volume has no unit.
    """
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
    factors = possible = np.array(_WIDENINGS.get(volume.info.dtype.name, (1,)), float)

    def narrow(boxes: Iterator[Box]) -> Arrays:
        left = factors.tolist()
        while left and (box := next(boxes, None)):
            values = read_finite(volume, box)
            left = [factor for factor in left if _is_8_bit(values / factor)]
        return {"factors": np.array(left)}

    for found in in_parts(tiles(volume, volume.info.box, 32), progress, narrow):
        if not (possible := possible[np.isin(possible, found["factors"])]).size:
            return None
    return float(possible[0])


def _is_8_bit(values: np.ndarray) -> bool:
    return bool(np.abs(values - values.round().clip(0, 255)).max() < 1e-3)
