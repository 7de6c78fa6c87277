"""`<file>.json`, which holds volnet's record for formats that have no room for it."""

import hashlib
import logging
from pathlib import Path
from typing import Any

from volnet.files.atomic import write_json
from volnet.progress import Progress
from volnet.volumes.metadata import make_record, read_record
from volnet.volumes.writer import FlatWriter

log = logging.getLogger(__name__)


def beside(path: Path, ending: str) -> Path:
    return path.with_name(path.name + ending)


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
    sidecar = beside(path.resolve(), ".json")
    if not sidecar.is_file() or b'"volnet"' not in (text := sidecar.read_bytes()):
        return {}  # another program's notes
    record = read_record(text, sidecar)
    if record.get("sample") != _sample_digest(path):
        log.warning(f"{sidecar} is stale, and is ignored: {path.name} has changed since. Delete it.")
        return {}
    return record


class SidecarWriter(FlatWriter):
    geometry: tuple[str, ...] = ("voxel_size", "offset")

    def exists(self) -> bool:
        sidecar = beside(self.path, ".json")
        return super().exists() or (sidecar.is_file() and b'"volnet"' not in sidecar.read_bytes())

    def publish(self, progress: Progress) -> None:
        super().publish(progress)
        about = {"writer": "volnet", "dtype": self.info.dtype.name, "shape": self.info.array_shape}
        record = make_record(self.info, self.fingerprint, *self.geometry)
        write_json(beside(self.path, ".json"), about | record | {"sample": _sample_digest(self.path)})
