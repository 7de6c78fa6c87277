"""Random changes to a patch: where its voxels come from, and what happens to the image afterwards.

Image and labels are cut with the same `Placement`, and targets are derived afterwards, so that no
affinity channel ever needs to be moved. Sections are planes of one z in the patch.
"""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from volnet.affinities.symmetry import Symmetry, symmetries
from volnet.geometry import Box, Spacing, triple
from volnet.kernels import resample
from volnet.spec.training import Augment

# In voxels within a section.
_WARP_SPACING = 16
_WARP_JITTER = 1.5
_LARGEST_SHIFT = 8
_LARGEST_BLUR = 3.0
_THICK = 5  # sections that are this many voxels thick are not interpolated to zoom
_DARK = 10  # the percentile of a patch that stands for its ground
_ALONE = 0.15  # the chance that a patch is scaled as a volume of its own, however empty
_FLAT = 0.02


@dataclass(frozen=True)
class Placement:
    """Where the voxels of a patch's `frame` lie in a volume.

    The frame is the box `source` of the volume, moved by `symmetry`. If the patch is warped, `points`
    holds the `(3, z, y, x)` position of each of the frame's voxels, counted from `source.start`.
    """

    frame: Box
    source: Box
    symmetry: Symmetry
    points: np.ndarray | None = None

    def cut(self, read: Callable[[Box], np.ndarray], box: Box) -> np.ndarray:
        """A part of the frame, from a function that reads `(c, z, y, x)` images or `(z, y, x)` labels."""
        box = box.relative_to(self.frame)
        if self.points is None:
            unmoved = self.symmetry.inverse.move_box(box, self.frame.shape)
            return self.symmetry.apply(read(unmoved.shift(self.source.start)))
        points = self.points[:, *box.slices].copy().reshape(3, -1)
        low = np.floor(points.min(axis=1))
        points -= low[:, None]
        around = Box.of(points.max(axis=1).astype(int) + 2, low.astype(int))
        values = np.ascontiguousarray(read(around.shift(self.source.start)))
        if values.ndim == 3:
            return resample.nearest(values, points).reshape(box.shape)
        return resample.interpolate(values, points).reshape(-1, *box.shape)


def draw_symmetry(settings: Augment, voxel_size: Spacing | None, rng: np.random.Generator) -> Symmetry:
    allowed = symmetries(voxel_size, flip=settings.flip, transpose=settings.transpose)
    return allowed[rng.integers(len(allowed))]


def draw_warp(
    settings: Augment, frame: Box, symmetry: Symmetry, voxel_size: Spacing | None, rng: np.random.Generator
) -> np.ndarray | None:
    """The `points` of a `Placement`, or None if chance leaves this patch rigid."""
    rotate, elastic, misalign = rng.random(3) < (settings.rotate, settings.elastic, settings.misalign)
    mirror = bool(settings.mirror) and rng.random() < settings.mirror
    if not (rotate or elastic or misalign or mirror):
        return None
    size = np.array(voxel_size or (math.inf, 1, 1), float)[list(symmetry.order)]
    size /= size[1:].min()
    middle = (np.array(frame.shape, np.float32) - 1) / 2
    # Each coordinate spans only the axes along which it varies, until the end.
    points = [at - half for at, half in zip(np.indices(frame.shape, np.float32, True), middle, strict=True)]
    if mirror:
        axis, side = rng.choice(np.flatnonzero(np.array(frame.shape) > 1)), int(rng.choice([-1, 1]))
        plane = float(
            rng.integers(frame.shape[axis] // 4, frame.shape[axis] * 3 // 4 + 1) - frame.shape[axis] / 2
        )
        points[axis] = plane + side * np.abs(points[axis] - plane)
    if rotate:
        angle, aspect = rng.uniform(0, 2 * math.pi), float(size[2] / size[1])
        cos, sin, (_, y, x) = math.cos(angle), math.sin(angle), points
        points[1:] = cos * y - sin * aspect * x, sin / aspect * y + cos * x
        if settings.zoom > 1:
            factors = settings.zoom ** (rng.uniform(-0.7, 0.7) + rng.uniform(-0.3, 0.3, 3))
            points = list(map(operator.mul, points, np.where(size < _THICK, factors, 1).tolist()))
    if elastic:
        for axis in range(3):
            if size[axis] < 2 and frame.shape[axis] > 1:  # nothing lies between two thick sections
                points[axis] = points[axis] + _smooth_noise(
                    frame, size, float(_WARP_JITTER / size[axis]), rng
                )
    if misalign:
        first, shifts = rng.integers(frame.shape[0]), np.zeros((2, frame.shape[0], 1, 1), np.float32)
        sections = slice(first, first + 1 if rng.random() < 0.5 else None)
        shifts[:, sections] = rng.integers(-_LARGEST_SHIFT, _LARGEST_SHIFT + 1, (2, 1, 1, 1))
        points[1:] = map(operator.add, points[1:], shifts)
    placed = np.empty((3, *frame.shape), np.float32)
    for axis, at, half, flip in zip(symmetry.order, points, middle, symmetry.flips, strict=True):
        placed[axis] = half - at if flip else half + at
    return placed


def _smooth_noise(frame: Box, size: np.ndarray, deviation: float, rng: np.random.Generator) -> np.ndarray:
    """Gaussian values on a coarse grid, interpolated to every voxel one axis at a time."""
    spacing = _WARP_SPACING / np.minimum(size, _WARP_SPACING / 4)
    values = deviation * rng.standard_normal(triple((frame.shape / spacing).astype(int) + 3), np.float32)
    for axis in (2, 1, 0):
        cell, share = np.divmod(rng.random() + np.arange(frame.shape[axis]) / spacing[axis], 1)
        low, rise = (each.take(cell.astype(int), axis) for each in (values, np.diff(values, axis=axis)))
        values = low + rise * share.astype(np.float32).reshape(-1, *[1] * (2 - axis))
    return values


def _amplify(image: np.ndarray, most: float, rng: np.random.Generator) -> None:
    """Scale what rises above the ground, as staining and depth do, and move the ground, in place.

    A volume's mean and deviation follow how many objects it holds, so normalising leaves both unsettled.
    """
    alone = rng.random() < _ALONE
    for channel in image:
        if alone and (spread := channel.std()) > _FLAT:
            channel -= channel.mean()
            channel /= spread
            continue
        ground = np.percentile(channel[:, ::4, ::4], _DARK)
        z, y, x = (
            most ** np.interp(np.linspace(0, 2, size), range(3), rng.uniform(-0.3, 0.3, 3))
            for size in channel.shape
        )
        channel -= ground
        channel *= (most ** rng.uniform(-0.7, 0.7) * z[:, None, None] * y[:, None]).astype(np.float32)
        channel *= x.astype(np.float32)
        channel += ground + rng.uniform(-0.3, 0.3)


def degrade(settings: Augment, image: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A copy of a `(c, z, y, x)` image with other contrast, brightness and noise, and faulty sections."""
    image = np.array(image, order="C")
    if settings.gain > 1:
        _amplify(image, settings.gain, rng)
    mean, spread = (statistic(image, axis=(1, 2, 3), keepdims=True) for statistic in (np.mean, np.std))
    if settings.intensity:
        contrast, brightness = rng.uniform(-settings.intensity, settings.intensity, 2).tolist()
        image *= 1 + contrast
        image += brightness * spread - contrast * mean
    if settings.noise:
        image += rng.uniform(0, settings.noise) * spread * rng.standard_normal(image.shape, np.float32)
    if rng.random() < settings.blur:
        z = rng.integers(image.shape[1])
        image[:, z] = ndimage.gaussian_filter(image[:, z], rng.uniform(1, _LARGEST_BLUR), axes=(1, 2))
    if rng.random() < settings.missing and image.shape[1] > 1:
        image[:, rng.integers(image.shape[1])] = mean[:, 0]
    return image
