"""Labels for the tests of objects."""

import numpy as np
from scipy import ndimage


def cells(shape, count=60, seed=0, dtype=np.uint32):
    """Round cells of many sizes, which touch here and there, with ids from 1."""
    seeds = np.zeros(shape, dtype)
    seeds.flat[np.random.default_rng(seed).choice(seeds.size, count, replace=False)] = np.arange(1, count + 1)
    distance, nearest = ndimage.distance_transform_edt(seeds == 0, return_indices=True)
    labels = seeds[*nearest]
    return labels * (distance < 3 + labels % 5)
