"""The spec that is trained: a file's or a model's, with the command's options applied."""

import dataclasses
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from volnet.errors import InputError
from volnet.files.paths import is_same
from volnet.network.manifest import SPEC, is_model
from volnet.network.model import Model, read_model
from volnet.spec.load import Spec, load_spec, parse_spec
from volnet.spec.training import Names, Source
from volnet.training.data.project_labels import with_images
from volnet.training.options import USUAL_MINUTES, RunOptions, SpecOptions
from volnet.training.planning.text import plan_spec
from volnet.training.record import read_record
from volnet.training.stack_names import stack_names
from volnet.volumes import Name

_PLANNED = Path("model")  # the name of a planned spec


@dataclasses.dataclass(frozen=True)
class Origin:
    """What was named as the spec: a file, a shipped spec, or the folder of a `model` to train on from.

    Where nothing was, the spec was planned for `planned_minutes`.
    """

    path: Path
    model: Model | None = None
    planned_minutes: float | None = None

    @property
    def is_planned(self) -> bool:
        return self.planned_minutes is not None

    def is_model_in(self, folder: Path) -> bool:
        return self.model is not None and is_same(self.path, folder)


def resolve_spec(name: Name | None, run: RunOptions, options: SpecOptions) -> tuple[Spec, Origin]:
    options = with_images(options, planned=name is None)
    if bool(options.raw) != bool(options.labels):
        raise InputError("--raw and --labels go together. Give both, or list the volumes in the spec.")
    if name is None:
        return _planned(run, options)
    path, out = Path(name), run.out
    if out and path.name == SPEC and is_model(out) and path.parent.resolve() == Path(out).resolve():
        name = path = path.parent

    def read(overrides: list[str]) -> tuple[Spec, Model | None]:
        model = read_model(path, overrides) if is_model(path) else None
        return model.spec if model else load_spec(name, overrides), model

    # The volumes are put in once the nodes' names are known. Their entry is made first, for `--set`.
    overrides = ["data.train=[{raw: _, labels: _}]", "data.validation=[]"] if options.raw else []
    spec, model = read(overrides := overrides + _overrides(options))
    if options.source.meaning.per_section and (flat := _within_sections(spec)):
        spec, model = read(overrides + flat)
        graph = spec.graph
        if model and not all(
            spec.target.of(node).accepts(graph.nodes[node].channels) for node in graph.outputs
        ):
            raise InputError(
                f"{path} has channels for affinities along z, which --per-section leaves out. Train a "
                f"spec of its net instead, from its layers: --set train.start_from={path}"
            )
    if not spec.data.train and spec.train.steps != 0:
        raise InputError(
            f"{spec.where('data')}: There is nothing to train on. Give --raw and --labels, or list volumes "
            'under "data: {train: [...]}".'
        )
    return _with_sources(spec, options), Origin(path, model)


def _planned(run: RunOptions, options: SpecOptions) -> tuple[Spec, Origin]:
    if not options.raw:
        raise InputError("Give a SPEC, or else an image and its labels with --raw and --labels.")
    stacks = stack_names(options, ["input"], ["output"])
    named = [{key: _only(names, key) for key, names in each.items()} for each in stacks]
    begun = None if run.overwrite else read_record(Path(run.out or default_folder(_PLANNED.stem)))
    minutes = (begun and begun.planned_minutes) or options.minutes or USUAL_MINUTES
    spec = parse_spec(plan_spec(named, Path(), options.source, minutes), _PLANNED, _overrides(options))
    return spec, Origin(_PLANNED, planned_minutes=minutes)


def _only(names: Names, key: str) -> str:
    if not isinstance(names, str) and len(names) > 1:
        raise InputError(
            f"A planned net has one input and one output. Give --{key} no node's name, or a SPEC."
        )
    return names if isinstance(names, str) else next(iter(names.values()))


def default_folder(spec_name: str) -> Path:
    return Path("runs", spec_name)


def _overrides(options: SpecOptions) -> list[str]:
    overrides = list(options.overrides)
    if options.steps is not None or options.minutes is not None:  # either replaces the spec's whole budget
        overrides += ["train.steps=null", "train.minutes=null"]
    given = options.given()
    return overrides + [f"train.{key}={given[key]}" for key in ("steps", "minutes", "seed") if key in given]


def _within_sections(spec: Spec) -> list[str]:
    """The overrides after which no target compares one section with another."""
    targets = {f"target.outputs.{node}": target for node, target in spec.target.outputs.items()}
    if others := [node for node in spec.graph.outputs if node not in spec.target.outputs]:
        targets["target"] = spec.target.of(others[0])
    return [
        f"{place}.{key}={value}"
        for place, target in targets.items()
        for key, value in target.within_sections().items()
    ]


def _with_sources(spec: Spec, options: SpecOptions) -> Spec:
    """The options describe the training volumes. What the labels mean holds for validation too."""
    keys, stacks = options.source.spec_keys(), stack_names(options, spec.graph.inputs, spec.graph.outputs)
    meaning = {key: value for key, value in keys.items() if key in options.source.meaning.declared()}

    def updated(source: Source, new: dict[str, Any]) -> Source:
        return Source.model_validate(source.model_dump() | new)

    try:
        sources = {
            "train": tuple(updated(each, keys | names) for names in stacks for each in spec.data.train),
            "validation": tuple(updated(each, meaning) for each in spec.data.validation),
        }
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None
    return dataclasses.replace(spec, data=spec.data.model_copy(update=sources))
