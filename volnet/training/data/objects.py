"""The painted objects of coded labels, and the sizes that follow from them."""

import numpy as np
from scipy import ndimage

from volnet.affinities.ids import renumber

_SPECK = 1 / 10  # of the median object
_RARE = 10  # the percentile of objects that may be smaller than twice a speck: slivers and slips of the pen


def painted_objects(codes: np.ndarray, per_section: bool) -> np.ndarray:
    """Ids from 1. Where all objects have one code, as in a membrane map, they are its connected pieces."""
    objects = np.maximum(codes, 0)
    if objects.min(initial=objects.max(), where=objects > 0) < objects.max():
        return objects
    neighbours = ndimage.generate_binary_structure(3, 1)
    neighbours[[0, 2]] &= not per_section
    return ndimage.label(objects, neighbours)[0]


def object_sizes(codes: np.ndarray, per_section: bool) -> tuple[np.ndarray, np.ndarray]:
    """The voxels of each object, and whether it is whole: not cut by a face that runs across sections."""
    objects = painted_objects(codes, per_section)
    sizes, whole = [], []
    for part in objects[:, None] if per_section else [objects]:
        ids = renumber(part)[0]
        faces = [ids.take(end, axis).ravel() for axis in range(per_section, 3) for end in (0, -1)]
        sizes.append(np.bincount(ids.ravel())[1:])
        whole.append(~np.isin(np.arange(len(sizes[-1])) + 1, np.concatenate(faces)))
    return np.concatenate(sizes), np.concatenate(whole)


def least_size(sizes: np.ndarray, whole: np.ndarray) -> int:
    """The `min_size` that removes specks, and leaves objects like these."""
    small = np.percentile(sizes[whole] if whole.any() else sizes, _RARE)
    return int(min(_SPECK * np.median(sizes), small / 2))
