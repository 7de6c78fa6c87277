"""Find and fill the voxels of an image that show no specimen. Each rule looks only at nearby voxels.

So a box that is read with `HALO` voxels around it, and `ACROSS` in z, gets the values of the whole volume.
"""

import functools
from collections.abc import Sequence

import numpy as np

RUN = 16
"""So many equal voxels in a row or column are flat."""
REACH = 16
"""How far an image is mirrored into a blank part."""
ACROSS = 4
"""From how many sections away a blank voxel takes its value instead, if one shows it."""
_RUN_AT_EDGE = 4
_WIDEST_LINE = 4
FLAT_HALO = RUN + _WIDEST_LINE
HALO = FLAT_HALO + 2 * REACH

# Batcher's sorting network for eight values.
_SWAPS = [
    divmod(pair, 10) for pair in (1, 23, 45, 67, 2, 13, 46, 57, 12, 56, 4, 15, 26, 37, 24, 35, 12, 34, 56)
]
_CACHED_VOXELS = 1 << 16


def runs(marked: np.ndarray) -> np.ndarray:
    """The start and stop of each run of marks."""
    return np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2)


def _in_runs(marked: np.ndarray, length: int, beyond: int) -> np.ndarray:
    """The marks that lie in a run of `length` along the last axis. Each end counts for `beyond` more."""
    kept = np.pad(marked, [(0, 0)] * (marked.ndim - 1) + [(beyond, beyond)], constant_values=True)
    steps = [min(1 << i, length - (1 << i)) for i in range((length - 1).bit_length())]
    for step in steps:
        kept[..., :-step] &= kept[..., step:]
        kept[..., -step:] = False
    for step in steps if kept.any() else ():
        kept[..., step:] |= kept[..., :-step]
    return kept[..., beyond : beyond + marked.shape[-1]]


def flat_voxels(values: np.ndarray, *, edges: bool = True) -> np.ndarray:
    """The voxels of `(c, z, y, x)` values that lie in a run of equal ones. At `edges` a short run will do."""
    flat = np.zeros(values.shape[1:], bool)
    for along, marks in ((values, flat), (values.swapaxes(-1, -2), flat.swapaxes(-1, -2))):
        if along.shape[-1] >= RUN:
            same = functools.reduce(np.logical_and, along[..., 1:] == along[..., :-1])
            # Every run covers one of these groups or starts at an edge, and few rows have any.
            group, ends = RUN // 2, same.shape[-1] - RUN // 2 + 1
            groups = functools.reduce(np.logical_and, (same[..., i : i + ends : group] for i in range(group)))
            short = same[..., : _RUN_AT_EDGE - 1].all(-1) | same[..., 1 - _RUN_AT_EDGE :].all(-1)
            rows = np.nonzero(groups.any(-1) | (short & edges))
            kept = _in_runs(same[rows], RUN - 1, (RUN - _RUN_AT_EDGE) * edges)
            marks[rows] |= np.pad(kept, ((0, 0), (0, 1))) | np.pad(kept, ((0, 0), (1, 0)))
    return flat


def without_lines(blank: np.ndarray) -> np.ndarray:
    """The blank voxels, less those of thin lines through the image, which are dead rows or columns."""
    wide = _in_runs(blank, _WIDEST_LINE + 1, _WIDEST_LINE)
    return _in_runs(wide.swapaxes(-1, -2), _WIDEST_LINE + 1, _WIDEST_LINE).swapaxes(-1, -2)


def neighbours(image: np.ndarray, *at: np.ndarray) -> list[np.ndarray]:
    """The eight values around the voxels `at` these indices of the last axes, from the least.

    They lie in a voxel's own section, reflected at the edges.
    """
    height, width = image.shape[-2:]
    rows, columns = (
        (np.abs(index - 1) % size, index, (size - 1 - np.abs(size - 2 - index)) % size)
        for index, size in zip(at[-2:], (height, width), strict=True)
    )
    flat, section = image.reshape(*image.shape[: -len(at)], -1), at[0] * height if len(at) > 2 else 0
    places = [start + column for start in ((section + row) * width for row in rows) for column in columns]
    around = [flat.take(each, -1) for each in places[:4] + places[5:]]
    for a, b in _SWAPS:
        around[a], around[b] = np.minimum(around[a], around[b]), np.maximum(around[a], around[b])
    return around


def despike(image: np.ndarray, limits: np.ndarray) -> None:
    """Give the hot and dead pixels of a `(z, y, x)` image their neighbours' median, in place.

    `limits` has a row for each section: the step that stands out, and the least and greatest true value.
    """
    step, low, high = limits.T.astype(image.dtype)[..., None, None]
    found, count = [], 1 + _CACHED_VOXELS // image[0].size
    for z in range(0, len(image), count):
        part = image[own := slice(z, z + count)]
        suspect = (part < low[own]) | (part > high[own])
        jumps = np.abs(np.diff(part)) > step[own]
        suspect[..., 1:] |= jumps
        suspect[..., :-1] |= jumps
        found.append(np.flatnonzero(suspect) + z * image[0].size)
    at = np.unravel_index(np.concatenate(found), image.shape)
    values, around = image[at], neighbours(image, *at)
    step, low, high = (each[at[0], 0, 0] for each in (step, low, high))
    step = step + (around[5] - around[2])  # bright objects are noisy
    # One like neighbour is allowed. A thin membrane has two.
    wrong = (values > around[-2] + step) | (values < around[1] - step) | (values < low) | (values > high)
    image[at] = np.where(wrong, (around[3] + around[4]) / 2, values).clip(low, high)


def mirror_sources(blank: np.ndarray) -> np.ndarray:
    """For each place on the last axis, the one to take its value from, or -1 if none is within `REACH`.

    image  . . . a b c . .
    filled c b a a b c c b
    """
    at = np.arange(size := blank.shape[-1], dtype=np.int32)
    before = np.maximum.accumulate(np.where(blank, -2 * REACH, at), -1)
    after = np.minimum.accumulate(np.where(blank, size + 2 * REACH, at)[..., ::-1], -1)[..., ::-1]
    nearest = np.where(at - before <= after - at, before, after)
    mirrored = 2 * nearest - at + np.sign(at - nearest)
    usable = (mirrored >= 0) & (mirrored < size) & ~np.take_along_axis(blank, mirrored.clip(0, size - 1), -1)
    return np.where(np.abs(at - nearest) > REACH, -1, np.where(usable, mirrored, nearest))


def filled(values: np.ndarray, blank: np.ndarray, kept: Sequence[slice]) -> tuple[np.ndarray, np.ndarray]:
    """The `kept` rows and columns of `(c, z, y, x)` values, mirrored into blank voxels along x and then y.

    With them come the voxels that are too far for that.
    """
    for span in reversed(kept):
        part, left = values[..., span].copy(), blank[..., span].copy()
        z, row = np.nonzero(left.any(-1) & ~blank.all(-1))
        # Rows of a margin are mostly like the one before.
        new = np.r_[True, (blank[z[1:], row[1:]] != blank[z[:-1], row[:-1]]).any(-1)][: len(z)]
        sources = mirror_sources(blank[z[new], row[new]])[np.cumsum(new) - 1, span]
        part[:, z, row], left[z, row] = values[:, z[:, None], row[:, None], sources], sources < 0
        values, blank = part.swapaxes(-1, -2), left.swapaxes(-1, -2)
    return values, blank


def fill_across(image: np.ndarray, blank: np.ndarray) -> None:
    """Give the blank voxels of a `(c, z, y, x)` image the value of the nearest along z that is not."""
    for step in range(min(ACROSS, len(blank) - 1), 0, -1):
        for to, source in ((np.s_[:-step], np.s_[step:]), (np.s_[step:], np.s_[:-step])):
            np.copyto(image[:, to], image[:, source], where=blank[to] & ~blank[source])
