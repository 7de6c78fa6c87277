"""Volumes to look at together: what each seems to be, and where it lies on the first."""

import contextlib
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from volnet.affinities.layouts import DEFAULT_OFFSETS, MAP_LAYOUTS, OBJECTS, resolve_layout
from volnet.errors import InputError
from volnet.geometry import Box, Spacing, Triple, format_shape, spacing, triple
from volnet.report.colours import overlay, shade, value_range
from volnet.volumes import View, Volume, as_image, as_labels, crop
from volnet.volumes.alignment import covered_by, placement, read_nearest
from volnet.volumes.cutting import read_samples
from volnet.volumes.kinds import likely_kind

# From the bottom layer to the top.
_KINDS = ("image", "probabilities", "affinities", "mask", "labels")

log = logging.getLogger(__name__)


def _covering(start: np.ndarray, stop: np.ndarray) -> Box:
    return Box(triple(np.floor(start + 1e-6).astype(int)), triple(np.ceil(stop - 1e-6).astype(int)))


@dataclass(frozen=True)
class Layer:
    """`scale` is the size of its voxels and `shift` the corner of its first, in voxels of the first volume.

    `limits` are the values that show as black and white, and are None for ids.
    """

    volume: Volume
    kind: str
    limits: tuple[float, float] | None
    scale: np.ndarray
    shift: np.ndarray

    @property
    def box(self) -> Box:
        """The first volume's voxels that it touches."""
        return _covering(self.shift, self.shift + self.scale * self.volume.info.shape)

    def read(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Its values at the middles of those voxels of the first volume, and where it has any."""
        covered, inside = np.zeros(box.shape, bool), covered_by(self.volume, self.scale, self.shift)
        covered[inside.intersect(box).relative_to(box).slices] = True
        return read_nearest(self.volume, self.scale, self.shift, box), covered

    def cropped(self, box: Box) -> "Layer":
        start, stop = (np.subtract(end, self.shift) / self.scale for end in (box.start, box.stop))
        own = _covering(start, stop).intersect(self.volume.info.box)
        return replace(self, volume=crop(self.volume, own), shift=self.shift + self.scale * own.start)


@dataclass(frozen=True)
class Scene:
    """Layers from the bottom up. All else is about the first volume's grid, whose corner is at `origin`."""

    layers: Sequence[Layer]
    voxel_size: Spacing | None
    origin: Spacing
    box: Box
    centre: Triple


def paint(layers: Sequence[Layer], box: Box, across: int) -> np.ndarray:
    """The layers over one another, in a box that is one voxel thick along `across`."""
    picture = np.zeros((*np.delete(box.shape, across), 3))
    for depth, layer in enumerate(layers):
        values, covered = (array.squeeze(across - 3) for array in layer.read(box))
        if layer.limits is None:
            picture = overlay(picture if depth else picture + 0.9 * (values != 0)[..., None], values)
        else:
            colours = shade(values, layer.limits)
            picture[covered] = (0.35 * picture + 0.65 * colours if depth else colours)[covered]
    return picture


def make_layer(first: Volume, opened: Volume, kind: str | None = None) -> Layer:
    """It reads a few small samples, to guess the `kind` if none is given and to choose the contrast."""
    volume = as_image(opened)
    blocks = [] if kind == "labels" else read_samples(volume)
    is_map = volume.info.attrs.get("layout") in (*MAP_LAYOUTS, OBJECTS)
    kind = kind or ("probabilities" if is_map else likely_kind(volume.info, blocks))
    limits = None if kind in ("mask", "labels") else _limits(kind, blocks)
    if limits is None:
        volume = as_labels(opened if kind == "labels" else volume)
    elif (volume.info.channels or 1) > 3 or kind == "affinities":
        volume = _three_channels(volume, kind)
    try:
        scale, shift = placement(first, volume)
    except InputError as error:  # a viewer is where one finds out why
        log.warning("%s For now they are shown from one corner.", error)
        scale, shift = np.ones(3), np.zeros(3)
    return Layer(volume, kind, limits, scale, shift)


def _limits(kind: str, blocks: Sequence[np.ndarray]) -> tuple[float, float]:
    values = np.concatenate([block.ravel() for block in blocks])
    # Blank samples say nothing of the contrast, and bytes of only 0 and 1 are certainties.
    if values.dtype == np.uint8 and (not values.any() or (kind != "image" and values.max() > 1)):
        return 0, 255
    return value_range(values) if kind == "image" else (0, 1)


def _three_channels(volume: Volume, kind: str) -> Volume:
    """Those to show as red, green and blue: the affinities along z, y and x, or else the first."""
    info = volume.info
    count = info.channels or 1
    picked = list(range(min(count, 3)))
    if kind == "affinities":
        with contextlib.suppress(InputError):
            raw = volume.format.znn_layout
            offsets = resolve_layout(volume.name, info.array_shape, attrs=info.attrs, raw=raw).offsets
            if set(DEFAULT_OFFSETS) <= set(offsets):
                picked = [offsets.index(offset) for offset in DEFAULT_OFFSETS]
    if picked == list(range(count)):
        return volume
    return View(volume, info.replace(channels=3), lambda box: volume.read(box)[picked], picked)


def make_scene(volumes: Sequence[Volume], kinds: Sequence[str | None], box: Box, at: Triple | None) -> Scene:
    """`box` and `at` are in voxels of the first volume. A kind that is None is guessed."""
    first, shared = volumes[0], box
    layers = [make_layer(first, volume, kind) for volume, kind in zip(volumes, kinds, strict=True)]
    # A first volume that states no voxel size takes that of another, as `placement` does.
    size = next((each.info.voxel_size for each in volumes if each.info.voxel_size), None)
    origin = np.divide(first.info.offset or (0, 0, 0), first.info.voxel_size or 1)
    for layer in layers:
        info = layer.volume.info
        log.info("%s: %s, %s voxels.", layer.volume.name, layer.kind, format_shape(info.shape))
        if layer.box.intersect(shared).size:
            shared = layer.box.intersect(shared)
        elif not layer.box.intersect(box).size:
            log.warning(
                "%s lies at %s, outside the voxels %s of %s.", layer.volume.name, layer.box, box, first.name
            )
    if at is not None and not box.contains(Box.of((1, 1, 1), at)):
        raise InputError(f"--at {','.join(map(str, at))} lies outside {first.name}. Give z,y,x within {box}.")
    if box != first.info.box:
        layers = [layer.cropped(box) for layer in layers if layer.box.intersect(box).size]
    centre = at or triple(np.add(shared.start, shared.stop) // 2)
    layers.sort(key=lambda layer: _KINDS.index(layer.kind))
    return Scene(layers, size, spacing(origin), box, centre)
