"""Neuroglancer's precomputed format: an `info` file, and a folder of chunks for each scale."""

import re
from typing import Any

import numpy as np

from volnet.files.atomic import write_json
from volnet.volumes.formats.chunks import UNPACK, Cell, Chunks, source_of
from volnet.volumes.formats.store import Store, only_volume, tensorstore
from volnet.volumes.formats.store_writer import StoreWriter
from volnet.volumes.metadata import make_record, read_record
from volnet.volumes.names import VolumeName
from volnet.volumes.options import ReadOptions
from volnet.volumes.source import Source


def _is_volume(store: Store) -> bool:
    return "scales" in (store.json("info") or {})


def _open(store: Store, scale: int) -> Any:
    """One scale as `(c, z, y, x)`, counted from 0."""
    array = store.open("neuroglancer_precomputed", scale_index=scale, open=True)
    return array[tensorstore().d[:].translate_to[0]].T


def scale_at(store: Store) -> tuple[Store, int] | None:
    """The volume of which a folder is one scale, and which."""
    for volume, key in store.ancestors(1):
        if key in (keys := [scale["key"] for scale in (volume.json("info") or {}).get("scales", ())]):
            return volume, keys.index(key)
    return None


def _chunks(volume: Store, scale: dict[str, Any]) -> Chunks:
    store = volume / scale["key"]
    if sharding := scale.get("sharding"):
        bits = sharding["shard_bits"]
        return Chunks(
            store,
            (1 << bits,),
            lambda cell: [f"{cell[0]:0{-(-bits // 4)}x}.shard"],
            lambda key: tuple(int(number, 16) for number in re.findall(r"^([0-9a-f]+)\.", key)),
        )
    axes = list(
        zip(scale.get("voxel_offset", (0, 0, 0)), scale["chunk_sizes"][0], scale["size"], strict=True)
    )

    def keys(cell: Cell) -> list[str]:
        key = "_".join(
            f"{start + at * step}-{start + min((at + 1) * step, size)}"
            for at, (start, step, size) in zip(cell[:0:-1], axes, strict=True)
        )
        return [key + ending for ending in ("", *UNPACK)]

    def cell_of(key: str) -> Cell:
        corner = re.search("(-?[0-9]+)--?[0-9]+_(-?[0-9]+)--?[0-9]+_(-?[0-9]+)-", key)
        if not corner:
            return ()
        return 0, *[(int(at) - a) // step for at, (a, step, _) in zip(corner.groups(), axes, strict=True)][
            ::-1
        ]

    return Chunks(store, (1, *(-(-size // step) for _, step, size in axes[::-1])), keys, cell_of)


def read(name: VolumeName, options: ReadOptions) -> Source:
    store = root = Store.named(name)
    index = None
    if not _is_volume(store):
        store, index = scale_at(store) or (only_volume(name, _is_volume), None)
    info = store.json("info") or {}
    scales, inside = info["scales"], store.location.removeprefix(root.location) if index is None else ""
    if index is None:
        index = int(np.argmin([np.prod(scale["resolution"]) for scale in scales]))
    scale = scales[index]
    size, start = scale["resolution"][::-1], scale.get("voxel_offset", [0, 0, 0])[::-1]
    others = [_chunks(store, each) for each in scales if each is not scale]
    return source_of(
        name,
        _open(store, index),
        _chunks(store, scale),
        other_levels=lambda: [each.store.location for each in others if each.any_stored(name)],
        may_be_empty=False,
        prefix=scale["key"] + "/",
        axes="czyx",
        scale=size,
        origin=np.multiply(start, size).tolist() if any(start) else None,
        record=read_record(info.get("volnet") if index == 0 else None, name),
        dataset=inside,
    )


class Writer(StoreWriter):
    title = "precomputed"
    dtypes = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "float32")
    accepts = ("chunks",)

    def is_array(self, store: Store) -> bool:
        return _is_volume(store)

    def own_entries(self) -> set[str] | None:
        return {scale["key"].split("/")[0] for scale in (self.store.json("info") or {}).get("scales", ())}

    def open_array(self, *, fresh: bool) -> Any:
        if fresh:  # later, other machines may be reading it
            write_json(self.staged / "info", self._description())
        array = _open(Store(str(self.staged)), 0)
        return array if self.info.channels else array[0]

    def _description(self) -> dict[str, Any]:
        info = self.info
        size = info.voxel_size or (1.0, 1.0, 1.0)
        start = np.round(np.divide(info.offset or (0, 0, 0), size)).astype(int)
        # The format must state a voxel size, and can only start on a whole voxel.
        moved = tuple(start * size) != (info.offset or (0, 0, 0))
        unstated = ["voxel_size"] * (not info.voxel_size) + ["offset"] * moved
        labels = info.dtype.name in ("uint32", "uint64") and not info.channels
        scale = {
            "key": "_".join(f"{length:g}" for length in size[::-1]),
            "size": info.shape[::-1],
            "resolution": size[::-1],
            "voxel_offset": start[::-1].tolist(),
            "chunk_sizes": [self.chunks[::-1]],
            "encoding": "raw",
        }
        if labels and self.options.compression != "none":
            scale |= {"encoding": "compressed_segmentation", "compressed_segmentation_block_size": [8, 8, 8]}
        return {
            "@type": "neuroglancer_multiscale_volume",
            "type": "segmentation" if labels else "image",
            "data_type": info.dtype.name,
            "num_channels": info.channels or 1,
            "scales": [scale],
            "volnet": make_record(info, self.fingerprint, *unstated),
        }
