"""Which files of a store are chunks, which are metadata, and which are the user's."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from volnet.files.atomic import DRAFT, write_json
from volnet.volumes.formats import metadata_files
from volnet.volumes.formats.store import Store, node_at
from volnet.volumes.metadata import SHARED_ATTRS

_CHUNK = re.compile(r"((c[./]?)?[0-9./]*|(-?\d+--?\d+_?){3}(\.\w{2,4})?|[0-9a-f]+\.shard)(\.__lock)?")
UPLOADING = ".volnet-upload"
"""Stands at an address while it has chunks of volnet's and no metadata."""
_LITTER = (".DS_Store", "Thumbs.db", ".zmetadata", UPLOADING)
# What describes the voxels, and so means nothing once they are replaced.
_DESCRIPTIONS = {
    *SHARED_ATTRS,
    *("volnet", "ome", "multiscales", "_ARRAY_DIMENSIONS", "axis_names", "axes", "units", "voxel_size"),
    *("resolution", "offset", "pixelResolution", "transform", "downsamplingFactors", "version"),
    *("n5", "dimensions", "blockSize", "dataType", "compression"),
    *("@type", "type", "data_type", "num_channels", "scales"),
}


def foreign(store: Store, keys: Iterable[str]) -> Iterator[str]:
    """The files among `keys`, and then the attributes, that are no part of a volume in `store`."""
    top = node_at(store)
    nodes = {"": top} | {f"{level}/": node_at(store / level) for level in top.levels}
    own = {folder + file for folder, node in nodes.items() for file in node.files}
    folders = [folder for folder in nodes if folder or (top.is_array and not top.levels)]
    is_upload = store.remote and store.json(UPLOADING) is not None
    for key in keys:
        is_chunk = any(key.startswith(each) and _CHUNK.fullmatch(key, len(each)) for each in folders)
        if is_upload and (_CHUNK.fullmatch(key, key.find("/") + 1) or not is_chunk_file(key)):
            continue
        if not (is_chunk or key in own or key.endswith(_LITTER)):
            yield key
    for node in nodes.values():
        attrs = {*node.attrs, *(ome if isinstance(ome := node.attrs.get("ome"), dict) else ())}
        for key in sorted(attrs - (_DESCRIPTIONS if folders else {"n5"})):
            yield f'the attribute "{key}"'


def is_chunk_file(key: str) -> bool:
    return key.rpartition("/")[2] not in metadata_files() and not key.endswith(_LITTER)


def delete_drafts(staged: Path) -> None:
    """Metadata that a kill caught half written would pass for a chunk, and later for the user's file."""
    for draft in staged.glob(f".*{DRAFT}"):
        draft.unlink()


def note_chunk_files(staged: Path) -> None:
    """Add their number to volnet's record, since an absent chunk reads as zeros, and nothing else tells."""
    delete_drafts(staged)
    count = sum(map(is_chunk_file, files_under(staged)))
    for path in filter(Path.is_file, map(staged.joinpath, metadata_files())):
        metadata = json.loads(path.read_bytes())
        if record := metadata.get("attributes", metadata).get("volnet"):
            record["chunk_files"] = count
            write_json(path, metadata)


def files_under(root: Path) -> Iterator[str]:
    """Every file under a folder, as a key. A link to a folder counts as a file."""
    for folder, children, files in os.walk(root):
        links = [child for child in children if Path(folder, child).is_symlink()]
        above = "".join(f"{part}/" for part in Path(folder).relative_to(root).parts)
        yield from (above + name for name in (*files, *links))
