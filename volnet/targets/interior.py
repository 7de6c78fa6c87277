"""An interior map, the opposite of a boundary map."""

from typing import Any, Literal

import numpy as np

from volnet.targets.base import NeighbourTarget, Reading, register
from volnet.targets.boundary import find_boundaries


@register
class InteriorTarget(NeighbourTarget):
    """1 inside objects, except where they touch."""

    type: Literal["interior"] = "interior"

    def derive(self, codes: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
        boundary, known = find_boundaries(codes, self.offsets)
        return ~boundary[None], known[None]

    def stamp(self, channels: int) -> dict[str, Any]:
        return {"layout": "interior"}

    def reading(self, channels: int) -> Reading:
        return Reading(0, "interior")
