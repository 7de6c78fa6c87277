"""Ids in 3D from what a 2D net predicts in each section."""

import dataclasses

import numpy as np
from scipy import ndimage

from volnet.affinities.edges import Affinities, edge_ends, weaker_voxels
from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.segmentation.background import NO_BACKGROUND
from volnet.segmentation.cuts import cuts_in_memory
from volnet.segmentation.methods.agglomerate import Agglomerate

# Each section is cut at several thresholds, so that no one merge or split decides a link.
_SECTION_THRESHOLDS = (0.3, 0.5, 0.7)
_TISSUE_THRESHOLD = 0.425
# For objects on a background. A plan's rim is a quarter of their diameter, and smoothing lowers their depth.
_SMOOTHING, _RIMS_ACROSS, _LOWERED = 0.3, 4, 0.8


def overlap_scores(segments: np.ndarray) -> np.ndarray:
    """For each edge along z, how far the segments at its ends overlap: |a and b| / sqrt(|a| |b|).

    It is 0 beside label 0, and in the first section. No id may occur in two sections.
    """
    scores, sizes = np.zeros(segments.shape, np.float32), np.bincount(segments.ravel()).astype(float)
    sizes[0] = np.inf
    for z in range(1, len(segments)):
        pairs = segments[z].ravel().astype(np.int64) * len(sizes) + segments[z - 1].ravel()
        starts = np.flatnonzero(np.diff(pairs, prepend=-1))  # runs are few, and voxels many
        lengths = np.diff(starts, append=pairs.size)
        found, which = np.unique(pairs[starts], return_inverse=True)
        a, b = np.divmod(found, len(sizes))
        each = np.bincount(which, lengths) / np.sqrt(sizes[a] * sizes[b])
        scores[z] = np.repeat(each[which], lengths).reshape(segments.shape[1:])
    return scores


def affinities_along_z(within: np.ndarray, method: Agglomerate) -> np.ndarray:
    """From bytes along y and x: the geometric mean of the overlap, and of how far both ends are inside."""
    method = dataclasses.replace(method, background=NO_BACKGROUND, min_size=None)
    cuts = cuts_in_memory(Affinities(within, DEFAULT_OFFSETS[1:]), method, _SECTION_THRESHOLDS)
    scores, inside = np.zeros(within.shape[1:], np.float32), within.min(axis=0)
    for cut in cuts:
        scores += overlap_scores(_ids(cut.labels()))
    scores[1:] *= np.minimum(inside[1:], inside[:-1])
    scores *= 255 / len(_SECTION_THRESHOLDS)
    return np.sqrt(scores, out=scores).round(out=scores).astype(np.uint8)


def segment_tissue(values: np.ndarray, method: Agglomerate, zeros: float) -> np.ndarray:
    """Dense objects from bytes along z, y and x. About the share `zeros` becomes gaps between them."""
    whole = Agglomerate(method.voxel_size, background=NO_BACKGROUND)
    (cut,) = cuts_in_memory(Affinities(values, DEFAULT_OFFSETS), whole, [_TISSUE_THRESHOLD])
    ids, strongest = _ids(cut.labels()), values[1:].max(axis=0)
    for axis in (1, 2):  # a voxel's edges within its section are also stored at the next voxels
        near, far = edge_ends(ids.shape, DEFAULT_OFFSETS[axis])
        np.maximum(strongest[far], values[axis][near], out=strongest[far])
    ids[strongest < min(np.quantile(strongest[:, ::3, ::3], zeros), 255 * _TISSUE_THRESHOLD)] = 0
    return ids


def segment_objects(maps: np.ndarray, rim: float, method: Agglomerate, threshold: float) -> np.ndarray:
    """Objects on a background, from each section's foreground and depth, as bytes. `rim` is in sections.

    Smoothing along z evens out the sections' errors, and lowers the depth where two objects meet end to end.
    The `method` and the `threshold` are those for 2D objects.
    """
    smooth = ndimage.gaussian_filter1d(maps, _SMOOTHING * rim, axis=1, mode="nearest")
    least = round((method.min_size or 0) * max(_RIMS_ACROSS * rim, 1))
    edges = Affinities(weaker_voxels(smooth[1], DEFAULT_OFFSETS), DEFAULT_OFFSETS, smooth[0])
    (cut,) = cuts_in_memory(edges, dataclasses.replace(method, min_size=least), [_LOWERED * threshold])
    return _ids(cut.labels())


def _ids(labels: np.ndarray) -> np.ndarray:
    return labels.astype(np.int32)
