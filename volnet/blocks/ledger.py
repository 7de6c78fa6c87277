"""What an unfinished job keeps on disk: its plan, and which blocks are durably written.

    plan.json            written once, by a rename, and followed by every later run
    blocks-<run>.jsonl   a line for each group of finished blocks

Each run appends to a file of its own. So a line torn by a kill is always the last of its file, and
nothing relies on atomic appends, which shared file systems lack.
"""

import json
import os
import uuid
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from volnet.errors import InputError

VERSION = 1


class Ledger:
    """The record in `folder`, which belongs to one output under one fingerprint.

    `done` holds the finished blocks. `notes` holds what those blocks were computed with and the rest must
    be too, such as the engine chosen for each layer.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.done: set[int] = set()
        self.notes: dict[str, Any] = {}
        self._log = folder / f"blocks-{uuid.uuid4().hex[:12]}.jsonl"
        self._plan = self._read_plan()
        if self._plan is not None:  # without their plan, block numbers mean nothing
            for path in sorted(folder.glob("blocks-*.jsonl")):
                self._read_log(path)

    def plan(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The stored plan, or else that of `make`, now stored. Either way it has been through JSON."""
        if self._plan is None:
            text = json.dumps({"version": VERSION, "plan": make()})
            for stale in self.folder.glob("blocks-*.jsonl"):
                stale.unlink()
            draft = self._log.with_suffix(".plan")
            _append(draft, text)
            draft.replace(self.folder / "plan.json")
            self._plan = json.loads(text)["plan"]
        return self._plan

    def record(self, blocks: Iterable[int], notes: Mapping[str, Any], *, total: int) -> None:
        """Mark blocks as finished, of `total` in all. Their data must be durable already."""
        self.plan(dict)
        blocks = list(blocks)
        fresh = {key: value for key, value in notes.items() if key not in self.notes}
        _append(self._log, json.dumps({"blocks": blocks, "total": total, "notes": fresh}))
        self.done.update(blocks)
        self.notes.update(fresh)

    def _read_plan(self) -> dict[str, Any] | None:
        path = self.folder / "plan.json"
        try:
            stored = json.loads(path.read_bytes())
            version, plan = int(stored["version"]), stored.get("plan")
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            return None  # a damaged plan costs only the work done so far
        if version > VERSION:
            raise InputError(
                f"{path}: a newer volnet began this job (ledger format {version}; this one reads {VERSION}). "
                "Finish it with that version, or upgrade."
            )
        return plan

    def _read_log(self, path: Path) -> None:
        for line in path.read_bytes().splitlines():
            try:
                entry = json.loads(line)
            except ValueError:
                return
            self.done.update(entry["blocks"])
            self.notes.update(entry["notes"])


def _append(path: Path, line: str) -> None:
    with path.open("a", encoding="utf-8") as file:
        file.write(line + "\n")
        file.flush()
        os.fsync(file.fileno())
