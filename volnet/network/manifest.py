"""`model.json`: what a model folder says about itself. Reading it does not import PyTorch."""

import os
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, PositiveFloat

from volnet.errors import InputError
from volnet.files.records import RecordFormat
from volnet.network.folder import has_file, read_file
from volnet.spec.normalization import Normalization

FORMAT = RecordFormat(version=2, remedy="Copy the model again.", key="volnet_model")
MANIFEST, SPEC, WEIGHTS = "model.json", "spec.yaml", "weights.safetensors"


class Images(BaseModel):
    """What a model keeps of the repaired images that one of its inputs was trained on."""

    polarities: list[tuple[float, float]] = Field(default_factory=list)
    """Of each image that had one: see `inference.images.contrast`."""
    fades: bool = False
    """Whether any showed objects on a background whose brightness changes along z. That was not levelled."""


class Manifest(BaseModel):
    volnet_model: int = FORMAT.version
    normalization: dict[str, Normalization] = Field(default_factory=dict)
    images: dict[str, Images] = Field(default_factory=dict)
    """The inputs whose images are repaired. A model of version 1, or an imported one, has none."""
    voxel_size: tuple[PositiveFloat, PositiveFloat, PositiveFloat] | None = None
    outputs: dict[str, dict[str, Any]] = Field(default_factory=dict)
    edge: Literal["mirror", "valid"] = "mirror"
    engines: dict[str, str] = Field(default_factory=dict)
    files: dict[str, str] = Field(default_factory=dict)
    """The SHA-256 of each file that was written with this one."""


def is_model(path: str | os.PathLike[str]) -> bool:
    return has_file(Path(path), MANIFEST)


def read_manifest(folder: Path) -> Manifest:
    if not is_model(folder):
        if is_model(folder.parent):
            raise InputError(f"{folder} is one file of a model. Name its folder: {folder.parent}")
        problem = f"is not a model: it has no {MANIFEST}" if os.path.exists(folder) else "does not exist"  # noqa: PTH110
        raise InputError(f"{folder} {problem}. Name a folder that volnet train or volnet import-znn wrote.")
    return FORMAT.read(read_file(folder, MANIFEST), folder / MANIFEST, Manifest.model_validate)
