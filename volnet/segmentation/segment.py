"""Turn an array of affinities into labels."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from volnet.affinities.edges import from_array
from volnet.affinities.ids import check_labels, check_mask
from volnet.errors import InputError
from volnet.geometry import triple
from volnet.kernels.graph.running import using_threads
from volnet.segmentation.cuts import Fragments, cuts
from volnet.segmentation.settings import DEFAULT_THRESHOLDS, Settings, check_thresholds, check_voxel_size


def segment(
    affinities: np.ndarray,
    *,
    method: str = "agglomerate",
    threshold: float | None = None,
    offsets: Any = None,
    voxel_size: Any = None,
    layout: str | None = None,
    mask: np.ndarray | None = None,
    fragments: np.ndarray | None = None,
    fragments_per_section: bool | None = None,
    quantile: float | None = None,
    long_range: bool | None = None,
    bias: float | Sequence[float] | None = None,
    strides: int | Sequence[int] | None = None,
    min_size: int = 0,
    singletons: str = "keep",
    threads: int | None = None,
) -> np.ndarray:
    """Segment `(channel, z, y, x)` affinities, which are floats from 0 to 1 or `uint8` from 0 to 255.

    Returns `(z, y, x)` labels, numbered from 1 in scan order and 0 outside `mask`, as `uint32`, or as
    `uint64` from 2**31 voxels on. They do not depend on `threads`. A higher `threshold` merges less.

    `method` is "agglomerate" (watershed fragments, or the given `fragments`, merged by the mean or a
    `quantile` of the affinities between them), "components", "watershed" or "mutex". `offsets` has a
    z, y, x row for each channel. `layout` names another tool's order of channels, or says that the array
    is a "boundary" or "interior" map. The other options are those of `volnet segment`.
    """
    settings = Settings(
        method=method,
        voxel_size=check_voxel_size(voxel_size),
        fragments_per_section=fragments_per_section,
        quantile=quantile,
        long_range=long_range,
        bias=None if bias is None else tuple(np.ravel(bias).tolist()),
        strides=None if strides is None else triple(strides),
        min_size=min_size,
        singletons=singletons,
    )
    thresholds = check_thresholds([DEFAULT_THRESHOLDS[method] if threshold is None else threshold])
    with using_threads(threads):
        edges = from_array(affinities, layout, offsets)
    inside = check_mask(mask, edges.shape)
    given = None
    if fragments is not None:
        if method != "agglomerate":
            raise InputError(f'Only "agglomerate" takes fragments, and the method is "{method}".')
        given = Fragments.of(check_labels(fragments, "the fragments", edges.shape), inside)
    with using_threads(threads):
        return next(cuts(edges, thresholds, settings, inside, given)).labels()
