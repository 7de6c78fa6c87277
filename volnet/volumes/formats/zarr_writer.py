"""Writing OME-Zarr: 0.5 on Zarr 3, or 0.4 on Zarr 2. The output is a group, whose array `0` is the volume."""

import json
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import write_json
from volnet.geometry import Box, Triple, triple
from volnet.progress import Progress, Update
from volnet.volumes.cutting import chunks_within, pieces, samples
from volnet.volumes.formats.consolidated import consolidate
from volnet.volumes.formats.store import Store
from volnet.volumes.formats.store_writer import StoreWriter, wait
from volnet.volumes.formats.zarr import DRIVERS, node_at
from volnet.volumes.kinds import likely_kind
from volnet.volumes.metadata import make_record, shared_attrs, stored_axes
from volnet.volumes.pyramid import downsample, pyramid_steps
from volnet.volumes.volume import VolumeInfo


class Writer(StoreWriter):
    title = "Zarr"
    accepts = ("chunks", "compression", "pyramid", "zarr_format", "zarr_shards")

    @property
    def version(self) -> int:
        """A store cannot mix the two, so an existing one decides."""
        existing = next((node.version for group in self.groups if (node := node_at(group))), None)
        if existing and self.options.zarr_format not in (None, existing):
            raise InputError(f"{self.name} is in a Zarr {existing} store. Leave out --zarr-format.")
        return existing or self.options.zarr_format or 3

    def is_array(self, store: Store) -> bool:
        return bool((node := node_at(store)) and node.is_array)

    def publish(self, progress: Progress) -> None:
        super().publish(progress)
        for at, group in enumerate(self.groups):
            consolidate(group, self.groups[at + 1 :], self.store)

    def group_files(self, group: Store) -> dict[str, bytes]:
        if self.version == 2:
            return {".zgroup": json.dumps({"zarr_format": 2}).encode()}
        return {"zarr.json": json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {}}).encode()}

    def check(self, info: VolumeInfo) -> None:
        if self.options.zarr_shards and self.version == 2:
            raise InputError(f"{self.name}: Zarr 2 has no shards. Leave out --zarr-shards, or write Zarr 3.")

    def choose_chunks(self, info: VolumeInfo, block: Triple | None) -> Triple:
        """A shard is one file, and is written whole."""
        if not self.options.zarr_shards:
            return super().choose_chunks(info, block)
        return triple(map(min, self.options.zarr_shards, info.shape))

    def _chunks_of_level(self, info: VolumeInfo) -> tuple[list[int], list[int]]:
        """The shape of a file, and of the chunks in it."""
        inner = self.chunks
        if shards := self.options.zarr_shards:
            inner = self.options.chunks or chunks_within(self.info, shards)
        inner = triple(map(min, inner, info.shape))
        outer = -(-np.minimum(self.chunks, info.shape) // inner) * inner
        channel = [1] * bool(info.channels)
        return channel + outer.tolist(), channel + list(inner)

    def open_array(self, *, fresh: bool) -> Any:
        self._version = self.version
        return self._level(0, self.info)

    def _level(self, index: int, info: VolumeInfo) -> Any:
        chunks, inner = self._chunks_of_level(info)
        codec = {"auto": "zstd", "gzip": "gzip", "none": None}[self.options.compression]
        metadata: dict[str, Any] = {"shape": info.array_shape, "fill_value": info.dtype.type(0).item()}
        if self._version == 2:
            compressor = codec and {"id": codec, "level": 1}
            dtype = info.dtype.newbyteorder("<").str
            metadata |= {
                "chunks": chunks,
                "dtype": dtype,
                "compressor": compressor,
                "dimension_separator": "/",
            }
        else:
            codecs: list[Any] = [
                {"name": "bytes", "configuration": {"endian": "little"}},
                {"name": codec, "configuration": {"level": 1}},
            ][: 2 if codec else 1]
            if self.options.zarr_shards:
                within = {"chunk_shape": inner, "codecs": codecs}
                codecs = [{"name": "sharding_indexed", "configuration": within}]
            metadata |= {
                "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": chunks}},
                "data_type": info.dtype.name,
                "codecs": codecs,
                "dimension_names": list(stored_axes(info)),
            }
        store = Store(str(self.staged / str(index)))
        return store.open(DRIVERS[self._version], metadata=metadata, create=True, open=True)

    def finish(self, progress: Progress) -> None:
        factors, finer, info = [np.ones(3, int)], self.array, self.info
        labels = self.options.pyramid and likely_kind(info, map(self.read, samples(info))) in (
            "labels",
            "mask",
        )
        for index, step in enumerate(pyramid_steps(info, self.chunks) if self.options.pyramid else (), 1):
            whole, info = info.box, info.replace(shape=-(-np.array(info.shape) // step))
            coarser = self._level(index, info)
            # Each piece is read at up to eight times its size.
            boxes = pieces(info.replace(dtype=np.float64), self.chunks)
            for done, box in enumerate(boxes, 1):
                under = Box(triple(np.multiply(box.start, step)), triple(np.multiply(box.stop, step)))
                block = wait(finer[..., *under.intersect(whole).slices].read(), f"read {self.name}")
                wait(
                    coarser[..., *box.slices].write(downsample(block, step, labels=labels)),
                    f"write {self.name}",
                )
                progress(Update(f"Level {index}", done, len(boxes), "blocks"))
            factors.append(factors[-1] * step)
            finer = coarser
        self._write_group(factors)
        super().finish(progress)

    def _write_group(self, factors: list[np.ndarray]) -> None:
        info, channel = self.info, bool(self.info.channels)
        unit = {"unit": "nanometer"} if info.voxel_size else {}
        size = np.array(info.voxel_size or (1.0, 1.0, 1.0))
        levels = []
        for index, factor in enumerate(factors):
            centre = np.add(info.offset or 0, size * factor / 2) - (info.ome_origin or size / 2)
            steps = [
                {"type": "scale", "scale": [1.0] * channel + (size * factor).tolist()},
                {"type": "translation", "translation": [0.0] * channel + centre.tolist()},
            ]
            levels.append({"path": str(index), "coordinateTransformations": steps})
        axes = [{"name": "c", "type": "channel"}] * channel + [
            {"name": a, "type": "space", **unit} for a in "zyx"
        ]
        multiscale = {"name": self.path.stem, "axes": axes, "datasets": levels}
        attrs = {**shared_attrs(info.attrs), "volnet": make_record(info, self.fingerprint)}
        if self._version == 2:
            write_json(self.staged / ".zgroup", {"zarr_format": 2})
            write_json(self.staged / ".zattrs", {"multiscales": [{"version": "0.4", **multiscale}], **attrs})
        else:
            attrs["ome"] = {"version": "0.5", "multiscales": [multiscale]}
            write_json(
                self.staged / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": attrs}
            )
