"""Affinities: for each offset, whether a voxel and its neighbour there belong to one object."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np

from volnet.affinities.edges import edge_ends
from volnet.affinities.layouts import DEFAULT_OFFSETS, check_offsets
from volnet.affinities.symmetry import Symmetry
from volnet.errors import InputError
from volnet.targets.base import NeighbourTarget, Reading, Shifted, register
from volnet.targets.codes import UNKNOWN


@register
class AffinityTarget(NeighbourTarget):
    """A channel for each offset, which is 1 where the edge joins one object."""

    type: Literal["affinities"] = "affinities"

    needs_ids = True
    drawn = slice(0, 3)

    @property
    def channels(self) -> int:
        return len(self.offsets)

    def derive(self, codes: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
        joined = np.zeros((len(self.offsets), *codes.shape), bool)
        known = np.zeros_like(joined)
        inside, painted, objects = codes != UNKNOWN, codes >= 0, codes > 0
        for channel, offset in enumerate(self.offsets):
            near, far = edge_ends(codes.shape, offset)
            other = np.full_like(codes, UNKNOWN)  # whole arrays compare far more quickly than views
            other[near] = codes[far]
            joined[channel] = (codes == other) & objects
            known[channel] = inside & (other != UNKNOWN) & (painted | (other >= 0))
        return joined, known

    def moved(self, symmetry: Symmetry, channels: int) -> list[Shifted] | None:
        """An edge that now points the other way is stored at its far end."""
        if (sources := symmetry.edge_sources(self.offsets)) is None:
            return None
        pairs = zip(sources, self.offsets, strict=True)
        return [(source, offset if reverse else (0, 0, 0)) for (source, reverse), offset in pairs]

    def stamp(self, channels: int) -> dict[str, Any]:
        return {"offsets": [list(offset) for offset in self.offsets]}

    @classmethod
    def from_stamp(cls, stamp: Mapping[str, Any], name: str) -> Self | None:
        offsets = stamp.get("offsets")
        return cls.model_construct(offsets=check_offsets(offsets, name)) if offsets else None

    def reading(self, channels: int) -> Reading | None:
        has_neighbours = any(sum(map(abs, offset)) == 1 for offset in self.offsets)
        return Reading(slice(None), offsets=self.offsets) if has_neighbours else None

    def legend(self, channels: int) -> str:
        if channels < 3:
            return "White is one object, and black a boundary."
        listed = " and ".join(",".join(map(str, offset)) for offset in self.offsets[:3])
        return f"Red, green and blue are the affinities at {listed}, so white is one object."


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
