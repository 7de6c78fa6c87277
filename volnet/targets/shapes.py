"""Local shape descriptors (Sheridan et al., 2023): each voxel's own object, as seen in a Gaussian window.

To predict them a net must follow an object well beyond the next membrane, which its affinities can gain from.
"""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from volnet.fields import Margin, Split
from volnet.geometry import Triple, triple
from volnet.targets.base import Target, register

_LEAST_VARIANCE = 1e-3  # square voxels
_WITHIN_SECTIONS = [1, 2, 4, 5, 8, 9]  # the channels without z
Deviation = Annotated[float, Field(ge=0.5, le=64)]


@register
class ShapeTarget(Target):
    """The offset to the centre of mass, the variances, the correlations zy, zx and yx, and the mass."""

    type: Literal["shapes"] = "shapes"
    sigma: Annotated[tuple[Annotated[float, Field(ge=0, le=64)], Deviation, Deviation], Split] = (4, 4, 4)
    """The window's deviation along z, y and x, in the output's voxels. With 0 along z, shapes are flat."""
    margin: Margin | None = None
    """The voxels around a patch beyond which objects end. By default, all that the window reaches."""

    auxiliary = True
    binary = False
    needs_ids = True
    drawn = slice(0, 3)

    @property
    def channels(self) -> int:
        return len(_WITHIN_SECTIONS) if self.per_section else 10

    @property
    def context(self) -> Triple:
        return self.margin or triple(map(_reach, self.sigma))

    @property
    def per_section(self) -> bool:
        return not self.sigma[0]

    def within_sections(self) -> dict[str, Any]:
        return {} if self.per_section else {"sigma": [0, *self.sigma[1:]]}

    def derive(self, codes: np.ndarray, channels: int) -> tuple[np.ndarray, np.ndarray]:
        inside, sigma = codes > 0, np.array([each or 1 for each in self.sigma], np.float32)[:, None]
        mass, *moments = _moments(codes, self.sigma)[inside].T
        means, squares, products = np.reshape(moments / mass, (3, 3, len(mass)))
        variances = np.maximum(squares - means**2, _LEAST_VARIANCE)
        first, second = [0, 0, 1], [1, 2, 2]
        covariances = products - means[first] * means[second]
        correlations = covariances / np.sqrt(variances[first] * variances[second])
        found = np.concatenate(
            [(means / sigma + 1) / 2, variances / sigma**2, (correlations + 1) / 2, [mass]]
        )
        values = np.zeros((self.channels, *codes.shape), np.float32)
        values[:, inside] = (found[_WITHIN_SECTIONS] if self.per_section else found).clip(0, 1)
        return values, np.broadcast_to(codes >= 0, values.shape)

    def default_loss(self, squashing: str | None) -> str:
        return "square"

    def legend(self, channels: int) -> str:
        return "The colours are the first three shape descriptors: where the object around a voxel lies."


def _reach(sigma: float) -> int:
    return int(3 * sigma + 0.5)


def _taps(sigma: float) -> np.ndarray:
    """The Gaussian times each power of the offset to the voxel that is weighed, from the last such voxel."""
    offsets = np.arange(_reach(sigma), -_reach(sigma) - 1, -1)
    bell = np.exp(-0.5 * (offsets / (sigma or 1)) ** 2)
    return np.array([bell * offsets**power / bell.sum() for power in range(3)], np.float32)


def _moments(codes: np.ndarray, sigma: tuple[float, float, float]) -> np.ndarray:
    from scipy import ndimage

    from volnet.kernels.moments import POWERS, object_moments

    names, taps = np.unique(codes[codes > 0]), tuple(map(_taps, sigma))
    numbers = np.searchsorted(names, codes, side="right")  # from 1, and 0 for no object
    moments = np.zeros((*codes.shape, len(POWERS)), np.float32)
    for number, box in enumerate(ndimage.find_objects(numbers), 1):
        inside = np.ascontiguousarray(numbers[box] == number)
        object_moments(inside, tuple(span.start for span in box), taps, moments)
    return moments
