"""N5. Its metadata list the fastest axis first, so every list here is reversed on its way in and out."""

import json
from typing import Any

import numpy as np

from volnet.volumes.formats.store import Store, only_volume, source_of
from volnet.volumes.formats.store_writer import StoreWriter
from volnet.volumes.metadata import axis_letters, lengths, make_record, read_record, shared_attrs, stored_axes
from volnet.volumes.names import VolumeName
from volnet.volumes.options import DTYPES, ReadOptions
from volnet.volumes.source import Source

ATTRIBUTES = "attributes.json"
VERSION = {"n5": "2.5.1"}


def _is_array(store: Store) -> bool:
    return "dimensions" in (store.json(ATTRIBUTES) or {})


def _is_volume(store: Store) -> bool:
    return _is_array(store) or _is_array(store / "s0")


def read(name: VolumeName, options: ReadOptions) -> Source:
    store = root = Store.named(name)
    if not _is_volume(store):
        store = only_volume(name, _is_volume)
    if not _is_array(store):
        store /= "s0"
    attrs = own = store.json(ATTRIBUTES) or {}
    factors = own.get("downsamplingFactors", 1)
    for group, level in store.ancestors(1):
        if level[:1] == "s" and level[1:].isdigit():  # of a pyramid, whose group may state the geometry
            shared = group.json(ATTRIBUTES) or {}
            attrs = shared | own
            if listed := shared.get("downsamplingFactors") or shared.get("scales"):
                factors = listed[int(level[1:])]
    array = store.open("n5", open=True).T
    scale, origin = _geometry(attrs, 1 if "resolution" in own else factors)
    names = (
        attrs["transform"].get("axes")
        if "scale" in attrs.get("transform", ())
        else attrs.get("axes", [])[::-1]
    )
    return source_of(
        store,
        array,
        axes=axis_letters(names, array.rank),
        scale=scale,
        origin=origin,
        attrs=shared_attrs(attrs),
        record=read_record(attrs.get("volnet"), name),
        dataset=store.location.removeprefix(root.location),
    )


def _geometry(attrs: dict[str, Any], factors: Any) -> tuple[Any, Any]:
    """The voxel size and offset, z first, as COSEM, Neuroglancer, funlib or n5-viewer state them."""
    if "scale" in (cosem := attrs.get("transform", {})):  # the one convention that lists z first
        units = cosem.get("units", "nm")
        shift = cosem.get("translate", ())
        return lengths(cosem["scale"], units), lengths(shift, units) if any(shift) else None
    sizes, units = attrs.get("resolution", attrs.get("voxel_size")), attrs.get("units", "nm")
    if sizes is None and (viewer := attrs.get("pixelResolution")):
        sizes, units = (
            (viewer["dimensions"], viewer.get("unit")) if isinstance(viewer, dict) else (viewer, "nm")
        )
    scale = lengths(sizes and np.multiply(sizes, factors).tolist(), units)
    origin = lengths(attrs["offset"], units) if isinstance(attrs.get("offset"), list) else None
    return scale and scale[::-1], origin and origin[::-1]


class Writer(StoreWriter):
    title = "N5"
    dtypes = tuple(name for name in DTYPES if name != "float16")
    accepts = ("chunks", "compression")

    def is_array(self, store: Store) -> bool:
        return _is_array(store)

    def group_files(self, group: Store) -> dict[str, bytes]:
        return {ATTRIBUTES: json.dumps(VERSION if group == self.groups[0] else {}).encode()}

    def open_array(self, *, fresh: bool) -> Any:
        store, info, channel = Store(str(self.staged)), self.info, bool(self.info.channels)
        if not fresh:
            return store.open("n5", open=True).T
        metadata = {
            "dimensions": info.array_shape[::-1],
            "blockSize": [*self.chunks[::-1]] + [1] * channel,
            "dataType": info.dtype.name,
            "compression": {"type": "raw"}
            if self.options.compression == "none"
            else {"type": "gzip", "level": 1},
            "axes": list(stored_axes(info)[::-1]),
            "volnet": make_record(info, self.fingerprint),
            **shared_attrs(info.attrs),
            **({} if self.groups else VERSION),
        }
        if info.voxel_size:
            metadata["resolution"] = [*info.voxel_size[::-1]] + [1] * channel
            metadata["units"] = ["nm"] * 3 + [""] * channel
            metadata["pixelResolution"] = {"dimensions": metadata["resolution"], "unit": "nm"}
        if info.offset:
            metadata["offset"] = [*info.offset[::-1]] + [0] * channel
        return store.open("n5", metadata=metadata, create=True).T
