"""A mask of the first input, as any input or output sees it."""

from dataclasses import dataclass

import numpy as np

from volnet.geometry import Box, triple
from volnet.inference.layout import Layout, hull, regrid
from volnet.jobs.tiling import Tiling
from volnet.volumes import View, Volume, VolumeInfo
from volnet.volumes.cutting import piece_shape
from volnet.volumes.views import gather


@dataclass(frozen=True)
class Mask:
    """`volume` is boolean, on the first input's own grid."""

    layout: Layout
    volume: Volume

    def read(self, node: str, box: Box) -> np.ndarray:
        """The mask at the centre of each voxel of a box. Beyond the volume, it is as at the edge."""
        graph = self.layout.graph
        first = self.layout.volumes[graph.inputs[0]]
        axes = zip(box.start, box.stop, graph.patches.scale(node), first.start, first.shape, strict=True)
        centres = [
            ((2 * np.arange(a, b) + 1) * scale.numerator // (2 * scale.denominator) - at).clip(0, size - 1)
            for a, b, scale, at, size in axes
        ]
        return gather(self.volume, centres)

    def of_input(self, node: str) -> Volume:
        """The mask on the grid of an input's volume."""
        lies = self.layout.volumes[node]
        info = VolumeInfo(lies.shape, np.dtype(bool))
        return View(self.volume, info, lambda box: self.read(node, box.shift(lies.start)), node)

    def bounds(self) -> Box | None:
        """The least box of the first output that holds every wanted voxel of any output."""
        layout, found = self.layout, []
        graph = layout.graph
        for piece in Tiling(layout.region, piece_shape(layout.region.shape, 4, (1, 1, 1))):
            for node in graph.outputs:
                box = graph.patches.on_grid(piece, node)
                if (inside := self.read(node, box)).any():
                    hits = [np.flatnonzero(inside.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
                    marked = Box(triple(at[0] for at in hits), triple(at[-1] + 1 for at in hits))
                    found.append(regrid(graph, marked.shift(box.start), node, graph.outputs[0]))
        return hull(found).intersect(layout.region) if found else None
