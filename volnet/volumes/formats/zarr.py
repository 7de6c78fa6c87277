"""Reading Zarr 2 and 3: OME-Zarr 0.4 and 0.5, and plain arrays with funlib's or xarray's attributes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.volumes.formats.store import Store, only_volume, source_of
from volnet.volumes.metadata import axis_letters, nanometres, read_record, shared_attrs, stated_geometry
from volnet.volumes.names import VolumeName
from volnet.volumes.options import ReadOptions
from volnet.volumes.source import Source

DRIVERS = {2: "zarr", 3: "zarr3"}


@dataclass(frozen=True)
class Node:
    version: int
    is_array: bool
    attrs: dict[str, Any]

    @property
    def multiscale(self) -> dict[str, Any] | None:
        found = self.attrs.get("ome", self.attrs).get("multiscales")
        return found[0] if found and not self.is_array else None


def node_at(store: Store) -> Node | None:
    if (metadata := store.json("zarr.json")) is not None:
        return Node(3, metadata.get("node_type") == "array", metadata.get("attributes") or {})
    if (is_array := store.json(".zarray") is not None) or store.json(".zgroup") is not None:
        return Node(2, is_array, store.json(".zattrs") or {})
    return None


def _is_volume(store: Store) -> bool:
    return bool((node := node_at(store)) and (node.is_array or node.multiscale))


def read(name: VolumeName, options: ReadOptions) -> Source:
    store = root = Store.named(name)
    if not _is_volume(store):
        store = only_volume(name, _is_volume)
    node = node_at(store)
    assert node
    image, level = node, 0
    if multiscale := node.multiscale:  # its levels are listed from the finest down
        store /= multiscale["datasets"][0]["path"]
        if not (node := node_at(store)) or not node.is_array:
            raise InputError(
                f"{name} lacks its finest level, {store.location}. Copy it again, hidden files too."
            )
    else:
        image, level = _image_above(store) or (node, 0)
    array = store.open(DRIVERS[node.version], open=True)
    attrs = image.attrs | node.attrs
    names = attrs.get("axis_names") or attrs.get("_ARRAY_DIMENSIONS") or array.domain.labels
    axes = axis_letters(names, array.rank)
    scale, origin = stated_geometry(attrs)
    if image.multiscale:
        axes = _ome_axes(image.multiscale, array.rank) or axes
        if (geometry := _ome_geometry(image.multiscale, level, array.rank)) != (None, None):
            scale, origin = geometry
    record = read_record(attrs.get("volnet"), name)
    inside = store.location.removeprefix(root.location)
    return source_of(
        store,
        array,
        axes=axes,
        scale=scale,
        origin=origin,
        attrs=shared_attrs(attrs),
        record=record,
        dataset=inside,
    )


def _image_above(store: Store) -> tuple[Node, int] | None:
    """The OME image of which an array is a level, and which level."""
    for group, path in store.ancestors(2):
        try:
            node = node_at(group)
        except (InputError, OSError):  # access may end at the array
            return None
        if (
            node
            and node.multiscale
            and path in (paths := [level["path"] for level in node.multiscale["datasets"]])
        ):
            return node, paths.index(path)
    return None


def _ome_axes(multiscale: dict[str, Any], rank: int) -> str | None:
    # Before 0.3 there were always five axes, and 0.3 gave only their names.
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]
    return axis_letters(
        [a["type"] if a.get("type") in ("channel", "time") else a["name"] for a in axes], rank
    )


def _ome_geometry(multiscale: dict[str, Any], level: int, rank: int) -> tuple[Any, Any]:
    """A level's voxel size and offset for each axis, in nm."""

    def transform(index: int) -> tuple[np.ndarray, np.ndarray]:
        scale, shift = np.ones(rank), np.zeros(rank)
        for owner in (multiscale["datasets"][index], multiscale):
            for step in owner.get("coordinateTransformations") or ():
                scale = scale * step.get("scale", 1)
                shift = shift * step.get("scale", 1) + step.get("translation", 0)
        return scale, shift

    (scale, shift), (finest_scale, finest_shift) = transform(level), transform(0)
    # OME places a voxel's centre, and volnet its corner, with the finest level's the same in both:
    #   level 0  | 0 | 1 | 2 | 3 |     translation 0
    #   level 1  |   0   |   1   |     translation 0.5, and the same corner
    if not np.array_equal(shift, finest_shift):
        shift = shift - (scale - finest_scale) / 2
    units = [axis.get("unit") if isinstance(axis, dict) else None for axis in multiscale.get("axes", ())]
    if any(sizes := list(map(nanometres, scale, units))):
        return sizes, list(map(nanometres, shift, units)) if shift.any() else None
    return None, (shift / scale).tolist() if shift.any() else None
