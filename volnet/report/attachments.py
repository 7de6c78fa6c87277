"""Meshes, skeletons and a table, which the viewer shows with the labels, as precomputed sources."""

import json
import math
import re
from collections.abc import Callable
from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.jobs.folder_output import read_details
from volnet.objects import sharded
from volnet.objects.meshes import precomputed as meshes
from volnet.objects.meshes.formats import read_mesh
from volnet.objects.skeletons import precomputed as skeletons
from volnet.objects.skeletons.swc import read_swc
from volnet.segmentation.id_lists import read_rows
from volnet.volumes import Name

_COMMANDS = {"meshes": "mesh", "skeletons": "skeletonize"}
_KINDS = {meshes.TYPE: "meshes", meshes.LEGACY_TYPE: "meshes", skeletons.TYPE: "skeletons"}
_SUFFIXES = {"ply": "meshes", "obj": "meshes", "swc": "skeletons"}


@dataclass(frozen=True)
class Attachment:
    """`read` gives the source's file of some name, unless the files at `path` can be served as they are.

    `sizes` has the bytes of some of its objects. `details` is what the command that wrote it noted.
    """

    path: Path
    kind: str
    read: Callable[[str], bytes] | None
    sizes: dict[int, int]
    details: dict[str, Any]


def open_attachments(name: Name) -> list[Attachment]:
    """There are none, if it is a volume. A folder may hold both meshes and skeletons."""
    if not isinstance(name, str | PathLike):
        return []
    path = Path(name).expanduser()
    if path.suffix.lower() == ".csv":
        return [
            Attachment(path, "table", {"info": json.dumps(_properties(path)).encode()}.__getitem__, {}, {})
        ]
    if path.suffix[1:] in _SUFFIXES and path.is_file():
        raise InputError(f"{path} is one object's file. Name its folder, {path.parent}.")
    if not path.is_dir():
        return []
    found, info = [], _info(path)
    if kind := _KINDS.get(info.get("@type", "")):
        try:
            sizes = sharded.some_sizes(path, info["sharding"]) if info.get("sharding") else {}
        except (ValueError, LookupError, TypeError, OverflowError, MemoryError):
            raise InputError(f"The shards in {path} are damaged. Copy or make them again.") from None
        found.append(Attachment(path, kind, None, sizes, read_details(path, _COMMANDS[kind])))
    return found + [each for suffix in _SUFFIXES if (each := _converted(path, suffix))]


def _info(folder: Path) -> dict[str, Any]:
    try:
        return dict(json.loads((folder / "info").read_bytes()))
    except (OSError, ValueError, TypeError):
        return {}


def _converted(folder: Path, suffix: str) -> Attachment | None:
    named = (file for file in folder.glob(f"*.{suffix}") if re.fullmatch("-?[0-9]{1,20}", file.stem))
    if not (files := {int(file.stem) % 2**64: file for file in named}):
        return None
    kind = _SUFFIXES[suffix]

    def read(name: str) -> bytes:
        if name == "info":
            return json.dumps({"@type": meshes.LEGACY_TYPE} if kind == "meshes" else skeletons.INFO).encode()
        file = files[int(name.removesuffix(":0"))]
        if name.endswith(":0"):
            return json.dumps({"fragments": [name[:-2]]}).encode()
        return meshes.encode_legacy(read_mesh(file)) if kind == "meshes" else skeletons.encode(read_swc(file))

    sizes = {label: file.stat().st_size for label, file in files.items()}
    return Attachment(folder, kind, read, sizes, read_details(folder, _COMMANDS[kind]))


def _properties(path: Path) -> dict[str, Any]:
    """Columns of numbers can be sorted and filtered by. The first other one, if any, names the segments."""
    if not path.is_file():
        raise InputError(f"{path} does not exist.")
    if (listed := read_rows(path)) is None:
        raise InputError(f'{path} has no column "id". Name a table from volnet measure.')
    rows = {label % 2**64: row for label, row in listed}
    properties: list[dict[str, Any]] = []
    for column in next(iter(rows.values()), ()):
        if column in ("id", "file", "t", "", None):
            continue
        cells = [row[column].strip() for row in rows.values()]
        try:
            values = [_number(cell) for cell in cells]
        except ValueError:
            if all(each["type"] != "label" for each in properties):
                properties.append({"id": column, "type": "label", "values": cells})
            continue
        whole = all(value.is_integer() and abs(value) < 2**31 for value in values)
        kind = {"type": "number", "data_type": "int32" if whole else "float32"}
        properties.append({"id": re.sub(r"\W", "_", column), **kind, "values": values})
    return {
        "@type": "neuroglancer_segment_properties",
        "inline": {"ids": [*map(str, rows)], "properties": properties},
    }


def _number(cell: str) -> float:
    """Neuroglancer has no empty cell."""
    value = float({"": "0", "false": "0", "true": "1"}.get(cell.lower(), cell.replace(",", ".")))
    return value if math.isfinite(value) else 0.0
