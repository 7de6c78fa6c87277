"""From a command's arguments to the spec that is trained."""

import dataclasses
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from volnet.errors import InputError
from volnet.network.manifest import SPEC, is_model
from volnet.network.model import Model, read_model
from volnet.spec.load import Spec, load_spec
from volnet.spec.training import Names, Source
from volnet.volumes import Name, relative_name

Given = Name | Sequence[Name] | Mapping[str, Name]
"""A volume, a volume for each node, or texts of the form `NODE=VOLUME`."""


@dataclasses.dataclass(frozen=True)
class Origin:
    """A model that was given in place of a spec."""

    folder: Path
    model: Model


def _model_named(spec: Name, out: Name | None) -> Path | None:
    """The model folder that stands in place of a spec, if one does."""
    path = Path(spec)
    if (
        out is not None
        and path.name == SPEC
        and is_model(out)
        and path.parent.resolve() == Path(out).resolve()
    ):
        return path.parent
    return path if is_model(path) else None


def read_request(
    name: Name,
    out: Name | None,
    source: Mapping[str, Any],
    budget: Mapping[str, Any],
    overrides: Iterable[str],
) -> tuple[Spec, Origin | None]:
    """The spec with all options applied, and the model if it came from one.

    `source` holds keys of the training volumes and `budget` those of `train`. None means not given.
    """
    source = {key: value for key, value in source.items() if value not in (None, (), [], False)}
    per_section = source.pop("per_section", False)
    if ("raw" in source) != ("labels" in source):
        raise InputError("--raw and --labels go together. Give both, or list the volumes in the spec.")
    # The volumes are put in once the nodes' names are known. Their entry is made first, for `--set`.
    changes = ["data.train=[{raw: _, labels: _}]", "data.validation=[]"] * ("raw" in source) + list(overrides)
    if (
        budget["steps"] is not None or budget["minutes"] is not None
    ):  # either replaces the spec's whole budget
        changes += ["train.steps=null", "train.minutes=null"]
    changes += [f"train.{key}={value}" for key, value in budget.items() if value is not None]
    folder = _model_named(name, out)
    origin = Origin(folder, read_model(folder, changes)) if folder else None
    spec = origin.model.spec if origin else load_spec(name, changes)
    if per_section and (flat := _within_sections(spec)):
        origin = Origin(folder, read_model(folder, changes + flat)) if folder else None
        spec = origin.model.spec if origin else load_spec(name, changes + flat)
        for node in spec.graph.outputs:
            if origin and not spec.target.of(node).accepts(spec.graph.nodes[node].channels):
                raise InputError(
                    f"{folder} has channels for affinities along z, which --per-section leaves out. Train a "
                    f"spec of its net instead, from its layers: --set train.start_from={folder}"
                )
    if not spec.data.train and spec.train.steps != 0:
        raise InputError(
            f"{spec.where('data')}: There is nothing to train on. Give --raw and --labels, or list volumes "
            'under "data: {train: [...]}".'
        )
    for key, nodes in (
        ("raw", spec.graph.inputs),
        ("labels", spec.graph.outputs),
        ("mask", spec.graph.outputs),
    ):
        if key in source:
            source[key] = _names(source[key], nodes, f"--{key}")
    try:
        meaning = {key: source[key] for key in ("foreground", "ignore_ids", "trust_labels") if key in source}
        sources = {
            group: tuple(
                Source.model_validate(each.model_dump() | keys) for each in getattr(spec.data, group)
            )
            for group, keys in (("train", source), ("validation", meaning))
        }
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None
    return dataclasses.replace(spec, data=spec.data.model_copy(update=sources)), origin


def _within_sections(spec: Spec) -> list[str]:
    """The changes that take the offsets across sections out of every target."""
    targets = {f"target.outputs.{node}": target for node, target in spec.target.outputs.items()}
    if set(spec.graph.outputs) - set(spec.target.outputs):
        targets["target"] = spec.target
    return [
        f"{place}.offsets={[list(offset) for offset in target.offsets if not offset[0]]}"
        for place, target in targets.items()
        if target.type != "classes" and any(z for z, _, _ in target.offsets)
    ]


def _names(given: Given, nodes: Sequence[str], flag: str) -> Names:
    if not isinstance(given, Mapping):
        texts = (
            [os.fspath(given)]
            if isinstance(given, str | os.PathLike)
            else [os.fspath(each) for each in given]
        )
        pairs = [text.partition("=") for text in texts]
        if len(texts) == 1 and not (pairs[0][1] and pairs[0][0] in nodes):  # a path may hold "=" too
            return relative_name(texts[0], Path.cwd())
        given = {node: name for node, equals, name in pairs if equals}
        if len(given) < len(texts):
            raise InputError(
                f"{flag} is given {len(texts)} times. Write it as NODE=VOLUME, once for each of: "
                f'{", ".join(nodes)}. To train on several volumes, list them under "data" in a spec.'
            )
    return {node: relative_name(os.fspath(name), Path.cwd()) for node, name in given.items()}
