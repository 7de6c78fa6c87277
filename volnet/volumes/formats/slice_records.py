"""`volnet.json`, which holds volnet's record for the slices beside it."""

from pathlib import Path
from typing import Any

from volnet.volumes.metadata import read_record
from volnet.volumes.volume import fingerprint

RECORD = "volnet.json"


def listing(paths: list[Path]) -> str:
    return fingerprint([(path.name, path.stat().st_size) for path in paths])


def read_records(folder: Path) -> list[dict[str, Any]]:
    """A record for each series of slices that volnet wrote here, the latest first."""
    if not (notes := folder / RECORD).is_file() or b'"listing"' not in (text := notes.read_bytes()):
        return []
    record = read_record(text, notes)
    return [record, *(read_record(other, notes) for other in record.pop("others", ()))]
