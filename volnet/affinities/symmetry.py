"""The flips and transposes of a volume, and what they do to the edges between its voxels."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from volnet.geometry import Box, Spacing, Triple, triple

# Axes whose voxel sizes differ by less than this share may change places.
_SAME_SIZE = 0.1


@dataclass(frozen=True)
class Symmetry:
    """A transpose and then flips: new axis `i` is old axis `order[i]`, reversed if `flips[i]`."""

    order: Triple = (0, 1, 2)
    flips: tuple[bool, bool, bool] = (False, False, False)

    @property
    def inverse(self) -> "Symmetry":
        z, y, x = order = triple(self.order.index(axis) for axis in range(3))
        return Symmetry(order, (self.flips[z], self.flips[y], self.flips[x]))

    def apply(self, array: np.ndarray) -> np.ndarray:
        """A view of `array` with its last three axes moved."""
        lead = array.ndim - 3
        moved = array.transpose(*range(lead), *(lead + axis for axis in self.order))
        return np.flip(moved, tuple(lead + axis for axis in range(3) if self.flips[axis]))

    def move_shape(self, shape: Sequence[int]) -> Triple:
        return triple(shape[axis] for axis in self.order)

    def move_box(self, box: Box, within: Triple) -> Box:
        """Where a box of a volume lies afterwards, if the volume had the shape `within`."""
        axes = zip(*map(self.move_shape, (box.start, box.stop, within)), self.flips, strict=True)
        start = (size - stop if flip else start for start, stop, size, flip in axes)
        return Box.of(self.move_shape(box.shape), start)

    def move_offset(self, offset: Sequence[int]) -> Triple:
        """The step between two voxels afterwards, if it was `offset` before."""
        moved = self.move_shape(offset)
        return triple(-step if flip else step for step, flip in zip(moved, self.flips, strict=True))

    def edge_sources(self, offsets: Sequence[Triple]) -> list[tuple[int, bool]] | None:
        """Where each affinity channel is found in a prediction for the moved volume.

        Take `back = inverse.apply(prediction)`. Entry `c` is `(source, reversed)`: channel `c` at voxel
        `v` is `back[source]` at `v`, or, if the edge now points the other way, at `v + offsets[c]`:

            before a flip    u <-- v      the edge is stored at v
            after it         u --> v      the same edge is stored at u = v + offset

        The result is None if some edge is not predicted in the moved volume.
        """
        places = {triple(-step for step in offset): (c, True) for c, offset in enumerate(offsets)}
        places |= {triple(offset): (c, False) for c, offset in enumerate(offsets)}
        moved = [self.move_offset(offset) for offset in offsets]
        return [places[offset] for offset in moved] if all(offset in places for offset in moved) else None


def symmetries(voxel_size: Spacing | None, *, flip: bool = True, transpose: bool = True) -> list[Symmetry]:
    """Every symmetry that swaps only axes of one voxel size, the identity first.

    That is 48 for cubic voxels and 16 for thick sections, which an unknown size is taken to be.
    """
    size = voxel_size or (math.inf, 1.0, 1.0)
    orders = [
        triple(order)
        for order in (itertools.permutations(range(3)) if transpose else [(0, 1, 2)])
        if all(math.isclose(size[old], size[new], rel_tol=_SAME_SIZE) for new, old in enumerate(order))
    ]
    choices = (False, True) if flip else (False,)
    return [Symmetry(order, (z, y, x)) for order in orders for z in choices for y in choices for x in choices]
