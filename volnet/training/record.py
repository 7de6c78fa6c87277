"""What a model folder remembers of its training: how far it is, and its log."""

import io
import json
import os
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from volnet.files.recipe import Stamp
from volnet.files.records import Fields, RecordFormat
from volnet.network.model import read_extra

RECORD, STATE, LOG = "training.json", "training.safetensors", "log.jsonl"


def _from_version_1(fields: Fields) -> Fields:
    """Its recipe has other digests, which the run's output translates."""
    names = {"judged": "validated_step", "kept": "best_step", "rank": "best_score"}
    renamed = {names.get(name, name): value for name, value in fields.items()}
    return {"repairs": False, "recipe": Stamp("", fields["fingerprints"]), **renamed}


FORMAT = RecordFormat(2, "Copy the model again.", "volnet_training", {1: _from_version_1})


class Record(BaseModel):
    """`training.json`. It changes together with the weights."""

    volnet_training: int = FORMAT.version
    recipe: Stamp = Stamp("")
    origin: str | None = None
    """The digest of the model that the run began from, if it was given in place of a spec."""
    planned_minutes: float | None = None
    """Those that its spec was planned for, if it was. More of them later do not change the net."""
    repairs: bool = True
    """Whether images are repaired. A run that version 1 began goes on without."""
    model_labelled: bool = False
    """Whether it learns from a 2D net's labels. The `seconds` then begin with that net's."""
    step: int = 0
    seconds: float = 0
    validated_step: int = 0
    """The last step at which validation was due."""
    best_step: int = 0
    """The step whose weights the model holds."""
    best_score: float | None = None
    least_loss: float | None = None
    """The lowest of any validation, as is the score."""
    validation: dict[str, Any] = Field(default_factory=dict)
    """The loss of the model's weights, and their threshold and scores by output."""
    log_bytes: int = 0
    workers: int = Field(default=1, ge=1)
    """How many the state was saved from."""
    engines: list[dict[str, str]] = Field(default_factory=list)
    """The `Network.choices` of each rank above 0. Those of rank 0 are the model's."""


def read_record(folder: Path) -> Record | None:
    content = read_extra(folder, RECORD)
    return None if content is None else FORMAT.read(content, folder / RECORD, Record.model_validate)


class Log(io.FileIO):
    """`log.jsonl`: one object for each step and each validation. Lines past the last save are dropped."""

    def __init__(self, folder: Path, saved_bytes: int) -> None:
        super().__init__(os.fspath(folder / LOG), "a")
        self.truncate(min(saved_bytes, self.tell()))

    def append(self, **entry: Any) -> None:
        line = json.dumps(entry, allow_nan=False).encode() + b"\n"
        while line:  # a filling disk takes a part first, and fails only then
            line = line[self.write(line) :]

    def sync(self) -> int:
        """Make it durable, and return its length."""
        os.fsync(self.fileno())
        return os.fstat(self.fileno()).st_size
