"""Volumes seen as what a job needs: a part, a padded block or an image."""

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, format_position, triple
from volnet.volumes.cutting import read_samples
from volnet.volumes.volume import View, Volume


def crop(volume: Volume, box: Box) -> Volume:
    """The part in `box`, with an offset that keeps it where it was."""
    if box == volume.info.box:
        return volume
    if box.size == 0 or not volume.info.box.contains(box):
        raise InputError(f"{volume.name}: the region {box} is not within the volume, {volume.info.box}.")
    info = volume.info.cropped(box)
    return View(volume, info, lambda part: volume.read(part.shift(box.start)), "crop", box)


def read_padded(volume: Volume, box: Box, mode: str = "symmetric") -> np.ndarray:
    """Read a box that may reach outside the volume, which is mirrored there ("symmetric") or 0 ("constant").

    Mirroring repeats the edge voxel, and folds as often as it must:   c b a | a b c | c b a | a b c
    """
    info = volume.info
    if info.box.contains(box) or box.size == 0:
        return volume.read(box)
    if mode == "constant":
        array = np.zeros(info.shape_of(box), info.dtype)
        if (inside := box.intersect(info.box)).size:
            array[..., *inside.relative_to(box).slices] = volume.read(inside)
        return array
    if mode != "symmetric":
        raise ValueError(f"unknown padding {mode!r}")
    indices = []
    for start, stop, size in zip(box.start, box.stop, info.shape, strict=True):
        folded = np.arange(start, stop) % (2 * size)
        indices.append(np.minimum(folded, 2 * size - 1 - folded))
    return gather(volume, indices)


def gather(volume: Volume, indices: list[np.ndarray]) -> np.ndarray:
    """The voxels at every combination of the given z, y and x."""
    needed = Box(triple(at.min() for at in indices), triple(at.max() + 1 for at in indices))
    array = volume.read(needed)
    for axis, at, start in zip((-3, -2, -1), indices, needed.start, strict=True):
        if not np.array_equal(at - start, np.arange(array.shape[axis])):
            array = array.take(at - start, axis)
    return array


def position(box: Box, where: np.ndarray) -> str:
    """The place in the volume of the first true voxel of `where`, which covers `box`, for a message."""
    found = np.unravel_index(np.argmax(where), where.shape)[-3:]
    return format_position(np.add(found, box.start))


def _is_grey(colours: np.ndarray) -> bool:
    return np.array_equal(colours[0], colours[1]) and np.array_equal(colours[0], colours[2])


def seems_grey(volume: Volume) -> bool:
    """Whether a colour volume has equal red, green and blue wherever a sample was taken."""
    return volume.info.colour and all(map(_is_grey, read_samples(volume)))


def as_image(volume: Volume) -> Volume:
    """Intensities: grey saved as RGB becomes one channel, alpha is dropped, and booleans become 0 and 1."""
    info = volume.info
    if info.dtype == bool:
        return View(volume, info.replace(dtype=np.uint8), volume.read, "image")
    if not info.colour:
        return volume
    if not seems_grey(volume):
        return volume.map(lambda colours: colours[:3], "rgb", channels=3)

    def read(box: Box) -> np.ndarray:
        if not _is_grey(colours := volume.read(box)):
            where = position(box, (colours[:3] != colours[0]).any(axis=0))
            raise InputError(
                f"{volume.name} is grey but for some colour, as at {where}. "
                "Add @c=0 to its name to use one channel."
            )
        return colours[0]

    return View(volume, info.replace(channels=None), read, "grey")
