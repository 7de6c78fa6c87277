"""N5. Its metadata list the fastest axis first, so every list here is reversed on its way in and out."""

import contextlib
import re
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.volumes import Format, Source, VolumeName, metadata
from volnet.volumes.formats.chunks import Cell, Chunks, numbers_in
from volnet.volumes.formats.store import Node, Store, find_volume
from volnet.volumes.formats.store_writer import StoreWriter
from volnet.volumes.metadata import axis_letters, bigdataviewer_scale, lengths, shared_attrs, stored_axes
from volnet.volumes.options import DTYPES, ReadOptions

ATTRIBUTES = "attributes.json"
GZIP = {"type": "gzip", "level": 1}
VERSION = {"n5": "2.5.1"}


def node_at(store: Store) -> Node | None:
    attrs = store.json(ATTRIBUTES)
    return None if attrs is None else Node([ATTRIBUTES], attrs, is_array="dimensions" in attrs)


def _attrs(store: Store) -> dict[str, Any]:
    return store.json(ATTRIBUTES) or {}


def _is_array(store: Store) -> bool:
    return "dimensions" in _attrs(store)


def read(name: VolumeName, options: ReadOptions) -> Source:
    store = find_volume(name, lambda store: _is_array(store) or _is_array(store / "s0"))
    if not _is_array(store):
        store /= "s0"
    if (own := _attrs(store)).get("isLabelMultiset"):
        raise InputError(f"{name} holds Paintera's label multisets. Export the labels from Paintera first.")
    attrs, factors, folders = own, own.get("downsamplingFactors", 1), []
    if level := re.search(r"[/\\]s([0-9]+)$", store.location):  # the groups above may state the geometry
        groups, shared = [group for group, _ in store.ancestors(2)], {}
        with contextlib.suppress(InputError, OSError):  # access may end at the array
            shared = _attrs(groups[0])
            if re.search(r"[/\\](c|timepoint)[0-9]+$", groups[0].location):  # of n5-viewer or BigDataViewer
                shared = _attrs(groups[1]) | shared
        attrs, folders = shared | own, [groups[0] / f"s{index}" for index in range(12)]
        if "downsamplingFactors" not in own:
            listed = dict(enumerate(shared.get("downsamplingFactors") or shared.get("scales") or [1]))
            factors = listed.get(int(level[1]), 1 if "pixelResolution" in own else None)
    source = _open(store).source(name, attrs, map(_open, filter(_is_array, folders)))
    if "scale" in attrs.get("transform", {}):
        _apply_cosem(source, attrs["transform"])
    else:
        _apply_resolution(source, attrs, 1 if "resolution" in own else factors)
    if view := re.search(r"(.*)[/\\]setup([0-9]+)[/\\]timepoint[0-9]+[/\\]s[0-9]+$", store.location):
        # BigDataViewer's resolution is in the unit that only its XML file states.
        size = None if store.remote else bigdataviewer_scale(Path(view[1]), int(view[2]), factors)
        source.scale = size or (source.scale if "units" in attrs or "unit" in attrs else None)
    metadata.apply_imagej(source, attrs)
    return source


def _open(store: Store) -> Chunks:
    def keys(cell: Cell) -> list[str]:
        return ["/".join(map(str, cell[::-1])) + ending for ending in ("", ".gz")]

    return Chunks(store.open("n5", open=True).T, store, keys, lambda key: numbers_in(key)[::-1])


def _apply_cosem(source: Source, transform: dict[str, Any]) -> None:
    """It lists z first, and places centres as OME does. Its "order" is "ordering" to some of its writers."""
    order = slice(None, None, -1 if transform.get("order", transform.get("ordering")) == "F" else 1)
    units, shift = transform.get("units", "nm"), transform.get("translate", ())
    scale, origin = lengths(transform["scale"], units), lengths(shift, units) if any(shift) else None
    source.axes = axis_letters(transform.get("axes", [])[order], len(source.shape))
    source.scale, source.origin = scale and scale[order], origin and origin[order]
    source.ome_origin = scale and [(size or 0) / 2 for size in scale[order]]


def _apply_resolution(source: Source, attrs: dict[str, Any], factors: Any) -> None:
    """Take the axes and geometry as Neuroglancer, funlib or n5-viewer state them."""
    sizes = attrs.get("resolution", attrs.get("voxel_size"))
    units = attrs.get("units", attrs.get("unit", "nm"))
    if sizes is None and isinstance(viewer := attrs.get("pixelResolution"), dict):
        sizes, units = viewer["dimensions"], viewer.get("unit")
    elif sizes is None and viewer and min(viewer) >= 1:  # no unit is stated, and less would not be nm
        sizes = viewer
    scale = lengths(np.multiply(sizes, factors).tolist(), units) if sizes and factors else None
    origin = lengths(attrs["offset"], units) if isinstance(attrs.get("offset"), list) else None
    source.axes = axis_letters(attrs.get("axes", [])[::-1], len(source.shape))
    source.scale, source.origin = scale and scale[::-1], origin and origin[::-1]


class Writer(StoreWriter):
    title = "N5"
    dtypes = tuple(name for name in DTYPES if name != "float16")
    accepts = ("chunks", "compression")

    def group_files(self, group: Store) -> dict[str, Any]:
        return {ATTRIBUTES: VERSION if group == self.groups[0] else {}}

    def open_array(self, *, fresh: bool) -> Any:
        store, info, channel = Store(str(self.staged)), self.info, bool(self.info.channels)
        if not fresh:
            return store.open("n5", open=True).T
        attrs = {
            "dimensions": info.array_shape[::-1],
            "blockSize": [*self.chunks[::-1]] + [1] * channel,
            "dataType": info.dtype.name,
            "compression": {"type": "raw"} if self.options.compression == "none" else GZIP,
            "axes": list(stored_axes(info)[::-1]),
            "volnet": self.record(),
            **shared_attrs(info.attrs),
            **({} if self.groups else VERSION),
        }
        if info.voxel_size:
            attrs["resolution"] = [*info.voxel_size[::-1]] + [1] * channel
            attrs["units"] = ["nm"] * 3 + [""] * channel
            attrs["pixelResolution"] = {"dimensions": attrs["resolution"], "unit": "nm"}
        if info.offset:
            attrs["offset"] = [*info.offset[::-1]] + [0] * channel
        return store.open("n5", metadata=attrs, create=True).T


FORMAT = Format(
    "n5",
    read,
    Writer,
    suffixes=(".n5",),
    node_at=node_at,
    store_files=(ATTRIBUTES,),
    schemes=("n5",),
    has_groups=True,
)
