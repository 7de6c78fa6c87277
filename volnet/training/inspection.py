"""Look at a part of an image and its labels, for what a spec depends on and what users get wrong."""

import logging
from dataclasses import dataclass

import numpy as np
from scipy import fft, ndimage

from volnet.blocks.tiling import Tiling
from volnet.errors import InputError
from volnet.geometry import Box, Triple, triple
from volnet.inference.statistics import require_finite
from volnet.volumes import Volume

_SAMPLE = (32, 256, 256)
_MOST_TRIES = 64
# In a 3D segmentation most voxels have their own id in the next section, even where sections are thick.
_LEAST_CONTINUITY = 0.25
_LEAST_CORRELATION = 0.1
# A shift or flip is reported only if the labels as they are fit less than this share as well.
_CLEARLY_WORSE = 0.75

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    per_section: bool
    """Whether the labels say nothing about which voxels of two sections belong together."""
    zeros: float
    thickness: float
    """About how many voxels along y or x one section is worth, judged by how fast the labels change."""


def inspect_pair(image: Volume, labels: Volume, box: Box) -> Findings:
    """Judge labels by a sample from within `box`, and warn where they look wrong."""
    part, ids = _labelled_sample(labels, box)
    values = image.read(part).reshape(-1, *part.shape)
    require_finite(values, part, image.name)
    if fault := find_misalignment(values.mean(axis=0, dtype=np.float32), ids):
        log.warning("%s %s", labels.name, fault)

    changes = [_change(ids, axis) for axis in range(3)]
    binary = ids[ids != 0].min() == ids[ids != 0].max()
    per_section = len(ids) > 1 and changes[0] > 1 - _LEAST_CONTINUITY
    if per_section:
        log.warning(
            "%s looks 2D: only %.0f%% of its voxels have the same id in the next section. The spec learns "
            "affinities within sections only.",
            labels.name,
            100 * (1 - changes[0]),
        )
    thickness = changes[0] / max(sum(changes[1:]) / 2, 1e-6) if len(ids) > 1 else 1.0
    if binary and thickness > 2 and not per_section:
        log.warning(
            "%s has one id, so it looks like a 2D membrane map, in which neighbours overlap from one section "
            "to the next. The spec learns affinities within sections only.",
            labels.name,
        )
        per_section = True
    return Findings(per_section or len(ids) == 1, float(np.mean(ids == 0)), float(thickness))


def _labelled_sample(labels: Volume, box: Box) -> tuple[Box, np.ndarray]:
    """The middle of the box, which a flip leaves in place, or else some other part that has labels."""
    spare = triple(max(size - most, 0) // 2 for size, most in zip(box.shape, _SAMPLE, strict=True))
    tiles = Tiling(box, _SAMPLE)
    others = np.random.default_rng(0).choice(len(tiles), min(len(tiles), _MOST_TRIES), replace=False)
    for part in (box.grow(triple(-size for size in spare)), *(tiles[index] for index in others)):
        if (ids := labels.read(part)).any():
            return part, ids
    raise InputError(f"{labels.name} is 0 wherever it was sampled. Give --region around the labelled part.")


def _change(ids: np.ndarray, axis: int) -> float:
    """The share of labelled voxels whose next voxel along an axis has another id."""
    moved = np.moveaxis(ids, axis, 0)
    labelled = moved[:-1] != 0
    return float(np.count_nonzero((moved[:-1] != moved[1:]) & labelled) / max(labelled.sum(), 1))


def find_misalignment(image: np.ndarray, ids: np.ndarray) -> str | None:
    """What is wrong, if the labels' outlines would follow the image better in another place.

    Outlines may show as dark or bright lines (membranes) or as steps in brightness (filled cells).
    """
    outlines = np.zeros(ids.shape, np.float32)
    for axis in (1, 2):
        marks, moved = np.moveaxis(outlines, axis, 0), np.moveaxis(ids, axis, 0)
        differ = moved[1:] != moved[:-1]
        marks[1:] += differ
        marks[:-1] += differ
    outlines = _standard(ndimage.gaussian_filter(outlines, 1, axes=(1, 2)))
    if not outlines.any():
        return None
    smooth = ndimage.gaussian_filter(image, 1, axes=(1, 2))
    steps = ndimage.gaussian_gradient_magnitude(image, 1, axes=(1, 2))
    shift, best, here, feature = max(
        ((*_best_shift(feature, outlines), feature) for feature in map(_standard, (smooth, steps))),
        key=lambda found: found[1],
    )
    turned = {f"flipped along {name}": np.flip(outlines, axis) for axis, name in enumerate("zyx")}
    if ids.shape[1] == ids.shape[2]:
        turned["transposed in y and x"] = outlines.swapaxes(1, 2)
    for how, moved in turned.items():
        if (fit := abs(np.mean(feature * moved))) > _LEAST_CORRELATION and best < _CLEARLY_WORSE * fit:
            return f"looks {how}: its outlines follow the image far better that way. Check how it was saved."
    if best < _LEAST_CORRELATION:
        return "has outlines that do not follow the image. Check that the two belong together, and line up."
    if here < _CLEARLY_WORSE * best:
        return (
            f"looks misaligned: its outlines follow the image best when moved by {list(shift)} voxels "
            "(z, y, x). Check its offset, and how it was cropped."
        )
    return None


def _standard(values: np.ndarray) -> np.ndarray:
    """Without what varies slowly within a section, and with a standard deviation of 1."""
    values = values - ndimage.uniform_filter(values, 25, axes=(1, 2))
    return values / max(float(values.std()), 1e-6)


def _best_shift(feature: np.ndarray, outlines: np.ndarray) -> tuple[Triple, float, float]:
    """The shift of the outlines with the strongest correlation, that correlation, and the one at no shift."""
    shape = np.array(feature.shape)
    spectrum = fft.rfftn(feature) * fft.rfftn(outlines).conj()
    strength = np.abs(fft.irfftn(spectrum, feature.shape)) / feature.size
    peak = np.unravel_index(strength.argmax(), feature.shape)
    return triple((peak + shape // 2) % shape - shape // 2), float(strength[peak]), float(strength[0, 0, 0])
