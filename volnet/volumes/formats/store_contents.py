"""What in the folder of a Zarr, N5 or precomputed volume is that volume, and what is the user's besides."""

import contextlib
import re
from collections.abc import Iterable, Mapping
from typing import Any

from volnet.volumes.formats.store import Store
from volnet.volumes.metadata import SHARED_ATTRS

_CHUNK = re.compile(r"((c[./]?)?[0-9./]*|(-?\d+--?\d+_?){3}(\.\w{2,4})?|[0-9a-f]+\.shard)(\.__lock)?")
_LITTER = (".DS_Store", "Thumbs.db", ".zmetadata")
# What describes the voxels, and so means nothing once they are replaced.
_DESCRIPTIONS = {
    *SHARED_ATTRS,
    *("volnet", "ome", "multiscales", "_ARRAY_DIMENSIONS", "axis_names", "axes", "units", "voxel_size"),
    *("resolution", "offset", "pixelResolution", "transform", "downsamplingFactors", "version"),
    *("n5", "dimensions", "blockSize", "dataType", "compression"),
    *("@type", "type", "data_type", "num_channels", "scales"),
}


def _node(store: Store) -> tuple[list[str], dict[str, Any], list[str]]:
    """A folder's metadata files and attributes, and where its chunks lie: its levels, or "" for itself."""
    if (metadata := store.json("zarr.json")) is not None:
        files, attrs = ["zarr.json"], metadata.get("attributes") or {}
        is_array = metadata.get("node_type") == "array"
    elif (is_array := store.json(".zarray") is not None) or store.json(".zgroup") is not None:
        files, attrs = [".zarray", ".zgroup", ".zattrs"], store.json(".zattrs") or {}
    elif (metadata := store.json("attributes.json")) is not None:
        files, attrs, is_array = ["attributes.json"], metadata, "dimensions" in metadata
    elif "scales" in (metadata := store.json("info") or {}):
        return ["info"], metadata, [scale["key"] for scale in metadata["scales"]]
    else:
        return [], {}, []
    levels = [""] if is_array else []
    with contextlib.suppress(LookupError, TypeError):  # no image, or none that can be understood
        attrs = {**attrs, **attrs.get("ome", {})}
        levels = levels or [level["path"] for level in attrs["multiscales"][0]["datasets"]]
    return files, attrs, levels


def levels_of(store: Store) -> list[str]:
    return [level for level in _node(store)[2] if level]


def level_of(group: Store, path: str) -> str | None:
    """The level of the image `group` that `path` is, or lies in."""
    return next((level for level in levels_of(group) if f"{path}/".startswith(f"{level}/")), None)


def _foreign_attribute(attrs: Mapping[str, Any], describes: set[str]) -> str | None:
    others = attrs.keys() - describes
    return f'the attribute "{min(others)}"' if others else None


def first_foreign(store: Store, keys: Iterable[str]) -> str | None:
    """A file among `keys`, or an attribute, that is no part of a volume in `store`."""
    files, attrs, levels = _node(store)
    own = {*files}
    found = _foreign_attribute(attrs, _DESCRIPTIONS if levels else {"n5"})
    for level in filter(None, levels):
        files, attrs, _ = _node(store / level)
        own |= {f"{level}/{file}" for file in files}
        found = found or _foreign_attribute(attrs, _DESCRIPTIONS)
    folders = [f"{level}/".lstrip("/") for level in levels]
    for key in keys:
        is_chunk = any(key.startswith(each) and _CHUNK.fullmatch(key, len(each)) for each in folders)
        if not (is_chunk or key in own or key.endswith(_LITTER)):
            return key
    return found
