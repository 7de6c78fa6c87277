"""Zarr's consolidated metadata: a group's copy of all the metadata below it, which readers take on trust."""

import json
import os
from collections.abc import Sequence

from volnet.volumes.formats.store import Store
from volnet.volumes.formats.store_contents import levels_of
from volnet.volumes.formats.store_writer import wait


def consolidate(group: Store, between: Sequence[Store], image: Store) -> None:
    """Enter a new `image` and the groups `between`, if `group` has consolidated metadata."""

    def path_of(node: Store) -> str:
        return node.location.removeprefix(group.location).replace(os.sep, "/").strip("/")

    nodes = [*between, image, *(image / level for level in levels_of(image))]
    if (whole := group.json(key := "zarr.json")) and whole.get("consolidated_metadata"):
        entries = whole["consolidated_metadata"]["metadata"]
        new = {path_of(node): node.json(key) or {} for node in nodes}
        for metadata in new.values():
            if metadata.get("node_type") == "group":  # its members are listed at the top
                metadata["consolidated_metadata"] = {
                    "kind": "inline",
                    "must_understand": False,
                    "metadata": {},
                }
    elif whole := group.json(key := ".zmetadata"):
        entries = whole["metadata"]
        files = (".zgroup", ".zarray", ".zattrs")
        new = {
            f"{path_of(node)}/{file}": found for node in nodes for file in files if (found := node.json(file))
        }
    else:
        return
    for old in [path for path in entries if path.startswith(f"{path_of(image)}/")]:
        del entries[old]
    entries.update(new)
    wait(group.keys().write(key, json.dumps(whole, indent=2).encode()), f"write {group.location}/{key}")
