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
    counts = [(codes == 0, np.count_nonzero(codes >= 0)) for codes in blocks]
    zeros, known = sum(np.count_nonzero(zero) for zero, _ in counts), sum(count for _, count in counts)
    if not _OFTEN_WIDE * known < zeros <= _COMMON * known:
        return bool(zeros > _COMMON * known)
    wide = (
        scipy.ndimage.minimum_filter(zero[:: len(zero) // 8 + 1], _WIDE).mean() * zero.size
        for zero, _ in counts
    )
    return bool(sum(wide) > _OFTEN_WIDE * known)
