"""`<file>.json`, which holds volnet's record for formats that have no place for it.

Where the user has a file of that name, the record is `<file>.volnet.json`.
"""

import hashlib
import logging
import os
import re
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.files.atomic import write_json
from volnet.progress import Progress
from volnet.volumes.metadata import read_record
from volnet.volumes.writer import FlatWriter

log = logging.getLogger(__name__)


def beside(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


def _is_ours(sidecar: Path) -> bool:
    text = sidecar.read_bytes() if sidecar.is_file() else b""
    return bool(re.search(rb'"writer":\s*"volnet"', text)) and b'"dtype"' in text


def sidecar_of(path: Path) -> Path:
    usual, other = beside(path, ".json"), beside(path, ".volnet.json")
    return other if _is_ours(other) or (os.path.lexists(usual) and not _is_ours(usual)) else usual


def noted_shape(path: Path) -> tuple[int, ...] | None:
    """The shape that volnet last wrote under `path`, whatever has become of that file."""
    sidecar = sidecar_of(path)
    return tuple(read_record(sidecar.read_bytes(), sidecar).get("shape", ())) if _is_ours(sidecar) else None


def _sample_digest(path: Path) -> str:
    """Tells a file from one written over it. Unlike a time it survives a copy, and it takes no time."""
    size = path.stat().st_size
    digest = hashlib.sha256(str(size).encode())
    with path.open("rb", buffering=0) as file:
        for start in range(0, size, max(size // 128, 4096)):
            file.seek(start)
            digest.update(file.read(4096))
    return digest.hexdigest()[:32]


def read_sidecar(path: Path) -> dict[str, Any]:
    """The record beside `path`. It is empty where there is none, or where the file has changed since."""
    sidecar = sidecar_of(path.resolve())
    if not _is_ours(sidecar):
        return {}
    record = read_record(sidecar.read_bytes(), sidecar)
    if record.get("sample") != _sample_digest(path):
        log.warning(f"{sidecar} is stale, and is ignored: {path.name} has changed since. Delete it.")
        return {}
    return record


class SidecarWriter(FlatWriter):
    def refuse_losses(self) -> None:
        if os.path.lexists(sidecar := sidecar_of(self.path)) and not _is_ours(sidecar):
            raise InputError(f"{sidecar} is not volnet's, and would be lost. Move it, or use another name.")

    def publish(self, progress: Progress) -> None:
        super().publish(progress)
        about = {"writer": "volnet", "dtype": self.info.dtype.name, "shape": self.info.array_shape}
        record = self.record("voxel_size", "offset")
        write_json(sidecar_of(self.path), about | record | {"sample": _sample_digest(self.path)})
