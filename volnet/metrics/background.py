"""Whether true objects lie on a background, or fill the volume as neurons do."""

from collections.abc import Iterable

import numpy as np
import scipy

_COMMON, _OFTEN_WIDE = 0.4, 0.1  # shares of the known voxels
_WIDE = (1, 9, 9)


def lie_on_background(blocks: Iterable[np.ndarray]) -> bool:
    """Whether 0 is more than the gaps between objects: whether it is common, or often wide.

    The blocks are `(z, y, x)`, with positive values for objects and negative ones where nothing is known.
    """
    counts = np.zeros(3)
    for codes in blocks:
        zero = codes == 0
        sections = zero[:: len(codes) // 8 + 1]
        wide = scipy.ndimage.minimum_filter(sections, _WIDE).mean() if sections.any() else 0
        counts += np.count_nonzero(codes >= 0), np.count_nonzero(zero), wide * codes.size
    known, zeros, wide_zeros = counts
    return bool(zeros > _COMMON * known or wide_zeros > _OFTEN_WIDE * known)
