"""Zarr 2 and 3: OME-Zarr 0.4 and 0.5, and to read only, arrays with funlib's or xarray's attributes."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from volnet.errors import InputError
from volnet.files.atomic import write_json
from volnet.geometry import Box, Triple, triple
from volnet.progress import Progress, Update
from volnet.volumes import Format, ReadOptions, Source, VolumeInfo, VolumeName
from volnet.volumes.cutting import chunks_in, chunks_within, pieces, read_samples
from volnet.volumes.formats.chunks import Chunks
from volnet.volumes.formats.store import Node, Store, find_volume, tensorstore
from volnet.volumes.formats.store_writer import StoreWriter, wait
from volnet.volumes.kinds import likely_kind
from volnet.volumes.metadata import apply_imagej, apply_usual, axis_letters, nanometres, shared_attrs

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
        _apply_multiscale(source, image.multiscale, level)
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


def _transform(multiscale: dict[str, Any], level: int, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """A level's scale and translation."""
    scale, shift = np.ones(rank), np.zeros(rank)
    for owner in (multiscale["datasets"][level], multiscale):
        for step in owner.get("coordinateTransformations") or ():
            scale = scale * step.get("scale", 1)
            shift = shift * step.get("scale", 1) + step.get("translation", 0)
    return scale, shift


def _apply_multiscale(source: Source, multiscale: dict[str, Any], level: int) -> None:
    """Take the axes and a level's geometry, as far as OME's metadata state them."""
    # Before 0.3 there were always five axes, and 0.3 gave only their names.
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in multiscale.get("axes", "tczyx")]
    names = [axis["type"] if axis.get("type") in ("channel", "time") else axis["name"] for axis in axes]
    units, rank, record = [axis.get("unit") for axis in axes], len(source.shape), source.record
    source.axes = axis_letters(names, rank) or source.axes
    scale, shift = _transform(multiscale, level, rank)
    finest_scale, finest_shift = _transform(multiscale, 0, rank)
    # OME places a voxel's centre, and volnet its corner. The finest level's offset is its translation, and so
    # OME's 0 lies half a voxel further on than volnet's:
    #   level 0  | 0 | 1 | 2 | 3 |     translation 0
    #   level 1  |   0   |   1   |     translation 0.5, and the same corner
    #            0 ^ ome_origin
    origin = (scale if np.array_equal(shift, finest_shift) and not record else finest_scale) / 2
    if record.get("ome_origin"):
        origin[-3:] = record["ome_origin"]
    corner = shift - (scale / 2 - origin)
    corner[np.abs(corner) < 1e-9 * np.abs(scale)] = 0
    if any(sizes := list(map(nanometres, scale, units))):
        places = zip(corner, units, sizes, scale, strict=True)
        in_nm = [nanometres(at, unit) if size else at / step for at, unit, size, step in places]
        source.scale, source.origin = sizes, in_nm if corner.any() else None
        owners = (multiscale, *multiscale["datasets"])
        steps = [step for owner in owners for step in owner.get("coordinateTransformations") or ()]
        if not record and any("translation" in step for step in steps):
            source.ome_origin = list(map(nanometres, origin, units))
    elif corner.any():
        source.scale, source.origin = None, (corner / scale).tolist()


def _multiscale(info: VolumeInfo, factors: np.ndarray) -> dict[str, Any]:
    """The axes and levels of an image whose levels are coarser by `factors`."""
    outer = info.file_axes[:-3]
    unit = {"unit": "nanometer"} if info.voxel_size else {}
    size = np.array(info.voxel_size or (1.0, 1.0, 1.0))
    levels = []
    for index, factor in enumerate(factors):
        centre = np.add(info.offset or 0, size * factor / 2) - (info.ome_origin or size / 2)
        steps = [
            {"type": "scale", "scale": [1.0] * len(outer) + (size * factor).tolist()},
            {"type": "translation", "translation": [0.0] * len(outer) + centre.tolist()},
        ]
        levels.append({"path": str(index), "coordinateTransformations": steps})
    axes = [{"name": axis, "type": "time" if axis == "t" else "channel"} for axis in outer]
    axes += [{"name": axis, "type": "space", **unit} for axis in "zyx"]
    return {"axes": axes, "datasets": levels}


def _pyramid_steps(info: VolumeInfo, chunks: Triple) -> Iterator[Triple]:
    """The factors from each level to the next, until one chunk holds it. Fine axes are halved first."""
    shape, size = np.array(info.shape), np.array(info.voxel_size or (1.0, 1.0, 1.0))
    while (long := shape > 1).any():
        step = np.where(long & (size < 2 * size[long].min()), 2, 1)
        yield triple(step)
        shape, size = -(-shape // step), size * step
        if (shape <= chunks).all():
            return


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

    def choose_chunks(self, info: VolumeInfo, block: Triple | None) -> Triple:
        """A shard is one file, and is written whole."""
        if not self.options.zarr_shards:
            return super().choose_chunks(info.frame, block)
        return triple(map(min, self.options.zarr_shards, info.frame.shape))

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
        info, chunks, shards, outer = self.info, self.chunks, self.options.zarr_shards, [1] * len(shape[:-3])
        if shards:
            chunks = self.options.chunks or chunks_within(info.frame, shards)
        chunks = triple(map(min, chunks, shape[-3:]))
        file = -(-np.minimum(self.chunks, shape[-3:]) // chunks) * chunks
        schema = {
            "dtype": info.dtype.name,
            "domain": {"shape": shape},
            "chunk_layout": {"write_chunk": {"shape": outer + file.tolist()}},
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
            if shards:
                within = {"chunk_shape": [*outer, *chunks], "codecs": codecs}
                codecs = [{"name": "sharding_indexed", "configuration": within}]
            metadata = {"codecs": codecs, "dimension_names": [*info.file_axes]}
        store = Store(str(self.staged / str(index)))
        return store.open(DRIVERS[self._version], schema=schema, metadata=metadata, create=True, open=True)

    def _write_pyramid(self, progress: Progress) -> Iterator[Triple]:
        """Write each coarser level, and give its factors from the one before."""
        finer, info, outer = self.array, self.info.frame, self.info.file_shape[:-3]
        # The mean of labels would be another id.
        method = "stride" if likely_kind(info, read_samples(self)) in ("labels", "mask") else "mean"
        for index, step in enumerate(_pyramid_steps(info, self.chunks), 1):
            view = tensorstore().downsample(finer, [1] * len(outer) + [*step], method)
            info = info.replace(shape=view.shape[-3:])
            finer = self._level(index, view.shape)
            # Each piece is read at up to eight times its size.
            boxes = pieces(info.replace(dtype=np.float64, channels=None), self.chunks)
            parts = [(*at, *box.slices) for at in np.ndindex(outer) for box in boxes]
            for done, part in enumerate(parts, 1):
                wait(finer[part].write(view[part]), f"write {self.name}")
                progress(Update(f"Level {index}", done, len(parts), "blocks"))
            yield step

    def finish(self, progress: Progress) -> None:
        steps = self._write_pyramid(progress) if self.options.pyramid else ()
        factors = np.cumprod([(1, 1, 1), *steps], axis=0)
        super().finish(progress)
        multiscale = {"name": self.path.stem, **_multiscale(self.info, factors)}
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
