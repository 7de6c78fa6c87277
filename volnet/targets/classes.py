"""Classes of voxels, such as kinds of organelle."""

from typing import Literal

import numpy as np

from volnet.affinities.layouts import DEFAULT_OFFSETS
from volnet.targets.base import Offset, Target, register
from volnet.targets.codes import UNKNOWN


@register
class ClassTarget(Target):
    """A channel for each label in `classes`. Voxels with other labels are in none."""

    type: Literal["classes"] = "classes"
    offsets: tuple[Offset, ...] = DEFAULT_OFFSETS
    """Not used. Stored specs have it for every type."""

    exclusive = True
    takes_classes = True
    drawn = slice(None)

    @property
    def channels(self) -> int:
        return len(self.classes)

    def derive(self, codes: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
        """The classes have the codes from 1, in the order of their list."""
        member = codes == np.arange(1, channels + 1, dtype=codes.dtype)[:, None, None, None]
        return member, np.broadcast_to(codes != UNKNOWN, member.shape)

    def legend(self, channels: int) -> str:
        return "Each class has a colour." if channels > 1 else "White is the class."
