"""The spec of the 2D net that learns the painted sections, and its share of a run's budget."""

import dataclasses
from pathlib import Path

from volnet.network.manifest import is_model
from volnet.network.model import read_model
from volnet.spec.load import Spec, parse_spec
from volnet.spec.training import Names, Source
from volnet.training.data.sampling import patch_size
from volnet.training.options import USUAL_MINUTES, SourceOptions
from volnet.training.planning.text import plan_spec
from volnet.training.schedule import step_limit

_SHARE_OF_MINUTES = 0.2
_STEPS_FOR_EACH = 0.5  # of the 3D net, whose steps take longer
_BATCH, _LEAST_SIDE = 4, 128


def linked_outputs(spec: Spec) -> list[str]:
    """The outputs that learn from model labels. There are none unless one compares sections."""
    targets = {node: spec.target.of(node) for node in spec.graph.outputs}
    nodes = [node for node, target in targets.items() if target.weight and not target.classes]
    sparse = any(source.sparse for source in (*spec.data.train, *spec.data.validation))
    return nodes if sparse and any(targets[node].context[0] for node in nodes) else []


def teacher_spec(spec: Spec, folder: Path) -> Spec:
    """Planned for the data of `spec`, unless its run in `folder` has begun. It holds no labels out."""
    image, output, steps = spec.graph.inputs[0], linked_outputs(spec)[0], step_limit(spec.train)

    def single(source: Source) -> Source:
        names = {"raw": (source.raw, image), "labels": (source.labels, output), "mask": (source.mask, output)}
        return source.model_copy(update={key: _of_node(*each) for key, each in names.items()})

    sources = {group: tuple(map(single, getattr(spec.data, group))) for group in ("train", "validation")}
    scaling = {"normalize": spec.data.normalization(image), "normalize_inputs": {}}
    data = spec.data.model_copy(update={**sources, **scaling, "holdout": 0})
    budget = {
        "steps": steps and max(round(_STEPS_FOR_EACH * steps), 1),
        "minutes": spec.train.minutes and _SHARE_OF_MINUTES * spec.train.minutes,
    }
    if is_model(folder):
        planned = read_model(folder).spec
    else:
        first = next(source for source in (*data.train, *data.validation) if source.sparse)
        names = first.model_dump(include={"raw", "labels", "mask"}, exclude_none=True)
        options = SourceOptions.of(dict(first) | {"per_section": True})
        minutes = _SHARE_OF_MINUTES * (spec.train.minutes or USUAL_MINUTES)
        planned = parse_spec(plan_spec([names], Path(), options, minutes), Path("teacher"))
        planned = _with_smaller_patches(planned)
    shared = {"seed": spec.train.seed, "exchange": spec.train.exchange}
    return dataclasses.replace(planned, data=data, train=planned.train.model_copy(update=budget | shared))


def _with_smaller_patches(spec: Spec) -> Spec:
    """Several to a step, each augmented its own way, since there are few labels to learn from."""
    patch = spec.graph.patches.round_up([max(side // 3, min(side, _LEAST_SIDE)) for side in patch_size(spec)])
    return dataclasses.replace(spec, train=spec.train.model_copy(update={"patch": patch, "batch": _BATCH}))


def _of_node(names: Names | None, node: str) -> str | None:
    return names.get(node) if isinstance(names, dict) else names
