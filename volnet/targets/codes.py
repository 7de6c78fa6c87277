"""Coded labels, from which every target is derived. They say what is known of each voxel:

1, 2, ...   an object
0           background, which joins nothing
OTHER       some object that nobody painted: apart from every painted one, and otherwise unknown
UNKNOWN     masked, ignored or outside the volume
"""

import numpy as np

from volnet.affinities.edges import edge_ends
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.geometry import Triple

UNKNOWN = -1
OTHER = -2


def grow_boundaries(codes: np.ndarray, width: Triple) -> np.ndarray:
    """Turn the outer `width` voxels of each object into background. Unknown voxels take nothing away."""
    for step in range(max(width)):
        rim = np.zeros(codes.shape, bool)
        for offset in (offset for offset, reach in zip(DEFAULT_OFFSETS, width, strict=True) if step < reach):
            near, far = edge_ends(codes.shape, offset)
            a, b = codes[near], codes[far]
            differ = (a != b) & (a != UNKNOWN) & (b != UNKNOWN)
            rim[near] |= differ
            rim[far] |= differ
        codes = np.where(rim & (codes > 0), 0, codes)
    return codes
