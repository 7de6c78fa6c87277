"""The region graph as a folder of shards, which is written, read and cut in bounded memory.

graph.json         the format's version, the volume's shape, and each shard's box and range of fragments
N.safetensors      the contacts whose strongest edge lies in the box of shard N, and the fragments there
"""

import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from volnet.errors import InputError
from volnet.files.records import RecordFormat
from volnet.geometry import Box, Triple, format_shape, parse_region, triple
from volnet.segmentation.regions import merged_ids

SUFFIX, INDEX, FILE_NAMES = ".graph", "graph.json", r"graph\.json|[0-9]+\.safetensors"
COLUMNS = "a", "b", "z", "y", "x", "edges", "total", "merge_score"
_FORMAT = RecordFormat(2, "Save the graph again.")  # version 1 is the CSV file
_ROWS_AT_ONCE = 2**18

Columns = dict[str, np.ndarray]


def is_folder_name(name: str | os.PathLike[str] | None) -> bool:
    """Whether a graph of this name is a folder. A CSV file that is there already may have any name."""
    if name is None or (path := Path(name)).is_file():
        return False
    return path.suffix.lower() == SUFFIX or (path / INDEX).is_file()


def shard_name(shard: int) -> str:
    return f"{shard}.safetensors"


class Shard(NamedTuple):
    box: Box
    least: int
    greatest: int


def index_of(shape: tuple[int, ...], shards: list[Shard], fingerprint: str) -> bytes:
    listed = [{"start": box.start, "shape": box.shape, "fragments": ids} for box, *ids in shards]
    index = {"version": _FORMAT.version, "fingerprint": fingerprint, "shape": shape, "shards": listed}
    return json.dumps(index).encode()


def _joined(parts: list[Columns]) -> Columns:
    return {name: np.concatenate([part.pop(name) for part in parts]) for name in COLUMNS}


class SavedGraph:
    """A folder that `--save-graph NAME.graph` wrote. Only the shards that a question concerns are read.

    Contacts come as a dictionary of arrays, with a row for each two fragments that touch: their ids "a" and
    "b"; the voxel "z", "y", "x" of their strongest edge; the number of their "edges", and the "total" of
    their affinities in 255ths; and the "merge_score" below which their segments merge here, or NaN.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if not (self.path / INDEX).is_file():
            raise InputError(f"{path} is not the folder of a graph. Make one with --save-graph NAME{SUFFIX}.")
        _FORMAT.read((self.path / INDEX).read_bytes(), self.path / INDEX, self._parse)

    def _parse(self, index: Mapping[str, Any]) -> None:
        self.shape, self.fingerprint = triple(index["shape"]), str(index["fingerprint"])
        self.shards = [
            Shard(Box.of(each["shape"], each["start"]), *map(int, each["fragments"]))
            for each in index["shards"]
        ]

    def _open(self, shard: int) -> Any:
        try:
            return safe_open(self.path / shard_name(shard), "numpy")
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{self.path / shard_name(shard)} is missing or damaged. Save the graph again."
            ) from error

    def summary(self) -> dict[str, Any]:
        """What `describe` says. Only the shards' headers are read."""
        counts = [self._open(shard).get_slice("a").get_shape()[0] for shard in range(len(self.shards))]
        return {"kind": "graph", "shape": self.shape, "shards": len(counts), "contacts": sum(counts)}

    def _slices(self, shard: int) -> Iterator[Columns]:
        """At least one, each in the types that users are given."""
        file = self._open(shard)
        count = file.get_slice("a").get_shape()[0]
        for start in range(0, max(count, 1), _ROWS_AT_ONCE):
            stop, part = min(start + _ROWS_AT_ONCE, count), {}
            for name in COLUMNS:
                dtype = float if name == "merge_score" else np.uint64 if name in "ab" else np.int64
                part[name] = np.asarray(file.get_slice(name)[start:stop] if count else (), dtype)
            yield part

    def parts(self, box: Box) -> Iterator[Columns]:
        """The contacts whose voxel lies in a box, a few at a time."""
        for shard in [i for i, each in enumerate(self.shards) if each.box.intersect(box).size] or [0]:
            for part in self._slices(shard):
                voxels = np.stack([part[axis] for axis in "zyx"], axis=1)
                inside = ((voxels >= box.start) & (voxels < box.stop)).all(axis=1)
                yield {name: column[inside] for name, column in part.items()}

    def contacts(self, region: str | None = None) -> Columns:
        """Those whose voxel lies in a region such as "0:100,:,200:300", or all."""
        return _joined(list(self.parts(parse_region(region, self.shape) if region else Box.of(self.shape))))

    def segment(self, fragment: int, threshold: float) -> np.ndarray:
        """The fragments that are merged with this one at a threshold, in rising order, itself included."""
        members = new = np.array([fragment % 2**64], np.uint64)
        if not any(self._holding(new, "fragments")):
            raise InputError(f"{self.path} has no fragment {fragment}.")
        listed = "fragments"
        while len(new):
            reached = [self._reached(shard, new, threshold) for shard, _ in self._holding(new, listed)]
            new, listed = np.setdiff1d(np.concatenate([new, *reached]), members), "shared"
            members = np.union1d(members, new)
        return members

    def contacts_of(self, fragments: Any) -> Columns:
        """Those with one of these fragments on either side, such as those of a `segment`."""
        fragments, parts = np.unique(np.asarray(fragments).astype(np.uint64)), []
        for shard in [shard for shard, _ in self._holding(fragments, "fragments")] or [0]:
            for part in self._slices(shard):
                wanted = np.isin(part["a"], fragments) | np.isin(part["b"], fragments)
                parts.append({name: column[wanted] for name, column in part.items()})
        return _joined(parts)

    def _holding(self, fragments: np.ndarray, listed: str) -> Iterator[tuple[int, Shard]]:
        """The shards that list any of these sorted fragments: among all of theirs, or those they share."""
        for number, shard in enumerate(self.shards):
            near = fragments[(fragments >= shard.least) & (fragments <= shard.greatest)]
            if len(near) and np.isin(near, self._open(number).get_tensor(listed).astype(np.uint64)).any():
                yield number, shard

    def _reached(self, shard: int, fragments: np.ndarray, threshold: float) -> np.ndarray:
        """Those that the merges of one shard join to these."""
        pairs = np.concatenate(
            [
                np.stack([part["a"], part["b"]], 1)[part["merge_score"] > threshold]
                for part in self._slices(shard)
            ]
        )
        names, places = np.unique(pairs.ravel(), return_inverse=True)
        sets = merged_ids(len(names), places.reshape(-1, 2) + 1)[1:]
        return names[np.isin(sets, sets[np.isin(names, fragments)])]


def digest(path: Path, shape: Triple) -> str:
    """What stands for the graph in a recipe. One of another shape is refused."""
    if (graph := SavedGraph(path)).shape != shape:
        raise InputError(
            f"{path} is the graph of {format_shape(graph.shape)} voxels, and the fragments have "
            f"{format_shape(shape)}. Give the fragments that it was made of, with the same --region."
        )
    return graph.fingerprint


def open_graph(path: str | os.PathLike[str]) -> SavedGraph:
    """Open the folder of `--save-graph NAME.graph`, to read its contacts by region or by segment."""
    return SavedGraph(path)
