"""How brightness changes along z, from each section's `PERCENTILES` and its noise."""

import numpy as np
from scipy import ndimage

PERCENTILES = (0.002, 0.05, 0.5, 0.95, 0.998)
# How far the logarithm of contrast varies by content alone: in tissue, and among objects on a background.
_TISSUE, _OBJECTS = 0.15, 0.5


def is_tissue(low: np.ndarray, middle: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether these percentiles are of tissue. Among objects, most voxels are at one end."""
    return (middle - low > 0.38 * (high - low)) & (middle - low < 0.9 * (high - low))


def find_drift(percentiles: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, ...]:
    """The gain and shift of each section.

    A change of brightness scales contrast and noise alike, and moves dark and bright voxels together. A
    change of content does not, so only what both measures agree on is corrected.
    """
    least, low, middle, high, most = percentiles
    usual_low, usual_middle, usual_high, usual_noise = np.median([low, middle, high, noise], 1)
    if (spread := usual_high - usual_low) <= 0 or usual_noise <= 0:
        return np.ones_like(low), np.zeros_like(low)

    # Where a section is so bright or dark that a percentile is clipped, the other tells where it would lie.
    below, above = np.median([middle - low, high - middle], 1)
    if min(below, above) > 0.1 * spread:
        high = np.where(high == most, np.maximum(high, middle + (middle - low) * above / below), high)
        low = np.where(low == least, np.minimum(low, middle - (high - middle) * below / above), low)

    def log_ratio(values: np.ndarray) -> np.ndarray:
        return np.log(np.maximum(values / np.median(values), 0.02))

    def between(wanted: np.ndarray | float, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.clip(wanted, np.minimum(a, b), np.maximum(a, b))

    contrast, grain = log_ratio(high - low), log_ratio(noise)
    if is_tissue(low, middle, high).mean() > 0.8:
        log_gain = between(0, contrast, 1.5 * grain)
    else:
        # The level of the background is the best measure, where it rises and falls with the noise.
        level = log_ratio(low) if usual_low > 2 * usual_noise else np.zeros_like(low)
        level *= level @ grain > 0.5 * level @ level
        # Without one, the noise is believed once it changes by more than content can, unless it is clipped.
        believed = np.ptp(between(0, contrast, grain)) > 1.6 * _OBJECTS and np.mean(low == least) < 0.7
        beyond = 0 if believed and not level.any() else _OBJECTS
        log_gain = between(level, between(level, grain - beyond, grain + beyond), contrast)
    gain = np.exp(_smoothed(log_gain, 0.07))
    shift = between(usual_middle * (1 - gain), low - gain * usual_low, high - gain * usual_high)
    moved = _smoothed((shift - usual_middle * (1 - gain)) / spread, 0.03)
    if max(np.abs(np.log(gain)).max(), np.abs(moved).max()) < _TISSUE:
        return np.ones_like(low), np.zeros_like(low)
    return gain, moved * spread + usual_middle * (1 - gain)


def _smoothed(values: np.ndarray, jump: float) -> np.ndarray:
    """A running median, which keeps steps, and any single value that is a `jump` away from it."""
    smooth = ndimage.median_filter(values, 5, mode="nearest")
    return np.where(np.abs(values - smooth) > jump, values, smooth)
