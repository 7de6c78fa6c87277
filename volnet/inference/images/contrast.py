"""Tell an image from its negative.

The histogram of electron microscopy is nearly symmetric, so this looks at shapes. An image's polarity is two
correlations with how line-like its surroundings are: of the curvature, which is negative for dark lines,
and of the value, which is positive where objects are bright. Inverting the image negates both.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from volnet.geometry import Box, triple
from volnet.inference.images.scaling import Scaling, read_normalized
from volnet.inference.images.statistics import read_grey, read_mask
from volnet.jobs.sharing import Arrays, parts_of, shared
from volnet.volumes import Volume

Polarity = tuple[float, float]

_PLACES, _SECTIONS, _SIDE = 7, 2, 192
_OBJECTS = 0.35
_SPAN, _POINTS, _STEP, _SLAB = 512, 96, 10, 256


def polarity(volume: Volume, scaling: Scaling, mask: Volume | None = None) -> Polarity | None:
    """From a few windows along the diagonal. None if they are too small or too even to tell."""
    shape = np.minimum(volume.info.shape, (_SECTIONS, _SIDE, _SIDE))
    slack, found = volume.info.shape - shape, []
    for start in sorted({triple((slack * at).astype(int)) for at in np.linspace(0.05, 0.95, _PLACES)}):
        box = Box.of(shape, start)
        inside = read_mask(mask, box)
        if scaling.repairs:
            inside &= ~scaling.repairs.outside(volume, box)
        image = read_normalized(volume, scaling, box).mean(0)
        (_, bending, lines), (value, _, fine_lines) = _shapes(image, 2), _shapes(image, 1)
        found.append([each[inside] for each in (-bending, lines, value, fine_lines)])
    measures = np.concatenate(found, 1, dtype=float)
    if not measures.size or not np.ptp(measures, 1).all():
        return None
    measures -= measures.mean(1, keepdims=True)
    measures /= np.sqrt(np.einsum("ij,ij->i", measures, measures))[:, None]
    polar = np.einsum("ij,ij->i", measures[::2], measures[1::2])
    lines, objects = (polar * (np.abs(polar) > max(0.04, 35 / math.sqrt(measures.shape[1])))).tolist()
    return (lines, objects) if lines or objects else None


def _shapes(image: np.ndarray, scale: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The smoothed image, and the sum and difference of its Hessian's eigenvalues within each section."""
    smooth = ndimage.gaussian_filter(image, scale, axes=(1, 2))
    padded = np.pad(smooth, ((0, 0), (scale, scale), (scale, scale)), "symmetric")

    def at(y: int, x: int) -> np.ndarray:
        return padded[:, *Box.of(smooth.shape, (0, (y + 1) * scale, (x + 1) * scale)).slices[1:]]

    yy, xx = at(1, 0) + at(-1, 0) - 2 * smooth, at(0, 1) + at(0, -1) - 2 * smooth
    twist = (at(1, 1) + at(-1, -1) - at(1, -1) - at(-1, 1)) / 2
    return smooth, yy + xx, np.sqrt(np.square(yy - xx, dtype=float) + np.square(twist, dtype=float))


def reversal(volume: Volume) -> int | None:
    """The first section that is the negative of the one before, in a stack whose sections are alike."""
    depth, *plane = volume.info.shape
    ys, xs = (np.arange(size)[max(size - _SPAN, 0) // 2 :][:_SPAN] for size in plane)
    if depth < 3 or (chance := 30 / math.sqrt(len(ys) * len(xs))) > 0.8 or len(xs) <= _STEP:
        return None
    stride, firsts = 1 + min(len(ys), len(xs)) // _POINTS, range(0, depth - 1, _SLAB)

    def compare(part: range) -> Arrays:
        found = []
        for z in (firsts[index] for index in part):
            grid = read_grey(volume, np.arange(depth)[z : z + _SLAB + 1], ys[::stride], xs[::stride])
            grid = ndimage.uniform_filter(grid, 3, axes=(1, 2))
            # The signs of slopes heed neither brightness nor margins.
            slopes = np.sign(grid[..., _STEP:] - grid[..., :-_STEP])
            found.append((slopes[1:] * slopes[:-1]).mean((1, 2)))
        return {"agreement": np.concatenate(found)}

    parts = parts_of(len(firsts), depth * len(ys) * len(xs))
    agreement = np.concatenate([found["agreement"] for found in shared(parts, compare)])
    usual = np.quantile(agreement, 0.75)
    opposed = np.flatnonzero(np.less(agreement, -max(usual / 2, chance)))
    return int(opposed[0]) + 1 if usual > chance and len(opposed) else None


def is_inverted(found: Polarity | None, trained: Sequence[Polarity]) -> bool:
    """Whether an image's polarity is the opposite of that of every training image."""
    if found is None or not trained:
        return False
    # In tissue the second correlation is weak, and follows how many mitochondria there are.
    return all(found[k] * each[k] < 0 for each in trained for k in [int(abs(each[1]) > _OBJECTS)])
