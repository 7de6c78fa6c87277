"""A boundary map, such as the membranes between cells."""

from collections.abc import Mapping
from typing import Any, Literal, Self

import numpy as np

from volnet.affinities.edges import edge_ends
from volnet.affinities.layouts import Offsets
from volnet.targets.base import NeighbourTarget, Reading, register
from volnet.targets.codes import OTHER


@register
class BoundaryTarget(NeighbourTarget):
    """1 on the background and where objects touch. An output of two channels is (interior, boundary)."""

    type: Literal["boundary"] = "boundary"

    exclusive = True

    def accepts(self, channels: int) -> bool:
        return channels in (1, 2)

    def derive(self, codes: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
        boundary, known = find_boundaries(codes, self.offsets)
        return np.stack([~boundary, boundary][-channels:]), np.stack([known] * channels)

    def no_object(self, channels: int) -> list[float]:
        return [0.0] * (channels - 1) + [1.0]

    def stamp(self, channels: int) -> dict[str, Any]:
        return {"layout": "boundary"} if channels == 1 else {}

    @classmethod
    def from_stamp(cls, stamp: Mapping[str, Any], name: str) -> Self | None:
        return cls() if stamp.get("layout") == "boundary" else None

    def reading(self, channels: int) -> Reading:
        return Reading(0, "boundary" if channels == 1 else "interior")

    def legend(self, channels: int) -> str:
        return f"White is {self.reading(channels).layout}."


def find_boundaries(codes: np.ndarray, offsets: Offsets) -> tuple[np.ndarray, np.ndarray]:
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
    return boundary, boundary | (codes > 0)
