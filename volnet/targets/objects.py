"""Objects on a background: where they are, and how deep inside its object each voxel lies.

    labels        0  0  1  1  1  1  1  1  1  2  2  2  2  2  2  0  0
    foreground    0  0  1  1  1  1  1  1  1  1  1  1  1  1  1  0  0
    depth         0  0  .5 1  1  1  1  .5 0  0  .5 1  1  1  .5 0  0     for a rim of 2

Every object has a rim, so the net learns the valley that parts two even from labels in which few touch.
"""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
from pydantic import Field

from volnet.affinities.layouts import DEFAULT_OFFSETS, OBJECTS
from volnet.fields import Split
from volnet.geometry import Triple, triple
from volnet.kernels import graph as kernels
from volnet.targets.base import Reading, Target, register
from volnet.targets.boundary import find_boundaries
from volnet.targets.codes import OTHER

WIDEST_RIM = 15  # voxels, since squared distances are bytes
Width = Annotated[float, Field(ge=0, le=WIDEST_RIM)]


@register
class ObjectTarget(Target):
    """Two channels: 1 in any object, and a depth that rises from 0 at an object's surface to 1."""

    type: Literal["objects"] = "objects"
    rim: Annotated[tuple[Width, Width, Width], Split] = (4, 4, 4)
    """The voxels along z, y and x over which the depth rises. With 0 along z, each section stands alone."""

    binary = False
    needs_ids = True
    drawn = slice(0, 2)

    @property
    def channels(self) -> int:
        return 2

    @property
    def context(self) -> Triple:
        return triple(math.floor(width) + 1 if width else 0 for width in self.rim)

    @property
    def per_section(self) -> bool:
        return not self.rim[0]

    def within_sections(self) -> dict[str, Any]:
        return {} if self.per_section else {"rim": [0, *self.rim[1:]]}

    def derive(self, codes: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
        """An object is taken to go on where nothing is known, as it does in the mirrored image."""
        axes, full = np.flatnonzero(self.rim).tolist(), kernels.height.FARTHEST
        surface = find_boundaries(codes, tuple(DEFAULT_OFFSETS[axis] for axis in axes))[0] | (codes == OTHER)
        steps = {axis: math.sqrt(full) / self.rim[axis] for axis in axes}
        with kernels.running.using_threads(1):  # the net has the others
            squared = kernels.height.squared_distances(~surface, steps)
        values = np.empty((2, *codes.shape), np.float32)
        values[0], values[1] = codes > 0, np.sqrt(squared * np.float32(1 / full))
        return values, np.broadcast_to(codes >= 0, values.shape)

    def stamp(self, channels: int) -> dict[str, Any]:
        return {"layout": OBJECTS} | ({"per_section": True} if self.per_section else {})

    @classmethod
    def from_stamp(cls, stamp: Mapping[str, Any], name: str) -> Self | None:
        if stamp.get("layout") != OBJECTS:
            return None
        return cls(rim=(0, 4, 4)) if stamp.get("per_section") else cls()

    def reading(self, channels: int) -> Reading:
        return Reading(slice(None), OBJECTS, DEFAULT_OFFSETS[self.per_section :])

    def legend(self, channels: int) -> str:
        return "Grey is the rim of an object, and white its core."
