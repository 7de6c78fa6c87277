"""Volumes used together: placed by voxel size and offset where they state them, and else of one shape."""

import functools
import logging

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, format_shape, parse_region, triple
from volnet.volumes.names import Name
from volnet.volumes.opening import open_volume
from volnet.volumes.options import AS_STATED, ReadOptions
from volnet.volumes.orientation import oriented_placement, with_orientation
from volnet.volumes.views import gather, read_padded
from volnet.volumes.volume import View, Volume

log = logging.getLogger(__name__)

SIZE_TOLERANCE = 1e-3  # relative: TIFF and MRC round a voxel size
SHIFT_TOLERANCE = 0.05  # in voxels


def placement(reference: Volume, other: Volume) -> tuple[np.ndarray, np.ndarray]:
    """The size of `other`'s voxels, and where its first one starts, both in voxels of `reference`."""
    ours, theirs = reference.info, other.info
    size = np.array(ours.voxel_size or theirs.voxel_size or (1, 1, 1), float)
    oriented = oriented_placement(reference, other)
    scale = oriented[0] if oriented else np.divide(theirs.voxel_size or size, size)
    scale[np.isclose(scale, 1, rtol=SIZE_TOLERANCE)] = 1
    if ours.shape[0] == theirs.shape[0] == 1:
        scale[0] = 1  # a lone section's thickness places nothing
    if oriented:
        return scale, oriented[1].round(3)  # the affines were float32
    only_one = f"Only one of {reference.name} and {other.name}"
    unscaled = bool((scale == 1).all())
    translated = bool(ours.ome_origin and theirs.ome_origin)  # so that no offset means 0
    unplaced = [info.offset is None for info in (ours, theirs)]
    if unscaled and all(unplaced) and ours.shape != theirs.shape:
        if not translated or sorted(ours.shape) == sorted(theirs.shape):
            raise InputError(_unequal_shapes(reference, other))
    elif unscaled and ours.shape == theirs.shape and (all if translated else any)(unplaced):
        if any(ours.offset or theirs.offset or ()):
            log.info(f"{only_one} states an offset. They are taken to coincide.")
        return scale, np.zeros(3)
    if bool(ours.voxel_size) != bool(theirs.voxel_size):
        log.info(f"{only_one} states a voxel size. It is taken for both.")
    # An offset without a voxel size counts in voxels.
    here, there = (np.divide(info.offset or 0, size if info.voxel_size else 1) for info in (ours, theirs))
    shift = np.broadcast_to(there - here, 3)
    if ours.ome_origin and theirs.ome_origin:
        shift = shift + np.subtract(ours.ome_origin, theirs.ome_origin) / size
    elif ours.ome_origin:
        shift = shift + _origin_gap(ours.ome_origin / size, scale, shift, scale)
    elif theirs.ome_origin:
        shift = shift - _origin_gap(theirs.ome_origin / size, np.ones(3), -shift, scale)
    return scale, np.where(np.isclose(shift, np.round(shift), rtol=0, atol=1e-6), np.round(shift), shift)


def _origin_gap(origin: np.ndarray, step: np.ndarray, shift: np.ndarray, scale: np.ndarray) -> np.ndarray:
    """What to add to the `shift` from an OME image to another format's volume, whose voxel size is `step`.

    Converters copy offsets to translations as they are, or put 0 at the first voxel's centre or its corner.
    Of these readings, the first that makes the grids meet is meant: the coarser grid, or else the finer.
    """
    gaps = (np.zeros(3), origin - step / 2, origin)
    for grid in (np.maximum(scale, 1), np.minimum(scale, 1)):
        for gap in gaps:
            if np.allclose(shift + gap, np.round((shift + gap) / grid) * grid, rtol=0, atol=SHIFT_TOLERANCE):
                return gap
    return np.maximum(gaps[1], 0)


def _unequal_shapes(reference: Volume, other: Volume) -> str:
    ours, theirs = reference.info.shape, other.info.shape
    message = f"{reference.name} is {format_shape(ours)}, but {other.name} is {format_shape(theirs)}."
    if sorted(ours) != sorted(theirs):
        return f"{message} Crop them to one shape, or store the smaller one's offset and voxel size with it."
    orders = ("xyz", "zxy", "yxz", "yzx", "xzy")
    order = next(each for each in orders if theirs == tuple(ours["zyx".index(axis)] for axis in each))
    return f"{message} They look transposed: put the second right with volnet convert --axes {order}."


def align(reference: Volume, other: Volume, *, resample: bool = False) -> tuple[Volume, Box]:
    """`other` on the grid of `reference`, with 0 where it has no data, and the box in which it has.

    With `resample`, as for a mask, its voxels may have another size: each voxel of the reference then takes
    the value at its centre.
    """
    scale, shift = placement(reference, other)
    exact = bool((scale == 1).all()) and np.allclose(shift, np.round(shift), rtol=0, atol=SHIFT_TOLERANCE)
    if not exact and not resample:
        if (scale != 1).any():
            sizes = [format_shape(volume.info.voxel_size or ()) for volume in (reference, other)]
            raise InputError(
                f"{reference.name} has voxels of {sizes[0]} nm, but {other.name} of {sizes[1]} nm. "
                "Resample one, or if a size is wrong, put it right with volnet convert --voxel-size."
            )
        raise InputError(
            f"{other.name} starts {format_shape(shift.tolist())} voxels from {reference.name}, "
            "which is between voxels. Check that both offsets are in nm, as z,y,x."
        )
    covered = covered_by(other, scale, shift).intersect(reference.info.box)
    if covered.size == 0:
        raise InputError(
            f"{reference.name} and {other.name} do not overlap: the second covers the voxels "
            f"{covered_by(other, scale, shift)} of the first. Check their offsets, in nm as z,y,x."
        )
    ours = reference.info
    size = ours.voxel_size or other.info.voxel_size
    offset = ours.offset if size == ours.voxel_size else other.info.offset
    info = other.info.replace(shape=ours.shape, voxel_size=size, offset=offset, ome_origin=ours.ome_origin)
    info = with_orientation(info, ours)
    if exact:
        back = triple(-np.round(shift).astype(int))
        if not any(back) and ours.shape == other.info.shape:
            return other, covered
        return View(other, info, lambda box: read_padded(other, box.shift(back), "constant"), back), covered
    read = functools.partial(read_nearest, other, scale, shift)
    return View(other, info.replace(chunks=None), read, "nearest", scale, shift), covered


def covered_by(other: Volume, scale: np.ndarray, shift: np.ndarray) -> Box:
    """The voxels of the reference's grid whose centres lie in `other`, which has this `placement`."""
    ends = (shift, shift + scale * other.info.shape)
    return Box(*(triple(np.ceil(end - 0.5).astype(int)) for end in ends))


def read_nearest(other: Volume, scale: np.ndarray, shift: np.ndarray, box: Box) -> np.ndarray:
    """The values of `other` at the centres of the reference's voxels in `box`, or 0 where it has none."""
    array = np.zeros(other.info.shape_of(box), other.info.dtype)
    if (inside := box.intersect(covered_by(other, scale, shift))).size:
        array[..., *inside.relative_to(box).slices] = read_clamped(other, scale, shift, inside)
    return array


def read_clamped(other: Volume, scale: np.ndarray, shift: np.ndarray, box: Box) -> np.ndarray:
    """As `read_nearest`, with the outermost values of `other` repeated beyond it."""
    centres = (np.arange(start, stop) + 0.5 for start, stop in zip(box.start, box.stop, strict=True))
    axes = zip(centres, shift, scale, other.info.shape, strict=True)
    return gather(other, [((at - start) // step).astype(int).clip(0, n - 1) for at, start, step, n in axes])


def resolve_region(
    volume: Volume,
    region: str | Box | None = None,
    region_of: Name | Volume | None = None,
    options: ReadOptions = AS_STATED,
) -> Box:
    """The voxels of `volume` that `--region` or `--region-of` asks for, or else all of them."""
    if region is not None and region_of is not None:
        raise InputError("--region and --region-of each choose the region. Give only one.")
    if region_of is None:
        return volume.info.box if region is None else parse_region(str(region), volume.info.shape)
    if not isinstance(region_of, Volume):
        with open_volume(region_of, options.secondary()) as opened:
            return resolve_region(volume, None, opened)
    box = align(volume, region_of, resample=True)[1]
    scale, shift = placement(volume, region_of)
    beyond = np.maximum(-shift, shift + scale * region_of.info.shape - volume.info.shape)
    if box != volume.info.box and (beyond >= np.maximum(scale, 1)).any():  # a coarse voxel may stick out
        raise InputError(
            f"{region_of.name} covers the voxels {covered_by(region_of, scale, shift)}, and so reaches "
            f"outside {volume.name}. Check their offsets, or give --region {box} for the part inside."
        )
    return box
