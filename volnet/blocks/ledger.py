"""What an unfinished job keeps on disk: its plan, and which blocks are durably written.

    plan.json            written once, by a rename, and followed by every later run
    blocks-<run>.jsonl   a line for each group of finished blocks

Each run appends to a file of its own. So a line torn by a kill is always the last of its file, and
nothing relies on atomic appends, which shared file systems lack.
"""

import contextlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.volumes.durable import write_json
from volnet.volumes.volume import plain

VERSION = 1


class Ledger:
    """The record of one job under one fingerprint, with a copy in the folder of each of its outputs.

    `done` holds the blocks that are finished in every output. `notes` holds what they were computed with and
    the rest must be too, such as the engine chosen for each layer.
    """

    def __init__(self, *folders: Path) -> None:
        self.folders = folders
        self._log = f"blocks-{uuid.uuid4().hex[:12]}.jsonl"
        plans = [_read_plan(folder / "plan.json") for folder in folders]
        agreed = all(plan is not None and plan == plans[0] for plan in plans)
        # Without their plan, block numbers mean nothing.
        entries = [list(_read_entries(folder)) if agreed else [] for folder in folders]
        self.done = set.intersection(*({i for entry in each for i in entry["blocks"]} for each in entries))
        self.notes = {
            key: value for entry in entries[0] if self.done for key, value in entry["notes"].items()
        }
        # A plan that finished no block binds nobody: perhaps it was killed for taking too much memory.
        self._plan = plans[0] if self.done else None

    def plan(self, make: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        """The stored plan, or else that of `make`, now stored. Either way it has been through JSON."""
        if self._plan is None:
            plan = plain(make())
            for folder in self.folders:
                for stale in folder.glob("blocks-*.jsonl"):
                    stale.unlink()
                write_json(folder / "plan.json", {"version": VERSION, "plan": plan})
            self._plan = plan
        return self._plan

    def record(self, blocks: Sequence[int], notes: Mapping[str, Any]) -> None:
        """Mark blocks as finished. Their data must be durable already."""
        self.plan(dict)
        fresh = {key: value for key, value in notes.items() if key not in self.notes}
        for folder in self.folders:
            with (folder / self._log).open("a", encoding="utf-8") as file:
                file.write(json.dumps({"blocks": blocks, "notes": fresh}) + "\n")
                file.flush()
                os.fsync(file.fileno())
        self.done.update(blocks)
        self.notes.update(fresh)


def _read_plan(path: Path) -> dict[str, Any] | None:
    try:
        stored = json.loads(path.read_bytes())
        version, plan = int(stored["version"]), stored.get("plan")
    except (FileNotFoundError, ValueError, KeyError, TypeError):
        return None  # a damaged plan costs only the work done so far
    if version > VERSION:
        raise InputError(
            f"{path} has format version {version}, and this volnet reads up to {VERSION}. Upgrade volnet."
        )
    return plan


def _read_entries(folder: Path) -> Iterator[dict[str, Any]]:
    for path in sorted(folder.glob("blocks-*.jsonl")):
        with contextlib.suppress(ValueError):  # a torn last line
            yield from map(json.loads, path.read_bytes().splitlines())
