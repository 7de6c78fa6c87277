"""A project as webKnossos's agglomerate attachment: a Zarr 3 group, in version 4 of its specification.

Its "segments" are our fragments, and its "agglomerates" our segments. Each of those has a slice of the lists
of fragments and of edges, and an edge names its ends by their places in the slice.
"""

import json
import tempfile
from pathlib import Path

import numpy as np

from volnet.errors import InputError, VolnetError
from volnet.files.atomic import naming, write_json
from volnet.progress import Progress, Update
from volnet.proofreading.forest import Forest
from volnet.proofreading.trees import FIRM
from volnet.volumes import Volume, pieces
from volnet.volumes.formats.store import tensorstore

_ATTRIBUTES = {"voxelytics": {"artifact_schema_version": 4, "artifact_class": "AgglomerateViewArtifact"}}
_CHUNK_ROWS, _SHARD_CHUNKS = 2**15, 2**12
_LITTLE = {"name": "bytes", "configuration": {"endian": "little"}}


def is_exported(path: Path, digest: str, *, overwrite: bool) -> bool:
    """Whether this very export is there. Only an earlier one, with nothing added, may be replaced."""
    if not path.exists() or (path.is_dir() and not any(path.iterdir())):
        return False
    try:
        noted = json.loads((path / "zarr.json").read_bytes())["attributes"]["volnet"]
        own, found = {"zarr.json", *noted["arrays"]}, {each.name for each in path.iterdir()}
    except (OSError, ValueError, KeyError, TypeError):
        own = None
    if own is None or found - own:
        raise InputError(f"{path} holds what volnet did not export, so it is kept. Choose another name.")
    if not overwrite and (noted.get("fingerprint") != digest or found != own):
        raise InputError(f"{path} holds another export. Add --overwrite, or choose another name.")
    return not overwrite


def export(forest: Forest, fragments: Volume, path: Path, digest: str, progress: Progress) -> None:
    """It is written beside `path`, and then takes its place."""
    arrays = _arrays(forest, _positions(fragments, len(forest.segments), progress))
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    with naming(path), tempfile.TemporaryDirectory(prefix=f".{path.name}.volnet-", dir=path.parent) as drafts:
        draft = Path(drafts, "new")
        attributes = _ATTRIBUTES | {"volnet": {"arrays": list(arrays), "fingerprint": digest}}
        write_json(draft / "zarr.json", {"zarr_format": 3, "node_type": "group", "attributes": attributes})
        for name, array in arrays.items():
            _write_array(draft / name, array)
        if path.exists():
            path.rename(Path(drafts, "old"))
        draft.rename(path)


def _positions(fragments: Volume, count: int, progress: Progress) -> np.ndarray:
    """For each fragment, the z, y, x of the middle of its longest run along x."""
    longest, found = np.zeros(count, np.int64), np.zeros((count, 3), np.int64)
    boxes = list(pieces(fragments.info))
    for done, box in enumerate(boxes, 1):
        block = fragments.read(box)
        starts = np.flatnonzero(np.insert(block[..., 1:] != block[..., :-1], 0, True, axis=2))
        ids, lengths = block.ravel()[starts], np.diff(starts, append=block.size)
        np.maximum.at(longest, ids, lengths)
        best = lengths == longest[ids]
        found[ids[best]] = np.add(
            np.transpose(np.unravel_index((starts + lengths // 2)[best], box.shape)), box.start
        )
        progress(Update("Locating fragments", done, len(boxes), "blocks"))
    return found


def _arrays(forest: Forest, positions: np.ndarray) -> dict[str, np.ndarray]:
    """The edges are the contacts in a segment, with their mean affinity, and the answers' links, with 1."""
    contacts, fragments = forest.graph.contacts, np.arange(len(forest.segments))
    # The agglomerate 0 has to be empty, so a fragment with no segment gets one of its own.
    ids = np.where((forest.segments == 0) & (fragments != 0), forest.highest + fragments, forest.segments)
    members = np.argsort(ids, kind="stable")[1:]
    place = np.zeros(len(ids), np.int64)
    place[members] = np.arange(len(members))

    inner = contacts.take(np.flatnonzero(ids[contacts.a] == ids[contacts.b]))
    firm = np.flatnonzero((forest.link == FIRM) & (forest.parent != 0))
    ends = np.sort(place[np.concatenate([[firm, forest.parent[firm]], [inner.a, inner.b]], axis=1)], axis=0)
    _, rows = np.unique(ends[0] * len(ids) + ends[1], return_index=True)
    ends, affinities = ends[:, rows], np.concatenate([np.ones(len(firm)), inner.mean])[rows]
    owners = ids[members[ends[0]]]
    starts, edge_starts = (np.searchsorted(each, np.arange(ids.max() + 2)) for each in (ids[members], owners))
    return {
        "segment_to_agglomerate": ids.astype(np.uint64),
        "agglomerate_to_segments_offsets": starts.astype(np.uint64),
        "agglomerate_to_segments": members.astype(np.uint32),
        "agglomerate_to_edges_offsets": edge_starts.astype(np.uint64),
        "agglomerate_to_edges": (ends - starts[owners]).T.astype(np.uint32),
        "agglomerate_to_affinities": affinities.astype(np.float32),
        "agglomerate_to_positions": positions[members, ::-1].astype(np.int32),
    }


def _write_array(path: Path, array: np.ndarray) -> None:
    sharding = {
        "chunk_shape": [_CHUNK_ROWS, *array.shape[1:]],
        "codecs": [_LITTLE, {"name": "zstd", "configuration": {"level": 5, "checksum": True}}],
        "index_codecs": [_LITTLE, {"name": "crc32c"}],
    }
    shard = [_CHUNK_ROWS * min(len(array) // _CHUNK_ROWS + 1, _SHARD_CHUNKS), *array.shape[1:]]
    metadata = {
        "shape": array.shape,
        "data_type": array.dtype.name,
        "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": shard}},
        "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
    }
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": f"{path}/"}, "metadata": metadata}
    try:
        tensorstore().open(spec, create=True).result().write(array).result()
    except ValueError as error:  # which is how it reports a full disk
        raise VolnetError(f"{path.name} cannot be written: {str(error).split(' [')[0]}") from error
