"""Margins that are only nearly flat: compressed, interpolated, or filled with noise or empty resin.

Their values are like those of a lumen or a dark background, so their shape tells them: from a corner they
reach to a straight line, where the image breaks off. A section has such a line for each of its four sides.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from volnet.geometry import Box
from volnet.inference.images.statistics import read_grey
from volnet.jobs.sharing import Arrays, parts_of, shared
from volnet.volumes import Volume

_PROBES, _SLAB = 9, 64
_ROWS, _CORNER = 32, 256
_LEAST_LENGTH = 16


class _Side(NamedTuple):
    """The best line for one side of a section."""

    at: tuple[int, int]  # the section and the side
    line: tuple[float, float]  # the margin's width in the first row, and its growth by row
    sure: bool  # whether it is long, and the image starts right at it
    level: float
    contrast: float
    exact: bool  # whether the margin is flat right up to it
    rim: np.ndarray  # how far the voxels just beyond it and further in are from the level, over the noise


def in_margins(lines: np.ndarray, shape: Sequence[int], box: Box) -> np.ndarray:
    """The voxels of a box that `(section, side, 2)` lines cut off. The sides are left, right, top, bottom."""
    z, y, x = np.ogrid[box.slices]
    cut = np.zeros(box.shape, bool)
    for side, (across, along) in enumerate([(x, y), (shape[2] - 1 - x, y), (y, x), (shape[1] - 1 - y, x)]):
        if lines[z, side].any():
            cut |= across + 0.5 < lines[z, side, 0] + lines[z, side, 1] * along
    return cut


def find_margins(volume: Volume, samples: dict[int, np.ndarray], *, has_fills: bool) -> np.ndarray:
    """The lines, from the `samples` of each section's values. A few sections say whether there are any."""
    depth, *plane = volume.info.shape
    lines, zs = np.zeros((depth, 4, 2)), np.array(list(samples))
    if min(plane) < _ROWS or not samples:
        return lines
    probes = np.unique(zs[np.linspace(0, len(zs) - 1, _PROBES).astype(int)])
    sure = [side for side in _fit_sections(volume, probes, samples) if side.sure]
    if len(sure) < len(probes) / 4 or (has_fills and all(side.exact for side in sure)):
        return lines
    # A lumen ends at a membrane, and a background fades into its objects. At a margin, tissue just starts.
    near, far = np.concatenate([side.rim for side in sure], 1)
    if not (0.8 < near.mean() / far.mean() < 1.25 and near.std() > 3):
        return lines
    level = np.median([side.level for side in sure])
    slabs = np.split(zs, range(_SLAB, len(zs), _SLAB))

    def fit(part: range) -> Arrays:
        sides = (side for index in part for side in _fit_sections(volume, slabs[index], samples))
        kept = [side for side in sides if side.sure or abs(side.level - level) < 0.2 * side.contrast]
        return {"sides": np.array([(*side.at, *side.line) for side in kept])}

    for found in shared(parts_of(len(slabs), volume.info.box.size), fit):
        for z, side, *line in found["sides"].tolist():
            lines[int(z), int(side)] = line
    return lines


def _fit_sections(volume: Volume, zs: np.ndarray, samples: dict[int, np.ndarray]) -> list[_Side]:
    """A margin's level is that of the quietest stretch of the edge that starts at a corner."""
    ys, xs = (np.arange(size) for size in volume.info.shape[1:])
    ends = [np.linspace(0, min(len(at) // 4, _CORNER), _ROWS // 2).astype(int) for at in (ys, xs)]
    grid = read_grey(volume, zs, *(np.r_[e, at[::-1][e[::-1]]] for e, at in zip(ends, (ys, xs), strict=True)))
    edges = np.concatenate([grid[:, [0, -1]], grid.swapaxes(1, 2)[:, [0, -1]]], 1).reshape(len(zs), 8, -1)
    quiet = {}
    for z, stretches in zip(zs.tolist(), edges, strict=True):
        stretch = stretches[stretches.std(1).argmin()]
        level, noise = np.median(stretch), stretch.std()
        if noise < 0.07 * (contrast := np.quantile(np.abs(samples[z] - level), 0.98)):
            quiet[z] = level, noise, contrast
    if not quiet:
        return []
    zs, found = np.array(list(quiet)), []
    y, x = (np.linspace(0, at[-1], _ROWS).astype(int) for at in (ys, xs))
    rows, columns = read_grey(volume, zs, y, xs), read_grey(volume, zs, ys, x).swapaxes(1, 2)
    inwards = [(rows, y), (rows[..., ::-1], y), (columns, x), (columns[..., ::-1], x)]
    for side, (values, along) in enumerate(inwards):
        found += [_fit((z, side), own, along, *quiet[z]) for z, own in zip(quiet, values, strict=True)]
    return [side for side in found if side]


def _fit(
    at: tuple[int, int], rows: np.ndarray, along: np.ndarray, level: float, noise: float, contrast: float
) -> _Side | None:
    """Of the lines through the image's start in two `rows`, the one that most others start at."""
    distance = np.abs(rows - level)
    loud = distance > max(3 * noise, 0.1 * contrast)
    loud = loud[:, :-1] & loud[:, 1:]  # one voxel may be hot, or ring
    distance, along, starts = (each[loud.any(1)] for each in (distance, along, loud.argmax(1)))
    if len(inset := np.flatnonzero(starts)) < _ROWS // 4:
        return None
    first, second = inset[np.array(np.triu_indices(len(inset), 1))]
    slopes = (starts[second] - starts[first]) / (along[second] - along[first])
    widths = starts[first, None] + slopes[:, None] * (along - along[first, None])
    errors = np.where(widths > 0.5, starts - widths, np.inf)
    wrong = (errors < -2) | ((widths > 0.5) & (starts == 0))
    best = ((1.5 - np.abs(errors)).clip(0).sum(1) - 2 * wrong.sum(1)).argmax()
    width, met, crossing = widths[best], np.abs(errors[best]) <= 1, widths[best] > 0.5
    if met.sum() < _ROWS // 4 or wrong[best, crossing].mean() > 0.15:
        return None
    # Each row's voxel before the line, the first beyond it, the next, and one well inside.
    steps = np.rint(width[:, None]).astype(int) + np.array([-2, 0, 1, 8])
    across = np.take_along_axis(distance, steps.clip(0, rows.shape[1] - 1), 1)
    blended, near = across[crossing, 1:3].mean(0)
    line = width[0] - slopes[best] * along[0] + (blended < 0.6 * near), slopes[best]
    wide = width > 2.5
    long = wide.sum() >= _ROWS // 5 and np.ptp(along[wide]) >= _LEAST_LENGTH
    sure = long and met[wide].mean() > 0.75 and across[wide, 0].mean() < 0.15 * near
    exact = np.median(across[crossing, 0]) == noise == 0
    return _Side(at, line, sure, level, contrast, exact, across[wide, 2:].T / max(noise, 0.001 * contrast))
