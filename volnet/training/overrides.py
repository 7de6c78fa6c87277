"""The spec that is trained: a file's or a model's, with the command's options applied."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from pydantic import ValidationError

from volnet.errors import InputError
from volnet.files.paths import is_same
from volnet.network.manifest import SPEC, is_model
from volnet.network.model import Model, read_model
from volnet.spec.load import Spec, load_spec
from volnet.spec.training import Names, Source
from volnet.training.options import SpecOptions, Volumes
from volnet.volumes import Name, relative_name


@dataclasses.dataclass(frozen=True)
class Origin:
    """What was named as the spec: a file, a shipped spec, or the folder of a `model` to train on from."""

    path: Path
    model: Model | None = None

    def is_model_in(self, folder: Path) -> bool:
        return self.model is not None and is_same(self.path, folder)


def resolve_spec(name: Name, out: Name | None, options: SpecOptions) -> tuple[Spec, Origin]:
    if bool(options.raw) != bool(options.labels):
        raise InputError("--raw and --labels go together. Give both, or list the volumes in the spec.")
    path = Path(name)
    if out and path.name == SPEC and is_model(out) and path.parent.resolve() == Path(out).resolve():
        name = path = path.parent

    def read(overrides: list[str]) -> tuple[Spec, Model | None]:
        model = read_model(path, overrides) if is_model(path) else None
        return model.spec if model else load_spec(name, overrides), model

    spec, model = read(overrides := _overrides(options))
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


def _overrides(options: SpecOptions) -> list[str]:
    # The volumes are put in once the nodes' names are known. Their entry is made first, for `--set`.
    overrides = ["data.train=[{raw: _, labels: _}]", "data.validation=[]"] if options.raw else []
    overrides += options.overrides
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
    keys, graph = options.source.spec_keys(), spec.graph
    for key, nodes in (("raw", graph.inputs), ("labels", graph.outputs), ("mask", graph.outputs)):
        if given := getattr(options, key):
            keys[key] = _names(given, nodes, f"--{key}")
    meaning = {key: value for key, value in keys.items() if key in options.source.meaning.declared()}
    try:
        sources = {
            part: tuple(Source.model_validate(each.model_dump() | new) for each in getattr(spec.data, part))
            for part, new in (("train", keys), ("validation", meaning))
        }
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]} is {first['input']!r}. {first['msg']}.") from None
    return dataclasses.replace(spec, data=spec.data.model_copy(update=sources))


def _names(given: Volumes, nodes: Sequence[str], flag: str) -> Names:
    if isinstance(given, tuple):
        pairs = [text.partition("=") for text in given]
        if len(given) == 1 and not (pairs[0][1] and pairs[0][0] in nodes):  # a path may hold "=" too
            return relative_name(given[0], Path.cwd())
        given = {node: name for node, equals, name in pairs if equals}
        if len(given) < len(pairs):
            raise InputError(
                f"{flag} is given {len(pairs)} times. Write it as NODE=VOLUME, once for each of: "
                f'{", ".join(nodes)}. To train on several volumes, list them under "data" in a spec.'
            )
    return {node: relative_name(name, Path.cwd()) for node, name in given.items()}
