"""What a model folder remembers of its training: how far it is, and its log."""

import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from volnet.errors import InputError
from volnet.network.model import read_extra

VERSION = 1
RECORD, STATE, LOG = "training.json", "training.safetensors", "log.jsonl"


class Record(BaseModel):
    """`training.json`. It changes together with the weights."""

    volnet_training: int = VERSION
    fingerprints: dict[str, str]
    """Of each thing that shapes the weights, so that a refusal can say which has changed."""
    origin: str | None = None
    """The digest of the model that the run began from, if it was given in place of a spec."""
    repairs: bool = False
    """Whether images are repaired. A run that version 1 began goes on without."""
    step: int = 0
    seconds: float = 0
    judged: int = 0
    """The last step whose weights were considered for keeping."""
    kept: int = 0
    """The step whose weights the model holds."""
    rank: float | None = None
    """The lowest of any validation."""
    validation: dict[str, Any] = Field(default_factory=dict)
    """The kept weights' loss, and their threshold and scores by output."""
    log_bytes: int = 0
    workers: int = Field(default=1, ge=1)
    """How many the state was saved from."""
    engines: list[dict[str, str]] = Field(default_factory=list)
    """The `Network.choices` of each worker after the first, whose own are the model's."""


def read_record(folder: Path) -> Record | None:
    if (content := read_extra(folder, RECORD)) is None:
        return None
    try:
        if (version := json.loads(content)["volnet_training"]) > VERSION:
            raise InputError(
                f"{folder / RECORD} has format version {version}, and this volnet reads up to version "
                f"{VERSION}. Upgrade volnet to train it on."
            )
        return Record.model_validate_json(content)
    except (json.JSONDecodeError, ValidationError, KeyError, TypeError):
        raise InputError(f"{folder / RECORD} is damaged. Copy the model again.") from None


class Log:
    """`log.jsonl`: one object for each step and each validation. Lines past the last save are dropped."""

    def __init__(self, folder: Path, saved_bytes: int) -> None:
        self._file = (folder / LOG).open("ab", buffering=0)
        self._file.truncate(min(saved_bytes, self._file.tell()))

    def write(self, **entry: Any) -> None:
        line = json.dumps(entry, allow_nan=False).encode() + b"\n"
        while line:  # a filling disk takes a part first, and fails only then
            line = line[self._file.write(line) :]

    def sync(self) -> int:
        """Make it durable, and return its length."""
        os.fsync(self._file.fileno())
        return os.fstat(self._file.fileno()).st_size

    def close(self) -> None:
        self._file.close()
