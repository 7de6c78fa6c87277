"""What the samples of an image's sections show: which are lost, how it drifts, and what it truly spans."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from volnet.inference.images.defects import runs
from volnet.inference.images.margins import find_margins
from volnet.inference.images.repairs import Repairs
from volnet.inference.images.sections import Section, Value, sample_sections
from volnet.inference.images.statistics import Statistics
from volnet.progress import Progress, silent
from volnet.volumes import Volume

_PERCENTILES = (0.002, 0.05, 0.5, 0.95, 0.998)
# How far the logarithm of contrast varies by content alone: in tissue, and among objects on a background.
_TISSUE, _OBJECTS = 0.15, 0.5
_LEAST_SAMPLES = 400
_NEARBY = 19


@dataclass(frozen=True)
class Survey:
    """`(value - shift) / gain` has the brightness of the usual section. Both are `(channel, section)`."""

    repairs: Repairs
    gain: np.ndarray
    shift: np.ndarray
    statistics: Statistics
    """Of the imaged voxels at that brightness, repaired."""
    blank: float
    """The share of voxels in margins and lines."""
    spikes: float
    """The share of hot and dead pixels."""
    fades: bool
    """Whether it shows objects on a background whose brightness changes along z, levelled or not."""


def survey(
    volume: Volume, mask: Volume | None = None, progress: Progress = silent, *, level_objects: bool = True
) -> Survey:
    channels, depth = volume.info.channels or 1, volume.info.shape[0]
    sections, fills = sample_sections(volume, mask, np.zeros((depth, 4, 2)), progress)
    samples = {z: np.dstack(each.samples)[:, 0].mean(0) for z, each in enumerate(sections) if each.samples}
    if (margins := find_margins(volume, samples, has_fills=bool(fills))).any():
        sections, fills = sample_sections(volume, mask, margins, progress)
    backgrounds = [{value: n for value, n in each.flat.items() if value not in fills} for each in sections]
    imaged = np.array([each.imaged for each in sections])
    shown = imaged + [sum(each.values()) for each in backgrounds]
    blank = imaged + [each.flat.total() + each.margin for each in sections] - shown

    values, traits, spikes = [], np.full((7, channels, depth), np.nan), 0.0
    for z, section in enumerate(sections):
        values.append(np.empty((channels, 0)))
        if section.samples:
            values[z], traits[..., z], share = _describe(np.concatenate(section.samples, 2, dtype=float))
            spikes += share * section.imaged
    lost = _lost(sections, backgrounds, traits[1:4]) | ((shown == 0) & (blank > 0) & (mask is None))
    filled = shown / np.maximum(shown + blank, 1)
    torn = ~lost & (blank > 0) & (filled < 0.75 * ndimage.median_filter(filled, _NEARBY, mode="mirror"))
    known = ~lost & (np.array([each.shape[1] for each in values]) >= _LEAST_SAMPLES)

    gain, shift = np.ones((channels, depth)), np.zeros((channels, depth))
    # The few voxels that rise above a flat background say nothing of a section's brightness.
    if known.sum() > 1 and np.mean(imaged[~lost] >= 0.8 * shown[~lost]) > 0.6:
        for channel in range(channels):
            found = _drift(traits[:5, channel, known], traits[5, channel, known])
            gain[channel], shift[channel] = (np.interp(range(depth), np.flatnonzero(known), f) for f in found)
    _, low, middle, high, _, _, step = traits[..., known]
    tissue = _is_tissue(low, middle, high) & (high - low > 0.65 * step)  # noise alone spans half a step
    fades = bool(((gain != 1).any() or shift.any()) and tissue.mean() <= 0.8)
    if fades and not level_objects:
        gain, shift = np.ones_like(gain), np.zeros_like(shift)

    def levelled(array: np.ndarray, z: int) -> np.ndarray:
        return (array - shift[:, z, None]) / gain[:, z, None]

    used = np.flatnonzero(~lost & (shown > 0)).tolist()
    flats = {z: np.reshape(list(backgrounds[z]), (-1, channels)).T for z in used}
    pooled = np.concatenate([np.empty((channels, 0)), *(levelled(values[z], z) for z in used)], 1)
    flat = np.concatenate([np.empty((channels, 0)), *(levelled(flats[z], z) for z in used)], 1)
    bounds = np.array([_bounds(*each) for each in zip(pooled, flat, strict=True)])
    count, mean, variance = np.zeros((3, channels, depth))
    for z in used:
        own = levelled(np.concatenate([values[z], flats[z]], 1), z)
        specks = (np.abs(own - bounds.mean(1)[:, None]) > 2 * np.diff(bounds)).any(0)
        own = own.clip(bounds[:, :1], bounds[:, 1:])
        sampled = values[z].shape[1]
        weights = np.r_[np.full(sampled, imaged[z] / max(sampled, 1)), list(backgrounds[z].values())]
        weights *= ~specks | specks.all()
        count[:, z], mean[:, z] = shown[z], np.average(own, 1, weights)
        variance[:, z] = np.average((own - mean[:, z, None]) ** 2, 1, weights) * (np.ptp(own, 1) > 0)

    steps = np.where(traits[6] > 0, traits[6], np.ptp(bounds, 1)[:, None] * gain)
    limits = np.dstack([steps, bounds[:, None] * gain[..., None] + shift[..., None]])
    fill_values = sorted({value for z in np.flatnonzero(~lost) for value in sections[z].flat} & fills)
    both = np.concatenate([pooled, flat], 1) if len(used) else np.zeros((channels, 1))
    both = np.where((both < bounds[:, :1]) | (both > bounds[:, 1:]), bounds.mean(1, keepdims=True), both)
    return Survey(
        Repairs(np.reshape(fill_values, (-1, channels)), margins, lost, torn, limits),
        gain,
        shift,
        Statistics(count, mean, variance * count, both.min(1, keepdims=True), both.max(1, keepdims=True)),
        blank[~lost].sum() / max((shown + blank)[~lost].sum(), 1),
        spikes / max(shown.sum(), 1),
        fades,
    )


def _describe(samples: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """A section's values without spikes, its traits, and the share of spikes.

    The traits are the `_PERCENTILES`, the noise of dark voxels, and a spike's least step.
    """
    values, beside, below, above = samples.swapaxes(0, 1)
    differences, median = np.abs(values - beside), values.clip(below, above)
    usual = 4 * _quantiles(differences, 0.75)[0]
    step = np.maximum(usual, 0.5 * np.ptp(_quantiles(median, 0.05, 0.95), 0))
    spikes = (np.abs(values - median) > 1.5 * step[:, None]) & (step[:, None] > 0)
    values = np.where(spikes, median, values)
    dark = (below + above <= _quantiles(below + above, 0.5).T) & (differences <= step[:, None])
    noise = (differences * dark).sum(1) / np.maximum(dark.sum(1), 1)
    return values, np.vstack([_quantiles(values, *_PERCENTILES), noise, step]), float(spikes.any(0).mean())


def _quantiles(values: np.ndarray, *shares: float) -> np.ndarray:
    """`(share, channel)`. A sort is much quicker than `numpy.quantile`."""
    return np.sort(values)[:, (np.array(shares) * values.shape[1]).astype(int)].T


def _lost(
    sections: Sequence[Section], backgrounds: Sequence[dict[Value, int]], levels: np.ndarray
) -> np.ndarray:
    """Sections that are constant or nearly so, at a level that is not the background of those nearby."""
    levels, tissue = levels.copy(), np.array(_is_tissue(*levels).all(0))
    for z, (section, background) in enumerate(zip(sections, backgrounds, strict=True)):
        if background:
            value = max(background, key=background.__getitem__)
            share = background[value] / (section.imaged + sum(background.values()))
            if share > 0.95:
                levels[..., z], tissue[z] = value, False
            elif share > 0.05:
                levels[0, :, z] = np.fmin(levels[0, :, z], value)
                levels[2, :, z], tissue[z] = np.fmax(levels[2, :, z], value), False
    seen = np.flatnonzero(~np.isnan(levels[1, 0]))
    constant = np.array([bool(each.flat) and not each.varies for each in sections])
    lost = constant & np.isnan(levels[1, 0])
    if len(varied := seen[~constant[seen]]):
        nearby = ndimage.median_filter(levels[..., varied], (1, 1, _NEARBY), mode="mirror")
        nearest = np.searchsorted(varied, seen).clip(0, len(varied) - 1)
        (low, usual, high), (own_low, middle, own_high) = nearby[..., nearest], levels[..., seen]
        slack = 0.1 * (high - low)
        beyond = (middle < low - slack) | (middle > high + slack)
        within = (middle > low + slack) & (middle < high - slack) & _is_tissue(low, usual, high)
        faint = (own_high - own_low < 1.5 * slack) & (beyond | within)
        lost[seen] = faint.all(0)
    # A long run of noise is its own neighbourhood. It is lost if tissue breaks off at it, and does not fade.
    spread = (levels[2] - levels[0]).sum(0)
    for start, stop in runs(spread < 0.2 * spread[tissue].max(initial=0)):
        ends = [(own, z) for own, z in ((start, start - 1), (stop - 1, stop)) if 0 <= z < len(lost)]
        lost[start:stop] |= all(tissue[z] and spread[z] > 5 * spread[own] for own, z in ends)
    return lost


def _without_specks(ordered: np.ndarray) -> np.ndarray:
    """Sorted values, less the highest few if they lie far above the rest, or are equal and well above it."""
    top = ordered[len(ordered) * 9 // 10 :]
    spans = (top[:-1] - ordered[len(ordered) // 10]) * np.where(top[1:] == top[-1], 1.5, 10)
    gaps = np.flatnonzero((np.diff(top) > spans) & (spans > 0))
    return ordered[: len(ordered) - len(top) + gaps[0] + 1] if len(gaps) else ordered


def _bounds(values: np.ndarray, flat: np.ndarray) -> tuple[float, float]:
    """The least and greatest value that is believed, allowing for the bright tail of sparse objects."""
    if not values.size:
        return (flat.min(), flat.max()) if flat.size else (0, 0)
    ordered = -_without_specks(-_without_specks(np.sort(values))[::-1])[::-1]
    low, high = ordered[len(ordered) // 1000], ordered[-1 - len(ordered) // 1000]
    low, high = (ordered[0], ordered[-1]) if low == high else (low, high)
    return flat.min(initial=2 * low - high), flat.max(initial=2 * high - low)


def _is_tissue(low: np.ndarray, middle: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Whether these percentiles are of tissue. Among objects, most voxels are at one end."""
    return (middle - low > 0.38 * (high - low)) & (middle - low < 0.9 * (high - low))


def _drift(percentiles: np.ndarray, noise: np.ndarray) -> tuple[np.ndarray, ...]:
    """The gain and shift of each section, from its `_PERCENTILES` and its noise.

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
    if _is_tissue(low, middle, high).mean() > 0.8:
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
