"""A small volume that looks like electron microscopy of neural tissue, with its true labels.

Neurites are random walks. Every voxel belongs to the nearest walk, less that walk's radius, so they touch
and fill the space. The image shows dark membranes of uneven strength between them, and mitochondria and
vesicles inside, which a net must learn not to take for boundaries.
"""

import math

import numpy as np
from scipy import ndimage

from volnet.geometry import Triple

VOXEL_SIZE = (10.0, 10.0, 10.0)

_VOXELS_PER_NEURITE = 16_000
_RADII = (0.0, 2.5, 6.0)


def generate_tissue(shape: Triple, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """A `uint8` image and its `uint32` labels, each of which is one connected piece."""
    rng = np.random.default_rng(seed)
    labels = _neurites(shape, rng)
    return _image(labels, rng), labels


def _field(shape: Triple, smoothness: float, rng: np.random.Generator) -> np.ndarray:
    """Smooth noise with a standard deviation of 1."""
    field = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), smoothness, mode="wrap")
    return field / field.std()


def _walk(shape: Triple, rng: np.random.Generator) -> np.ndarray:
    """The `(3, n)` voxels of a winding path, from a random point both ways to the volume's faces."""
    steps = 4 * max(shape)
    heading = rng.standard_normal(3)
    turns = ndimage.gaussian_filter1d(rng.standard_normal((steps, 3)), 20, axis=0)
    directions = heading / np.linalg.norm(heading) + 0.45 * turns / turns.std()
    path = np.cumsum(0.5 * directions / np.linalg.norm(directions, axis=1, keepdims=True), axis=0)
    path += rng.uniform(0, shape) - path[steps // 2]
    stretches, _ = ndimage.label(((path >= 0) & (path < shape)).all(axis=1))
    return path[stretches == stretches[steps // 2]].astype(int).T


def _neurites(shape: Triple, rng: np.random.Generator) -> np.ndarray:
    count = max(2, math.prod(shape) // _VOXELS_PER_NEURITE)
    labels, closest = np.zeros(shape, np.uint32), np.full(shape, np.inf)
    for kind, radius in enumerate(_RADII[:count]):
        paths = np.zeros(shape, np.uint32)
        for neurite in range(kind + 1, count + 1, len(_RADII)):
            paths[*_walk(shape, rng)] = neurite
        distance, voxel = ndimage.distance_transform_edt(paths == 0, return_indices=True)
        distance += 0.6 * _field(shape, 3, rng) - radius
        labels = np.where(distance < closest, paths[*voxel], labels)
        closest = np.minimum(distance, closest)
    return _connected_pieces(labels)


def _connected_pieces(labels: np.ndarray) -> np.ndarray:
    """Give each piece of a cut neurite its own id, and crumbs to their neighbours."""
    pieces, count = np.zeros_like(labels), 0
    for neurite, box in enumerate(ndimage.find_objects(labels), 1):
        if box is not None:
            parts, found = ndimage.label(labels[box] == neurite)
            pieces[box][parts > 0] = parts[parts > 0] + count
            count += found
    sizes = np.bincount(pieces.ravel())
    pieces[sizes[pieces] < min(300, sizes.max())] = 0
    faces = ndimage.generate_binary_structure(3, 1)
    while not pieces.all():
        pieces = np.where(pieces == 0, ndimage.grey_dilation(pieces, footprint=faces), pieces)
    return (np.searchsorted(np.unique(pieces), pieces) + 1).astype(np.uint32)


def _image(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    shape = labels.shape
    faces = ndimage.generate_binary_structure(3, 1)
    membrane = ndimage.grey_dilation(labels, footprint=faces) != ndimage.grey_erosion(labels, footprint=faces)
    depth = ndimage.distance_transform_edt(~membrane)
    shade = rng.uniform(0.62, 0.78, labels.max() + 1)[labels] + 0.03 * _field(shape, 1.5, rng)

    mitochondria = (_field(shape, 4, rng) > 1.2) & (depth > 2.5)
    shade[mitochondria] = (0.42 + 0.07 * _field(shape, 1, rng))[mitochondria]
    clouds = (_field(shape, 6, rng) > 0.8) & (depth > 2.5) & ~mitochondria
    vesicles = ndimage.binary_dilation(clouds & (rng.random(shape) < 0.012), faces)
    shade[vesicles] = 0.2

    shade[membrane] = (0.27 + 0.07 * _field(shape, 3, rng))[membrane]
    image = ndimage.gaussian_filter(shade, 0.8) + 0.06 * rng.standard_normal(shape)
    return np.clip(255 * image, 0, 255).astype(np.uint8)
