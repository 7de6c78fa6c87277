"""One output of a job: how its volume is described, and what is stored for each block."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from volnet.affinities.layouts import Offsets, stored_order
from volnet.errors import InputError, VolnetError
from volnet.geometry import Box
from volnet.inference.layout import regrid
from volnet.inference.sources import Sources
from volnet.volumes import VolumeInfo
from volnet.volumes.views import position


class Result:
    """`offsets` is empty unless the output holds affinities. A `raw` tensor gets them in ZNN's order."""

    def __init__(
        self,
        sources: Sources,
        node: str,
        attrs: Mapping[str, Any],
        offsets: Offsets,
        dtype: str,
        *,
        raw: bool,
    ) -> None:
        layout = sources.layout
        first = layout.graph.inputs[0]
        self.node, self._mask, self._offsets = node, sources.mask, offsets
        self.box = layout.share(layout.region, node)
        self._volume = regrid(layout.graph, layout.volumes[first], first, node)
        self._order, attrs = stored_order(attrs, raw=raw)
        self.info = _describe(sources, node, self.box).replace(dtype=dtype, attrs=attrs)

    def finish(self, box: Box, values: np.ndarray) -> np.ndarray:
        """The array to store for the `(c, z, y, x)` prediction in `box`, which is changed in place."""
        if not np.isfinite([values.min(), values.max()]).all():
            raise VolnetError(
                f'The net\'s output "{self.node}" is not finite at {self._where(box, ~np.isfinite(values))}. '
                "Check the input's values there, and that it is normalised as in training."
            )
        self._zero_outside(box, values)
        return self._converted(box, values if self._order is None else values[self._order])

    def _zero_outside(self, box: Box, values: np.ndarray) -> None:
        """Zero voxels outside the mask, and edges that leave the mask or the volume."""
        if self._mask:
            steps = np.array([(0, 0, 0), *self._offsets])
            around = box.grow(-steps.min(0), steps.max(0))
            outside = ~self._mask.read(self.node, around)
            np.copyto(values, 0, where=outside[box.relative_to(around).slices])
            for channel, offset in zip(values, self._offsets, strict=False):
                np.copyto(channel, 0, where=outside[box.shift(offset).relative_to(around).slices])
        for channel, offset in zip(values, self._offsets, strict=False):
            kept = self._volume.relative_to(box.shift(offset))
            for axis in range(3):
                along = np.moveaxis(channel, axis, 0)
                along[: max(kept.start[axis], 0)] = along[max(kept.stop[axis], 0) :] = 0

    def _converted(self, box: Box, values: np.ndarray) -> np.ndarray:
        dtype = self.info.dtype
        if dtype.itemsize < values.itemsize:
            low, high = (0, 1) if dtype == np.uint8 else (-65504, 65504)
            rounding = 0.5 / 255
            if values.min() <= low - rounding or values.max() >= high + rounding:
                wrong = (values <= low - rounding) | (values >= high + rounding)
                raise InputError(
                    f"--dtype {dtype} holds predictions from {low} to {high}, but "
                    f'output "{self.node}" is {values[wrong][0]:.4g} at {self._where(box, wrong)}. '
                    "Use --dtype float32."
                )
        if dtype == np.uint8:
            values *= 255
            np.rint(values, out=values)
        return values.astype(dtype, copy=False)

    def _where(self, box: Box, wrong: np.ndarray) -> str:
        return position(box.relative_to(self.box), wrong)


def _describe(sources: Sources, node: str, box: Box) -> VolumeInfo:
    """A box of an output, placed where it lies in the first input."""
    layout, source = sources.layout, sources.first.info
    scale = np.array(layout.graph.patches.scale(node), float)
    corner = scale * box.start - layout.volumes[layout.graph.inputs[0]].start
    offset = np.add(source.offset or 0, corner * (source.voxel_size or 1))
    in_place = source.offset is None and box.shape == source.shape and not corner.any()
    channels = layout.graph.nodes[node].channels
    return source.replace(
        shape=box.shape,
        channels=channels if channels > 1 else None,
        voxel_size=source.voxel_size and scale * source.voxel_size,
        offset=None if in_place else offset if source.voxel_size else offset / scale,
        chunks=None,
        colour=False,
    )
