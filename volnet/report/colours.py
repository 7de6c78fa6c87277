"""Sections as `(y, x, 3)` arrays of red, green and blue from 0 to 1."""

import colorsys

import numpy as np

from volnet.targets.base import Target
from volnet.targets.codes import UNKNOWN

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)  # 2^64 over the golden ratio, whose multiples spread evenly
_HUES = np.array([colorsys.hsv_to_rgb(step / 256, 1, 1) for step in range(256)])
_CLIPPED_PERCENT = 0.2


def value_range(values: np.ndarray) -> tuple[float, float]:
    """The values to show as black and as white. A few outliers do not count."""
    values = values[np.isfinite(values)].astype(np.float64)
    if not values.size:
        return 0.0, 1.0
    low, high = np.percentile(values, [_CLIPPED_PERCENT, 100 - _CLIPPED_PERCENT])
    if low == high:
        low, high = values.min(), values.max()
    return (float(low), float(high)) if low < high else (min(float(low), 0.0), max(float(high), 1.0))


def shade(values: np.ndarray, limits: tuple[float, float] | None = None) -> np.ndarray:
    """`(y, x)` or `(c, y, x)` values. One channel is grey, two are red and cyan, and three are RGB."""
    channels = values.reshape(-1, *values.shape[-2:])
    channels = channels[np.minimum([0, 1, 2], len(channels) - 1)]
    low, high = limits or value_range(channels)
    scaled = (channels.astype(np.float64) - low) / (high - low)
    return np.moveaxis(np.nan_to_num(scaled).clip(0, 1), 0, -1)


def label_colours(labels: np.ndarray) -> np.ndarray:
    """A colour for each id, the same in every picture. Near ids get unlike colours."""
    mixed = labels.astype(np.uint64) * _GOLDEN
    saturation = 0.4 + 0.15 * ((mixed >> np.uint64(40)) % np.uint64(3))[..., None]
    return 1 - saturation * (1 - _HUES[mixed >> np.uint64(56)])


def tint(picture: np.ndarray, colours: np.ndarray, where: np.ndarray) -> np.ndarray:
    """The picture in `colours` wherever `where` is true, with its detail still showing."""
    return np.where(where[..., None], colours * (0.3 + 0.7 * picture.mean(axis=-1, keepdims=True)), picture)


def overlay(picture: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """The picture, tinted with a colour for each label but 0."""
    return tint(picture, label_colours(labels), labels != 0)


def _hatch(picture: np.ndarray, where: np.ndarray) -> np.ndarray:
    """The picture with grey stripes wherever `where` is true. A flat colour could be taken for a label's."""
    rows, columns = np.indices(where.shape)
    width = max(where.shape) // 100 + 1
    stripes = np.where((rows + columns) // width % 4 == 0, 0.75, 0.45)
    return np.where(where[..., None], stripes[..., None], picture)


def paint_codes(image: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Coded labels over the picture of their image. Stripes are where nothing is known."""
    return _hatch(overlay(image, np.maximum(codes, 0)), codes == UNKNOWN)


def paint_output(target: Target, values: np.ndarray, known: np.ndarray | None = None) -> np.ndarray:
    """From `(c, y, x)` values between 0 and 1. Stripes are where no channel shown is known."""
    known = np.ones(values.shape, bool) if known is None else known
    if target.classes and len(values) > 1:
        picture = np.moveaxis(values, 0, -1) @ label_colours(np.arange(len(values)) + 1)
    else:
        values, known = values[target.drawn], known[target.drawn]
        # An edge that leaves the labels takes the mean of the voxel's others, or it would look like a cut.
        values = np.where(known, values, (values * known).sum(axis=0) / np.maximum(known.sum(axis=0), 1))
        picture = shade(values if len(values) == 3 else values.mean(axis=0), (0, 1))
    return _hatch(picture.clip(0, 1), known.sum(axis=0) == 0)


def matched(segments: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """`segments` with new ids, so that each has the colour of the true object that it fits best.

    No two share an id, so a split still shows. Both have small positive ids, or 0.
    """
    renamed = np.arange(int(segments.max()) + 1) + int(truth.max())
    renamed[0] = 0
    both = (segments > 0) & (truth > 0)
    overlapping = np.stack([segments[both], truth[both]], dtype=np.int64)
    pairs, sizes = np.unique(overlapping, axis=1, return_counts=True)
    segments_taken, objects_taken = set(), set()
    for segment, true in pairs.T[np.argsort(-sizes, kind="stable")].tolist():
        if segment not in segments_taken and true not in objects_taken:
            renamed[segment] = true
            segments_taken.add(segment)
            objects_taken.add(true)
    return renamed[segments]
