"""Reading Zarr 2 and 3: OME-Zarr 0.4 and 0.5, and plain arrays with funlib's or xarray's attributes."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.volumes.formats.chunks import Chunks, grid_of, source_of
from volnet.volumes.formats.store import Store, only_volume
from volnet.volumes.metadata import (
    axis_letters,
    imagej_layout,
    nanometres,
    read_record,
    shared_attrs,
    stated_geometry,
)
from volnet.volumes.names import VolumeName
from volnet.volumes.options import ReadOptions
from volnet.volumes.source import Source

DRIVERS = {2: "zarr", 3: "zarr3"}


@dataclass(frozen=True)
class Node:
    version: int
    is_array: bool
    attrs: dict[str, Any]
    metadata: dict[str, Any]

    @property
    def multiscale(self) -> dict[str, Any] | None:
        found = self.attrs.get("ome", self.attrs).get("multiscales")
        return found[0] if found and not self.is_array else None


def node_at(store: Store) -> Node | None:
    if (metadata := store.json("zarr.json")) is not None:
        return Node(3, metadata.get("node_type") == "array", metadata.get("attributes") or {}, metadata)
    if (metadata := store.json(".zarray")) is not None or store.json(".zgroup") is not None:
        return Node(2, metadata is not None, store.json(".zattrs") or {}, metadata or {})
    return None


def _is_volume(store: Store) -> bool:
    return bool((node := node_at(store)) and (node.is_array or node.multiscale))


def read(name: VolumeName, options: ReadOptions) -> Source:
    store = root = Store.named(name)
    if not _is_volume(store):
        store = only_volume(name, _is_volume)
    node = node_at(store)
    assert node
    group, image, level = store, node, 0
    if multiscale := node.multiscale:  # its levels are listed from the finest down
        store /= multiscale["datasets"][0]["path"]
        if not (node := node_at(store)) or not node.is_array:
            raise InputError(
                f"{name} lacks its finest level, {store.location}. Copy it again, hidden files too."
            )
    else:
        group, image, level = _image_above(store) or (store, node, 0)
    array, chunks = _open(store, node)
    attrs = image.attrs | node.attrs
    record = read_record(attrs.get("volnet"), name)
    names = attrs.get("axis_names") or attrs.get("_ARRAY_DIMENSIONS") or array.domain.labels
    layout = dict[str, Any](zip(("scale", "origin"), stated_geometry(attrs), strict=True))
    layout |= {"axes": axis_letters(names, array.rank)} | imagej_layout(attrs, array.shape)
    if image.multiscale:
        layout["axes"] = _ome_axes(image.multiscale, array.rank) or layout["axes"]
        layout |= _ome_geometry(image.multiscale, level, array.rank, record)

    def other_levels() -> list[str]:
        levels = [group / each["path"] for each in (image.multiscale or {}).get("datasets", ())]
        arrays = [(each, node) for each in levels if each != store and (node := node_at(each))]
        return [each.location for each, node in arrays if _open(each, node)[1].any_stored(name)]

    return source_of(
        name,
        array,
        chunks,
        other_levels=other_levels,
        attrs=shared_attrs(attrs),
        record=record,
        dataset=store.location.removeprefix(root.location),
        **layout,
    )


def _open(store: Store, node: Node) -> tuple[Any, Chunks]:
    stated, spec = node.metadata, {}
    if "checksum" in (codec := stated.get("compressor") or {}):  # zstd finds that in the stream itself
        codec = {key: value for key, value in codec.items() if key != "checksum"}
        spec = {"metadata": stated | {"compressor": codec}, "assume_metadata": True}
    array = store.open(DRIVERS[node.version], open=True, **spec)
    encoding = stated.get("chunk_key_encoding") or {"name": "v2"}
    start = ["c"] * (encoding["name"] == "default")
    separator = encoding.get("configuration", {}).get("separator") or stated.get("dimension_separator")
    separator = separator or ("/" if start else ".")
    # Before zarr-python 2.8, nothing stated that a store's chunks were nested.
    forms = ((separator, ""), ("/" if separator == "." else ".", ""), (separator, ".gz"))
    return array, Chunks(
        store, grid_of(array), lambda cell: [by.join([*start, *map(str, cell)]) + end for by, end in forms]
    )


def _image_above(store: Store) -> tuple[Store, Node, int] | None:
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
            return group, node, paths.index(path)
    return None


def _ome_axes(multiscale: dict[str, Any], rank: int) -> str | None:
    # Before 0.3 there were always five axes, and 0.3 gave only their names.
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]
    return axis_letters(
        [a["type"] if a.get("type") in ("channel", "time") else a["name"] for a in axes], rank
    )


def _ome_geometry(
    multiscale: dict[str, Any], level: int, rank: int, record: dict[str, Any]
) -> dict[str, Any]:
    """A level's `scale`, `origin` and `ome_origin` for each axis, as far as they are stated."""

    def transform(index: int) -> tuple[np.ndarray, np.ndarray]:
        scale, shift = np.ones(rank), np.zeros(rank)
        for owner in (multiscale["datasets"][index], multiscale):
            for step in owner.get("coordinateTransformations") or ():
                scale = scale * step.get("scale", 1)
                shift = shift * step.get("scale", 1) + step.get("translation", 0)
        return scale, shift

    (scale, shift), (finest_scale, finest_shift) = transform(level), transform(0)
    # OME places a voxel's centre, and volnet its corner. The finest level's offset is its translation, and so
    # OME's 0 lies half a voxel further on than volnet's:
    #   level 0  | 0 | 1 | 2 | 3 |     translation 0
    #   level 1  |   0   |   1   |     translation 0.5, and the same corner
    #            0 ^ ome_origin
    units = [axis.get("unit") if isinstance(axis, dict) else None for axis in multiscale.get("axes", ())]
    sizes = list(map(nanometres, scale, units))
    origin = (scale if np.array_equal(shift, finest_shift) and not record else finest_scale) / 2
    if record.get("ome_origin"):
        origin[-3:] = record["ome_origin"]
    corner = shift - (scale / 2 - origin)
    corner[np.abs(corner) < 1e-9 * np.abs(scale)] = 0
    if not any(sizes):
        return {"scale": None, "origin": (corner / scale).tolist()} if corner.any() else {}
    steps = [
        step
        for each in (multiscale, *multiscale["datasets"])
        for step in each.get("coordinateTransformations") or ()
    ]
    placed = not record and any("translation" in step for step in steps)
    in_nm = [
        nanometres(at, unit) if size else at / step
        for at, unit, size, step in zip(corner, units, sizes, scale, strict=True)
    ]
    return {
        "scale": sizes,
        "origin": in_nm if corner.any() else None,
        "ome_origin": list(map(nanometres, origin, units)) if placed else None,
    }
