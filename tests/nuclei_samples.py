"""Generated nuclei: balls on a background, some of which touch."""

import numpy as np
from scipy import ndimage


def balls(shape, radius, seed=0, spacing=(1, 1, 1), nearest=1.8):
    """Labels of balls whose centres are `nearest` radii apart or more. Each voxel goes to the closest."""
    rng, centres = np.random.default_rng(seed), []
    extent = np.multiply(shape, spacing)
    for _ in range(int(extent.prod() / radius**3 / 16) + 1):
        centre = rng.uniform(0, extent)
        if all(np.linalg.norm(centre - other) > nearest * radius for other in centres):
            centres.append(centre)
    places = np.moveaxis(np.indices(shape), 0, -1) * spacing
    distances = np.array([np.linalg.norm(places - centre, axis=-1) for centre in centres])
    return np.where(distances.min(0) < radius, distances.argmin(0) + 1, 0).astype(np.uint16)


def fluorescence(labels, seed=0):
    return (
        np.random.default_rng(seed)
        .poisson(8 + 60 * ndimage.gaussian_filter(1.0 * (labels > 0), 1))
        .astype("u2")
    )
