"""Connected components: join neighbours over the edges strictly above the threshold."""

import numpy as np

from volnet.affinities.edges import Affinities
from volnet.kernels import graph as kernels
from volnet.segmentation.methods.base import Method


class Components(Method):
    name = "components"
    sweep = (*(step / 10 for step in range(1, 10)), 0.95, 0.98, 0.99)

    def prepare(self, affinities: Affinities) -> Affinities:
        return affinities.without_long_range()

    def label(self, affinities: Affinities, threshold: float, mask: np.ndarray | None) -> np.ndarray:
        return kernels.components.label_above(affinities.nearest(), affinities.cut(threshold), mask)
