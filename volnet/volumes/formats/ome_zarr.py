"""OME-Zarr's `multiscales`: the axes of an image, and the size and place of each level's voxels."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from volnet.geometry import Triple, triple
from volnet.volumes import Source, VolumeInfo
from volnet.volumes.metadata import axis_letters, nanometres


def _transform(multiscale: dict[str, Any], level: int, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """A level's scale and translation."""
    scale, shift = np.ones(rank), np.zeros(rank)
    for owner in (multiscale["datasets"][level], multiscale):
        for step in owner.get("coordinateTransformations") or ():
            scale = scale * step.get("scale", 1)
            shift = shift * step.get("scale", 1) + step.get("translation", 0)
    return scale, shift


def apply_multiscale(source: Source, multiscale: dict[str, Any], level: int) -> None:
    """Take the axes and a level's geometry, as far as OME's metadata state them."""
    # Before 0.3 there were always five axes, and 0.3 gave only their names.
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]
    names = [axis["type"] if axis.get("type") in ("channel", "time") else axis["name"] for axis in axes]
    units, rank, record = [axis.get("unit") for axis in axes], len(source.shape), source.record
    source.axes = axis_letters(names, rank) or source.axes
    scale, shift = _transform(multiscale, level, rank)
    finest_scale, finest_shift = _transform(multiscale, 0, rank)
    # OME places a voxel's centre, and volnet its corner. The finest level's offset is its translation, and so
    # OME's 0 lies half a voxel further on than volnet's:
    #   level 0  | 0 | 1 | 2 | 3 |     translation 0
    #   level 1  |   0   |   1   |     translation 0.5, and the same corner
    #            0 ^ ome_origin
    origin = (scale if np.array_equal(shift, finest_shift) and not record else finest_scale) / 2
    if record.get("ome_origin"):
        origin[-3:] = record["ome_origin"]
    corner = shift - (scale / 2 - origin)
    corner[np.abs(corner) < 1e-9 * np.abs(scale)] = 0
    if any(sizes := list(map(nanometres, scale, units))):
        places = zip(corner, units, sizes, scale, strict=True)
        in_nm = [nanometres(at, unit) if size else at / step for at, unit, size, step in places]
        source.scale, source.origin = sizes, in_nm if corner.any() else None
        owners = (multiscale, *multiscale["datasets"])
        steps = [step for owner in owners for step in owner.get("coordinateTransformations") or ()]
        if not record and any("translation" in step for step in steps):
            source.ome_origin = list(map(nanometres, origin, units))
    elif corner.any():
        source.scale, source.origin = None, (corner / scale).tolist()


def multiscale_of(info: VolumeInfo, factors: np.ndarray) -> dict[str, Any]:
    """The axes and levels of an image whose levels are coarser by `factors`."""
    outer = info.file_axes[:-3]
    unit = {"unit": "nanometer"} if info.voxel_size else {}
    size = np.array(info.voxel_size or (1.0, 1.0, 1.0))
    levels = []
    for index, factor in enumerate(factors):
        centre = np.add(info.offset or 0, size * factor / 2) - (info.ome_origin or size / 2)
        steps = [
            {"type": "scale", "scale": [1.0] * len(outer) + (size * factor).tolist()},
            {"type": "translation", "translation": [0.0] * len(outer) + centre.tolist()},
        ]
        levels.append({"path": str(index), "coordinateTransformations": steps})
    axes = [{"name": axis, "type": "time" if axis == "t" else "channel"} for axis in outer]
    axes += [{"name": axis, "type": "space", **unit} for axis in "zyx"]
    return {"axes": axes, "datasets": levels}


def pyramid_steps(info: VolumeInfo, chunks: Triple) -> Iterator[Triple]:
    """The factors from each level to the next, until one chunk holds it. Fine axes are halved first."""
    shape, size = np.array(info.shape), np.array(info.voxel_size or (1.0, 1.0, 1.0))
    while (long := shape > 1).any():
        step = np.where(long & (size < 2 * size[long].min()), 2, 1)
        yield triple(step)
        shape, size = -(-shape // step), size * step
        if (shape <= chunks).all():
            return
