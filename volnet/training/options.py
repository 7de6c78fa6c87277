"""The groups of options that `train` and `init` hand to this package. Reading them imports no PyTorch."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from volnet.network.runtime import Runtime
from volnet.options import OVERWRITE, REGION, Option, Options, number, option, text
from volnet.volumes.labels import LabelOptions
from volnet.volumes.options import ReadOptions

USUAL_MINUTES = 15.0  # of a planned spec

Volumes = tuple[str, ...] | dict[str, str]
"""A volume for each stack, texts of the form `NODE=VOLUME`, or a volume for each node."""


def _texts(given: Any) -> tuple[str, ...]:
    return (os.fspath(given),) if isinstance(given, str | os.PathLike) else tuple(given)


def _volumes(given: Any) -> Volumes:
    if isinstance(given, Mapping):
        return {node: text(name) for node, name in given.items()}
    return tuple(map(text, _texts(given)))


_VOLUMES = Option((), "", _volumes, "[NODE=]VOLUME", repeated=True)


@dataclass(frozen=True)
class SourceOptions(Options):
    """How an image and its labels are read."""

    region: str | None = REGION.field(help="Use labels only in this box of the image.")
    reading: ReadOptions = ReadOptions()
    meaning: LabelOptions = LabelOptions()
    zero: str | None = option(
        None,
        "What label 0 means: no object, nothing known, or objects that were not painted.",
        choices=("background", "unlabelled", "other"),
    )
    sparse: bool = option(
        False,
        "Only some sections are painted, in 2D: learn 3D objects from them. A plan finds that by itself.",
    )

    def spec_keys(self) -> dict[str, Any]:
        """Those that were given, as keys of an entry of `data.train`."""
        keys = {name: value for name, value in self.given().items() if name != "per_section"}
        return keys | ({"input_dtype": str(keys["input_dtype"])} if "input_dtype" in keys else {})


@dataclass(frozen=True)
class SpecOptions(Options):
    """What replaces values of the spec."""

    raw: Volumes = _VOLUMES.field(
        help="The image, instead of the spec's data. For several stacks, repeat it or give a pattern."
    )
    labels: Volumes = _VOLUMES.field(help="Its true labels, once for each --raw.")
    mask: Volumes = _VOLUMES.field(help="Use labels only where this is not 0.")
    source: SourceOptions = SourceOptions()
    steps: int | None = option(None, "Steps in all, over every resumption.", number(int), "N")
    minutes: float | None = option(None, "Minutes in all, over every resumption.", number(float), "M")
    seed: int | None = option(None, "Decides the first weights and all patches.", number(int), "N")
    overrides: tuple[str, ...] = option(
        (), "Change a value of the spec.", _texts, "KEY=VALUE", flag="--set", repeated=True
    )


@dataclass(frozen=True)
class RunOptions(Options):
    """Where and on what a spec is trained."""

    out: str | None = option(
        None, "The model's folder.  [default: runs/<spec name>, or runs/model]", text, "MODEL"
    )
    workers: int | None = option(
        None, "Train in N processes on this machine, each on its own batch.", number(int, 1), "N"
    )
    runtime: Runtime = Runtime()
    overwrite: bool = OVERWRITE.field()
