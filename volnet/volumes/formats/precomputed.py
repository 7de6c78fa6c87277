"""Neuroglancer's precomputed format: an `info` file, and a folder of chunks for each scale."""

import contextlib
import re
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import write_json
from volnet.geometry import Triple
from volnet.volumes import Format, ReadOptions, Source, VolumeInfo, VolumeName
from volnet.volumes.formats.chunks import UNPACK, Cell, Chunks
from volnet.volumes.formats.shards import doubled, shard_shapes
from volnet.volumes.formats.store import Node, Store, find_volume, tensorstore
from volnet.volumes.formats.store_writer import StoreWriter


def node_at(store: Store) -> Node | None:
    if "scales" not in (info := store.json("info") or {}):
        return None
    return Node(["info"], info, is_array=True, scales=[scale["key"] for scale in info["scales"]])


def _open(store: Store, scale: int) -> Any:
    """One scale as `(c, z, y, x)`, counted from 0."""
    array = store.open("neuroglancer_precomputed", scale_index=scale, open=True)
    return array[tensorstore().d[:].translate_to[0]].T


def scale_at(store: Store) -> tuple[Store, int] | None:
    """The volume of which a folder is one scale, and which."""
    for volume, key in store.ancestors(1):
        if (node := node_at(volume)) and key in node.scales:
            return volume, node.scales.index(key)
    return None


def is_scale(name: VolumeName) -> bool:
    with contextlib.suppress(InputError, OSError, LookupError, TypeError):  # another program's `info`
        return bool(scale_at(Store.named(name)))
    return False


def _chunks(volume: Store, index: int, scale: dict[str, Any]) -> Chunks:
    array, store = _open(volume, index), volume / scale["key"]
    if sharding := scale.get("sharding"):
        bits = sharding["shard_bits"]
        return Chunks(
            array,
            store,
            lambda cell: [f"{cell[0]:0{-(-bits // 4)}x}.shard"],
            lambda key: tuple(int(number, 16) for number in re.findall(r"^([0-9a-f]+)\.", key)),
            shards=1 << bits,
        )
    offset = scale.get("voxel_offset", (0, 0, 0))
    axes = list(zip(offset, scale["chunk_sizes"][0], scale["size"], strict=True))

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
        cell = [(int(at) - start) // step for at, (start, step, _) in zip(corner.groups(), axes, strict=True)]
        return 0, *cell[::-1]

    return Chunks(array, store, keys, cell_of, prefix=scale["key"] + "/")


def read(name: VolumeName, options: ReadOptions) -> Source:
    root = Store.named(name)
    store, named = (None if node_at(root) else scale_at(root)) or (find_volume(name, node_at), None)
    scales = (info := store.json("info") or {})["scales"]
    index = int(np.argmin([np.prod(scale["resolution"]) for scale in scales])) if named is None else named
    levels = (_chunks(store, *each) for each in enumerate(scales))
    source = _chunks(store, index, scales[index]).source(
        name, info if index == 0 else {}, levels, may_be_empty=False
    )
    source.axes, source.scale = "czyx", scales[index]["resolution"][::-1]
    if any(start := scales[index].get("voxel_offset", ())):
        source.origin = np.multiply(start[::-1], source.scale).tolist()
    if named is None:
        source.dataset = store.location.removeprefix(root.location)
    return source


class Writer(StoreWriter):
    title = "precomputed"
    dtypes = ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "float32")
    accepts = ("chunks",)

    def file_shapes(self, info: VolumeInfo, block: Triple | None) -> list[Triple]:
        shards = shard_shapes(info, super().file_shapes(info, None)[0], block)[1:]
        return super().file_shapes(info, block) + shards

    @property
    def files_hold_channels(self) -> bool:
        return True

    @property
    def _doublings(self) -> list[Triple]:
        """From the chunks that a shard would have, to the whole volume. A chunk's id has a bit for each."""
        return list(doubled(self.info.shape, super().file_shapes(self.info, None)[0]))

    @property
    def is_sharded(self) -> bool:
        return self.chunks in self._doublings[1:]

    def _sharding(self) -> dict[str, Any]:
        """Without a hash, the low bits of their ids make a box of the chunks in a shard."""
        bits = (shapes := self._doublings).index(self.chunks)
        sharding = {
            "@type": "neuroglancer_uint64_sharded_v1",
            "hash": "identity",
            "preshift_bits": min(bits, 6),
            "minishard_bits": max(bits - 6, 0),
            "shard_bits": len(shapes) - 1 - bits,
            "minishard_index_encoding": "raw",
            "data_encoding": "raw",
        }
        return {"chunk_sizes": [shapes[0][::-1]], "sharding": sharding}

    def open_array(self, *, fresh: bool) -> Any:
        if not (self.staged / "info").exists():  # later, other machines may be reading it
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
            **(self._sharding() if self.is_sharded else {}),
        }
        if labels and self.options.compression != "none":
            scale |= {"encoding": "compressed_segmentation", "compressed_segmentation_block_size": [8, 8, 8]}
        return {
            "@type": "neuroglancer_multiscale_volume",
            "type": "segmentation" if labels else "image",
            "data_type": info.dtype.name,
            "num_channels": info.channels or 1,
            "scales": [scale],
            "volnet": self.record(*unstated),
        }


FORMAT = Format(
    "precomputed",
    read,
    Writer,
    suffixes=(".precomputed",),
    detect=is_scale,
    node_at=node_at,
    store_files=("info",),
    schemes=("precomputed",),
)
