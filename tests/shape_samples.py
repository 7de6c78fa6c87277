"""Labels for the tests of meshes and skeletons."""

import numpy as np
from scipy import ndimage


def capsule(shape, a, b, radius, size=(1, 1, 1)):
    """The voxels within `radius` of the line from `a` to `b`, which count from the first voxel's centre."""
    places, along = np.moveaxis(np.indices(shape), 0, -1) * np.array(size) - a, np.subtract(b, a)
    shares = np.clip(places @ along / max(along @ along, 1), 0, 1)
    return np.linalg.norm(places - shares[..., None] * along, axis=-1) <= radius


def blobs(shape, seed, blur=2.0, count=4):
    """Labels that touch, with holes, tunnels, specks and several pieces each. 0 is among them."""
    noise = np.random.default_rng(seed).normal(size=(count + 1, *shape))
    return ndimage.gaussian_filter(noise, (0, blur, blur, blur)).argmax(axis=0).astype(np.uint32)


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.suffix != ".json"}
