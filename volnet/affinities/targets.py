"""What a net should predict, derived from labels: affinities, boundary maps and classes.

Training works on *coded* labels, which say what is known of each voxel:

    1, 2, ...   an object
    0           background, which joins nothing
    OTHER       some object that nobody painted: apart from every painted one, and otherwise unknown
    UNKNOWN     masked, ignored or outside the volume

Each target comes with a boolean array of its shape that says where it is known.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from volnet.affinities.edges import edge_ends
from volnet.affinities.layouts import DEFAULT_OFFSETS, check_offsets
from volnet.errors import InputError
from volnet.geometry import Triple

UNKNOWN = -1
OTHER = -2


def affinities_from_labels(labels: np.ndarray, *, offsets: Any = DEFAULT_OFFSETS) -> np.ndarray:
    """The true affinities of `(z, y, x)` labels, as `float32` of shape `(len(offsets), z, y, x)`.

    Channel `c` at voxel `v` is 1 if `v` and `v + offsets[c]` have the same id, and otherwise 0. Label 0
    joins nothing, and edges that leave the volume are 0. A `(y, x)` image counts as one section.
    """
    labels = np.asarray(labels)
    if labels.ndim not in (2, 3):
        raise InputError(f"The labels have shape {labels.shape}. Give an array of (z, y, x) or (y, x).")
    if labels.dtype.kind not in "biu" and not (labels.dtype.kind == "f" and (labels % 1 == 0).all()):
        raise InputError(f"The labels ({labels.dtype}) are not all whole numbers. Give one id per voxel.")
    steps = check_offsets(offsets)
    labels = labels[None] if labels.ndim == 2 else labels
    affinities = np.zeros((len(steps), *labels.shape), np.float32)
    for channel, offset in zip(affinities, steps, strict=True):
        near, far = edge_ends(labels.shape, offset)
        channel[near] = (labels[near] == labels[far]) & (labels[near] != 0)
    return affinities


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


def affinity_target(codes: np.ndarray, offsets: Sequence[Triple]) -> tuple[np.ndarray, np.ndarray]:
    """Whether each edge joins one object, and whether that is known."""
    joined = np.zeros((len(offsets), *codes.shape), bool)
    known = np.zeros_like(joined)
    inside, painted, objects = codes != UNKNOWN, codes >= 0, codes > 0
    for channel, offset in enumerate(offsets):
        near, far = edge_ends(codes.shape, offset)
        joined[channel][near] = (codes[near] == codes[far]) & objects[near]
        known[channel][near] = inside[near] & inside[far] & (painted[near] | painted[far])
    return joined, known


def boundary_target(codes: np.ndarray, offsets: Sequence[Triple]) -> tuple[np.ndarray, np.ndarray]:
    """Whether each voxel is background or has another object at `± offset`, and whether that is known.

    A voxel beside background is not a boundary, so a painted membrane map is its own target.
    """
    boundary = codes == 0
    objects = (codes > 0) | (codes == OTHER)
    for offset in offsets:
        near, far = edge_ends(codes.shape, offset)
        touch = (codes[near] != codes[far]) & objects[near] & objects[far]
        boundary[near] |= touch
        boundary[far] |= touch
    return boundary[None], (boundary | (codes > 0))[None]


def class_target(codes: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """A channel for each of the codes 1 to `count`, and whether it is known. Other voxels are in none."""
    member = codes == np.arange(1, count + 1, dtype=codes.dtype)[:, None, None, None]
    return member, np.broadcast_to(codes != UNKNOWN, member.shape)
