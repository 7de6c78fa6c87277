"""Neuroglancer's precomputed format: an `info` file, and a folder of chunks for each scale."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import write_json
from volnet.volumes.formats.store import Store, only_volume, source_of, tensorstore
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


def read(name: VolumeName, options: ReadOptions) -> Source:
    store = root = Store.named(name)
    if not _is_volume(store):
        store = only_volume(name, _is_volume)
    info = store.json("info") or {}
    index = int(np.argmin([np.prod(scale["resolution"]) for scale in info["scales"]]))
    scale = info["scales"][index]
    # CloudVolume compresses local chunks under other names, which would all seem missing, and so read as 0.
    chunks = () if store.remote else itertools.islice(Path(store.location, scale["key"]).glob("*"), 16)
    if packed := next(
        (path for path in chunks if path.suffix in (".gz", ".br", ".zstd", ".xz", ".bz2")), None
    ):
        raise InputError(
            f"{name} has compressed chunk files, such as {packed.name}. Unpack them first, as gunzip -r does."
        )
    size, start = scale["resolution"][::-1], scale.get("voxel_offset", [0, 0, 0])[::-1]
    return source_of(
        store / scale["key"],
        _open(store, index),
        axes="czyx",
        scale=size,
        origin=np.multiply(start, size).tolist() if any(start) else None,
        record=read_record(info.get("volnet"), name),
        dataset=store.location.removeprefix(root.location),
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
