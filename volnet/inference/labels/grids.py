"""Take a job's inputs to the model's voxel size, and its labels back to the image's own grid."""

import functools
import logging
from collections.abc import Callable

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Spacing, format_shape, spacing, triple
from volnet.inference.sources import Inputs, describe_voxel_sizes, needed_voxel_size
from volnet.network.model import Model
from volnet.volumes import View, Volume, align, crop
from volnet.volumes.alignment import covered_by, placement, read_clamped
from volnet.volumes.resampling import resampled

# Beyond this, a file's voxel size is more likely a printer's resolution, or in the wrong unit.
LARGEST_FACTOR = 16

log = logging.getLogger(__name__)


class Resampling:
    """`inputs` are those `given`, with the first image at `voxel_size` and the others in proportion."""

    def __init__(self, model: Model, given: Inputs, voxel_size: Spacing) -> None:
        graph = model.spec.graph
        self.image, self.region, self.voxel_size = given.images[graph.inputs[0]], given.region, voxel_size
        info = self.image.info
        assert info.voxel_size
        self.steps = np.divide(voxel_size, info.voxel_size)
        if np.maximum(self.steps, 1 / self.steps).max() > LARGEST_FACTOR:
            raise InputError(
                f"{describe_voxel_sizes(model, self.image)} That is over {LARGEST_FACTOR} times apart. "
                "Give --voxel-size if the file is wrong, or --ignore-voxel-size to run it as it is."
            )

        def changed(node: str, image: Volume) -> Volume:
            size = image.info.voxel_size or np.array(graph.patches.scale(node), float) * info.voxel_size
            return resampled(_with_voxel_size(image, spacing(size)), spacing(size * self.steps))

        images = {node: changed(node, image) for node, image in given.images.items()}
        self.first = images[graph.inputs[0]]
        self.mask = given.mask and align(self.image, given.mask, resample=True)[0]
        if mask := self.mask:
            placed = View(mask, mask.info.replace(voxel_size=info.voxel_size, offset=info.offset), mask.read)
            mask = resampled(placed, voxel_size, labels=True)
        # With the voxels that vote on the labels at the region's faces.
        start, stop = (np.divide(end, self.steps) for end in (self.region.start, self.region.stop))
        region = Box(triple(np.floor(start).astype(int)), triple(np.ceil(stop).astype(int))).grow(1)
        self.inputs = Inputs(images, region.intersect(self.first.info.box), mask)

    @classmethod
    def if_needed(cls, model: Model, given: Inputs) -> "Resampling | None":
        voxel_size = needed_voxel_size(model, given.images[model.spec.graph.inputs[0]])
        return voxel_size and cls(model, given, voxel_size)

    def announce(self) -> None:
        own, used = (format_shape(each.info.voxel_size or ()) for each in (self.image, self.first))
        log.info(
            f"{self.image.name} is resampled from {own} nm to the model's {used} nm, and its labels back."
        )

    def back(self, labels: Volume) -> Volume:
        """Labels of the resampled image, or of a part of it, on the voxels of the region that they cover."""
        scale, shift = placement(self.first, labels)
        extended = functools.partial(read_clamped, labels, scale, shift)
        image, dtype = self.image.info, labels.info.dtype
        whole = View(labels, self.first.info.replace(dtype=dtype, channels=None, chunks=None), extended)
        returned = resampled(whole, image.voxel_size, shape=image.shape, labels=True)
        covered = covered_by(labels, scale, shift)
        start, stop = (np.ceil(self.steps * end - 0.5).astype(int) for end in (covered.start, covered.stop))
        stop = np.where(np.less(covered.stop, self.first.info.shape), stop, image.shape)
        if not (box := Box(triple(start), triple(stop)).intersect(self.region)).size:
            raise InputError(
                f"Nothing is predicted within the region of {self.image.name}. Give a larger one."
            )
        return crop(View(returned, returned.info, self._masked(returned.read)), box)

    def _masked(self, read: Callable[[Box], np.ndarray]) -> Callable[[Box], np.ndarray]:
        mask = self.mask
        return read if mask is None else lambda box: read(box) * mask.read(box)


def _with_voxel_size(volume: Volume, size: Spacing) -> Volume:
    if (info := volume.info).voxel_size:
        return volume
    offset = info.offset and np.multiply(info.offset, size)  # it counted in voxels
    return View(volume, info.replace(voxel_size=size, offset=offset), volume.read)
