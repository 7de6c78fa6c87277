"""Zarr 2 and 3: OME-Zarr 0.4 and 0.5, and to read only, arrays with funlib's or xarray's attributes."""

import functools
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import write_json
from volnet.geometry import Box, Triple, triple
from volnet.progress import Progress, Update
from volnet.volumes import Format, ReadOptions, Source, VolumeInfo, VolumeName
from volnet.volumes.cutting import chunks_in, chunks_within, cut, piece_shape, pieces, read_samples
from volnet.volumes.formats.chunks import Chunks
from volnet.volumes.formats.ome_zarr import apply_multiscale, multiscale_of, pyramid_steps
from volnet.volumes.formats.shards import shard_shapes
from volnet.volumes.formats.store import Node, Store, find_volume, tensorstore, wait
from volnet.volumes.formats.store_writer import StoreWriter
from volnet.volumes.kinds import likely_kind
from volnet.volumes.metadata import apply_imagej, apply_usual, shared_attrs

DRIVERS = {2: "zarr", 3: "zarr3"}
GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}
GROUP_2 = {"zarr_format": 2}
NO_MEMBERS = {"kind": "inline", "must_understand": False, "metadata": {}}
VERSION_2_FILES = (".zgroup", ".zarray", ".zattrs")


def node_at(store: Store) -> Node | None:
    if (metadata := store.json("zarr.json")) is not None:
        is_array = metadata.get("node_type") == "array"
        return Node(["zarr.json"], metadata.get("attributes") or {}, is_array, metadata)
    if (metadata := store.json(".zarray")) is not None or store.json(".zgroup") is not None:
        return Node(VERSION_2_FILES, store.json(".zattrs") or {}, metadata is not None, metadata or {})
    return None


def _version(node: Node) -> int:
    return 2 if node.files == VERSION_2_FILES else 3


def _is_volume(store: Store) -> bool:
    return bool((node := node_at(store)) and (node.is_array or node.multiscale))


def read(name: VolumeName, options: ReadOptions) -> Source:
    node = node_at(store := find_volume(name, _is_volume))
    assert node
    group, image, level = (node.is_array and _image_above(store)) or (store, node, 0)
    if multiscale := node.multiscale:  # its levels are listed from the finest down
        store /= multiscale["datasets"][0]["path"]
        if not (node := node_at(store)) or not node.is_array:
            raise InputError(
                f"{name} lacks its finest level, {store.location}. Copy it again, hidden files too."
            )
    chunks, attrs = _open(store, node), image.attrs | node.attrs
    if level and isinstance(attrs.get("volnet"), dict):  # a coarse level of sparse labels may well be empty
        attrs["volnet"].pop("chunk_files", None)
    levels = (_open(group / path, found) for path in image.levels if (found := node_at(group / path)))
    source = chunks.source(name, attrs, levels)
    apply_usual(source, attrs, attrs.get("_ARRAY_DIMENSIONS") or chunks.array.domain.labels)
    apply_imagej(source, attrs)
    if image.multiscale:
        apply_multiscale(source, image.multiscale, level)
    return source


def _open(store: Store, node: Node) -> Chunks:
    stated, spec = node.metadata, {}
    if "checksum" in (codec := stated.get("compressor") or {}):  # zstd finds that in the stream itself
        codec = {key: value for key, value in codec.items() if key != "checksum"}
        spec = {"metadata": stated | {"compressor": codec}, "assume_metadata": True}
    array = store.open(DRIVERS[_version(node)], open=True, **spec)
    encoding = stated.get("chunk_key_encoding") or {"name": "v2"}
    start = ["c"] * (encoding["name"] == "default")
    separator = encoding.get("configuration", {}).get("separator") or stated.get("dimension_separator")
    separator = separator or ("/" if start else ".")
    # Before zarr-python 2.8, nothing stated that a store's chunks were nested.
    forms = ((separator, ""), ("/" if separator == "." else ".", ""), (separator, ".gz"))
    return Chunks(array, store, lambda cell: [by.join([*start, *map(str, cell)]) + end for by, end in forms])


def _image_above(store: Store) -> tuple[Store, Node, int] | None:
    """The OME image of which an array is a level, and which level."""
    for group, path in store.ancestors(2):
        try:
            node = node_at(group)
        except (InputError, OSError):  # access may end at the array
            return None
        if node and path in node.levels:
            return group, node, node.levels.index(path)
    return None


def _consolidate(group: Store, between: Sequence[Store], image: Store) -> None:
    """Enter a new `image` and the groups `between`, if `group` keeps a copy of the metadata below it."""
    levels = found.levels if (found := node_at(image)) else ()
    paths = [node.relative_to(group) for node in (*between, image, *(image / level for level in levels))]
    if (whole := group.json(key := "zarr.json")) and whole.get("consolidated_metadata"):
        entries = whole["consolidated_metadata"]["metadata"]
        new = {path: (group / path).json(key) or {} for path in paths}
        for metadata in new.values():
            if metadata.get("node_type") == "group":  # its members are listed at the top
                metadata["consolidated_metadata"] = NO_MEMBERS
    elif whole := group.json(key := ".zmetadata"):
        entries = whole["metadata"]
        files = [f"{path}/{file}" for path in paths for file in VERSION_2_FILES]
        new = {file: content for file in files if (content := group.json(file))}
    else:
        return
    for old in [path for path in entries if path.startswith(f"{image.relative_to(group)}/")]:
        del entries[old]
    entries.update(new)
    wait(group.keys().write(key, json.dumps(whole, indent=2).encode()), f"write {group.location}/{key}")


class Writer(StoreWriter):
    """Writes an OME-Zarr group, whose array `0` is the volume."""

    title = "Zarr"
    accepts = ("chunks", "compression", "pyramid", "zarr_format", "zarr_shards")
    holds_time = True

    @property
    def version(self) -> int:
        """A store cannot mix the two, so an existing one decides."""
        existing = next((_version(node) for group in self.groups if (node := node_at(group))), None)
        if existing and self.options.zarr_format not in (None, existing):
            raise InputError(f"{self.name} is in a Zarr {existing} store. Leave out --zarr-format.")
        return existing or self.options.zarr_format or 3

    def publish(self, progress: Progress) -> None:
        super().publish(progress)
        for at, group in enumerate(self.groups):
            _consolidate(group, self.groups[at + 1 :], self.store)

    def group_files(self, group: Store) -> dict[str, Any]:
        return {".zgroup": GROUP_2} if self.version == 2 else {"zarr.json": GROUP}

    def check(self, info: VolumeInfo) -> None:
        if self.options.zarr_shards and self.version == 2:
            raise InputError(f"{self.name}: Zarr 2 has no shards. Leave out --zarr-shards, or write Zarr 3.")

    def file_shapes(self, info: VolumeInfo, block: Triple | None) -> list[Triple]:
        """A shard is one file, and is written whole."""
        if self.options.zarr_shards:
            return [triple(map(min, self.options.zarr_shards, info.frame.shape))]
        chunks = super().file_shapes(info.frame, block)
        return chunks if self.version == 2 else shard_shapes(info.frame, chunks[0], block, any_multiple=True)

    @property
    def read_chunks(self) -> Triple:
        frame = self.info.frame
        return triple(map(min, self.options.chunks or chunks_within(frame, self.chunks), frame.shape))

    @property
    def is_sharded(self) -> bool:
        return bool(self.options.zarr_shards) or self.chunks != self.read_chunks

    @property
    def files_hold_channels(self) -> bool:
        return self.is_sharded and not self.options.zarr_shards

    def _parts(self, box: Box) -> Iterator[tuple[tuple[Any, ...], slice]]:
        if not self.info.time_points:
            yield from super()._parts(box)
            return
        depth, *plane = box.slices
        for (time,), (sections,), (within,) in chunks_in([depth], self.info.frame.shape[:1]):
            yield (time, within, *plane), sections

    def open_array(self, *, fresh: bool) -> Any:
        self._version = self.version
        return self._level(0, self.info.file_shape)

    def _level(self, index: int, shape: tuple[int, ...]) -> Any:
        # A file holds one chunk, or a shard of several.
        info, outer = self.info, [1] * len(shape[:-3])
        chunks = triple(map(min, self.read_chunks, shape[-3:]))
        file = (-(-np.minimum(self.chunks, shape[-3:]) // chunks) * chunks).tolist()
        file = [info.channels, *file] if info.channels and self.files_hold_channels else outer + file
        schema = {
            "dtype": info.dtype.name,
            "domain": {"shape": shape},
            "chunk_layout": {"write_chunk": {"shape": file}},
            "fill_value": info.dtype.type(0).item(),
        }
        codec = {"auto": "zstd", "gzip": "gzip", "none": None}[self.options.compression]
        metadata: dict[str, Any]
        if self._version == 2:
            metadata = {"compressor": codec and {"id": codec, "level": 1}, "dimension_separator": "/"}
        else:
            codecs: list[Any] = [{"name": "bytes", "configuration": {"endian": "little"}}]
            if codec:
                codecs.append({"name": codec, "configuration": {"level": 1}})
            if self.is_sharded:
                within = {"chunk_shape": [*outer, *chunks], "codecs": codecs}
                codecs = [{"name": "sharding_indexed", "configuration": within}]
            metadata = {"codecs": codecs, "dimension_names": [*info.file_axes]}
        store = Store(str(self.staged / str(index)))
        return store.open(DRIVERS[self._version], schema=schema, metadata=metadata, create=True, open=True)

    @property
    def _steps(self) -> list[Triple]:
        return list(pyramid_steps(self.info.frame, self.read_chunks)) if self.options.pyramid else []

    @property
    def levels(self) -> list[VolumeInfo]:
        frame, factors = self.info.frame, np.cumprod(self._steps, axis=0)
        return [frame.replace(shape=triple(-(-np.array(frame.shape) // each))) for each in factors]

    @functools.cached_property
    def _downsampling(self) -> str:
        """The mean of labels would be another id."""
        return "stride" if likely_kind(self.info.frame, read_samples(self)) in ("labels", "mask") else "mean"

    def write_level(self, level: int, box: Box) -> None:
        info, outer, infos = self.info, self.info.file_shape[:-3], [self.info.frame, *self.levels]
        finer, coarser = (self._level(at, (*outer, *infos[at].shape)) for at in (level - 1, level))
        view = tensorstore().downsample(
            finer, [1] * len(outer) + [*self._steps[level - 1]], self._downsampling
        )
        # Each part is read at up to eight times its size, and summed in wider numbers.
        parts = piece_shape(box.shape, 16 * info.voxel_bytes, self.read_chunks)
        doing = f"write level {level} of {self.name}"
        for time in np.ndindex(outer if info.time_points else ()):
            array = np.empty(info.frame.shape_of(box), info.dtype)
            for part in cut(box, parts):
                array[..., *part.relative_to(box).slices] = wait(view[*time, ..., *part.slices].read(), doing)
            region = coarser[*time, ..., *box.slices]
            wait(region.write(array, can_reference_source_data_indefinitely=True), doing)

    def finish(self, progress: Progress) -> None:
        for level, info in list(enumerate(self.levels, 1))[self.levels_written :]:
            for done, box in enumerate(boxes := pieces(info, self.chunks), 1):
                self.write_level(level, box)
                progress(Update(f"Level {level}", done, len(boxes), "blocks"))
        factors = np.cumprod([(1, 1, 1), *self._steps], axis=0)
        super().finish(progress)
        multiscale = {"name": self.path.stem, **multiscale_of(self.info, factors)}
        attrs = {**shared_attrs(self.info.attrs), "volnet": self.record()}
        if self._version == 2:
            write_json(self.staged / ".zgroup", GROUP_2)
            write_json(self.staged / ".zattrs", {"multiscales": [{"version": "0.4", **multiscale}], **attrs})
        else:
            attrs["ome"] = {"version": "0.5", "multiscales": [multiscale]}
            write_json(self.staged / "zarr.json", GROUP | {"attributes": attrs})


FORMAT = Format(
    "zarr",
    read,
    Writer,
    suffixes=(".zarr",),
    node_at=node_at,
    store_files=("zarr.json", ".zarray", ".zgroup"),
    attribute_files=(".zattrs",),
    schemes=("zarr", "zarr2", "zarr3"),
    has_groups=True,
)
