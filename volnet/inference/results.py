"""One output of a job: how its volume is described, and what is stored for each block."""

import numpy as np

from volnet.affinities.layouts import stored_order
from volnet.errors import InputError, VolnetError
from volnet.geometry import Box
from volnet.inference.sources import Sources
from volnet.volumes import VolumeInfo
from volnet.volumes.views import position


class Result:
    """A `raw` tensor gets affinities in ZNN's order. `nothing` is each channel's value for no object."""

    def __init__(self, sources: Sources, node: str, dtype: str, *, raw: bool) -> None:
        model, layout = sources.model, sources.layout
        options, is_known = sources.options, model.target(node) is not None
        # A turn swaps and shifts the channels of affinities.
        if options.tta and not (options.tta_as_images or is_known) and layout.graph.nodes[node].channels > 2:
            raise InputError(
                f'Nothing says what the channels of "{node}" are, and --tta would mix them up if they '
                "are affinities. Leave it out, or add --tta-as-images if each channel is a map of voxels."
            )
        self.node, self._offsets = node, model.offsets.get(node, ())
        attrs, channels = model.outputs.get(node, {}), layout.graph.nodes[node].channels
        target = model.target(node)
        nothing = target.no_object(channels) if target else [0] * channels
        self.nothing = np.array(nothing, np.float32).reshape(-1, 1, 1, 1)
        # `segment` finds no object where every edge is exactly 0, so a predicted edge is not rounded to that.
        least = 1 / 255 if dtype == "uint8" else max(np.finfo(dtype).tiny, np.finfo(np.float32).tiny)
        self._least = least if self._offsets and model.images else 0
        self.box = layout.share(layout.region, node)
        self._volume = layout.whole(node)
        self._order, attrs = stored_order(attrs, raw=raw)
        self.info = _describe(sources, node, self.box).replace(dtype=dtype, attrs=attrs)

    def around(self, box: Box) -> Box:
        """A box with the voxels that its edges lead to."""
        steps = np.array([(0, 0, 0), *self._offsets])
        return box.grow(-steps.min(0), steps.max(0))

    def empty(self, box: Box) -> np.ndarray:
        """The array to store where nothing is predicted."""
        return self._converted(box, np.broadcast_to(self.nothing, (len(self.nothing), *box.shape)).copy())

    def finish(self, box: Box, values: np.ndarray, wanted: np.ndarray | None) -> np.ndarray:
        """The array to store for the `(c, z, y, x)` prediction in `box`, which is changed in place.

        `wanted` marks the voxels `around` it that are neither masked nor blank, if there are any others.
        """
        lows, highs = values.min((2, 3)), values.max((2, 3))
        if not np.isfinite([lows, highs]).all():
            where = position(box.relative_to(self.box), ~np.isfinite(values))
            raise VolnetError(
                f'The net\'s output "{self.node}" is not finite at {where}. '
                "Check the input's values there, and that it is normalised as in training."
            )
        for at in np.argwhere(lows < self._least).tolist() if self._least else ():
            section = values[*at]
            np.copyto(section, self._least, where=(section >= 0) & (section < self._least))
        self._clear_outside(box, values, wanted)
        return self._converted(box, self.ordered(values))

    def ordered(self, values: np.ndarray) -> np.ndarray:
        """The net's channels in the order in which they are stored."""
        return values if self._order is None else values[self._order]

    def _clear_outside(self, box: Box, values: np.ndarray, wanted: np.ndarray | None) -> None:
        """Clear the voxels that are not wanted, and edges that lead to them or leave the volume."""
        if wanted is not None:
            around, outside = self.around(box), ~wanted
            np.copyto(values, self.nothing, where=outside[box.relative_to(around).slices])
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
                    f'--dtype {dtype} holds predictions from {low} to {high}, but output "{self.node}" is '
                    f"{values[wrong][0]:.4g} at {position(box.relative_to(self.box), wrong)}. "
                    "Use --dtype float32."
                )
        if dtype == np.uint8:
            values *= 255
            np.rint(values, out=values)
        return values.astype(dtype, copy=False)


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
