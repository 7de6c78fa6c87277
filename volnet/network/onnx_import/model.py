"""A model from an ONNX net and from what its file does not say."""

import json
import logging
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from volnet.errors import InputError, did_you_mean
from volnet.files.recipe import Recipe
from volnet.geometry import Box, Spacing, Triple, format_shape, triple
from volnet.network.model import Model, check_finite
from volnet.network.module import Network
from volnet.network.onnx_import import reference
from volnet.network.onnx_import.exported import Exported, exported_facts
from volnet.network.onnx_import.fusion import fuse, network_of
from volnet.network.onnx_import.meaning import Meaning, Output, interpreted
from volnet.network.onnx_import.reading import OnnxNet
from volnet.network.onnx_import.sizes import input_axes, sizes_to_check, stated_sizes, translate
from volnet.network.onnx_import.translation import Translation
from volnet.network.output import write_import
from volnet.spec.document import Keys
from volnet.spec.dump import dump_spec
from volnet.spec.graph import Graph
from volnet.spec.load import build_spec
from volnet.spec.normalization import Normalization

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Facts:
    """As the options of `import-onnx` with these names. If there are `outputs`, the others are dropped."""

    axes: str | None = None
    normalization: Normalization | None = None
    outputs: Mapping[str, Meaning] = field(default_factory=dict)
    patch: Triple | None = None
    """The size of the input."""
    halo: Triple | None = None
    voxel_size: Spacing | None = None
    tolerance: float | None = None


def imported_model(net: OnnxNet, facts: Facts, *, check: bool = True) -> Model:
    """With `check`, it is refused unless it agrees with ONNX Runtime."""
    for name in facts.outputs.keys() - net.outputs:
        raise InputError(f'{net.name} has no output "{name}". {did_you_mean(name, net.outputs)}')
    axes, exported = input_axes(net, facts.axes), exported_facts(net)
    stated = stated_sizes(net, axes, facts.patch)
    translation = translate(net, axes, stated, exported.sizes)
    model = _completed(net, Translation(net, axes, translation.sizes), facts, exported, stated)
    if check:
        bare = _model(
            net, translation, {name: Output(y.layer, {}) for name, y in translation.outputs.items()}
        )
        sizes = sizes_to_check(bare.spec.graph, stated, translation)
        found = reference.check(net, translation, bare, sizes, facts.tolerance or reference.TOLERANCE)
        log.info("The net agrees with ONNX Runtime to %.1g.", found)
    return model


def _completed(
    net: OnnxNet, translation: Translation, facts: Facts, exported: Exported, stated: Mapping[str, list[Any]]
) -> Model:
    flat = all("z" not in each.axes for each in translation.inputs.values())
    outputs = {}
    for name, meaning in (facts.outputs or dict.fromkeys(net.outputs, Meaning())).items():
        layer = translation.outputs[name].layer
        outputs[name] = interpreted(layer, meaning, f'Output "{name}" of {net.name}', flat=flat)
        if meaning == Meaning() and name in exported.outputs:
            outputs[name] = Output(layer, *exported.outputs[name])
    scalings = (
        dict.fromkeys(net.inputs, facts.normalization) if facts.normalization else exported.normalization
    )
    if not scalings and any(meaning.target for meaning in facts.outputs.values()):
        raise InputError(
            f"{net.name} does not say how its input is scaled, and a prediction is wrong without that. Give "
            "--normalize, as the images were scaled in training."
        )
    model = _model(net, translation, outputs, scalings)
    graph = model.spec.graph
    if graph.block_dependent and not _is_reduced(graph):
        if None not in stated[graph.inputs[0]]:
            patch = triple(graph.shapes(translation.sizes)[graph.outputs[0]][1:])
            model = _at_patch(model, patch, _halo(graph, patch, facts.halo))
        elif exported.patch:
            model = _at_patch(model, *exported.patch)
        elif not exported.sizes:
            reason = (
                f"{net.name} takes any size, yet its result depends on it, by {graph.block_dependent[0]}."
            )
            remedy = "Give --patch with the size of its input in training"
            if any(meaning.target for meaning in facts.outputs.values()):
                raise InputError(f"{reason} {remedy}.")
            log.warning(f"{reason} {remedy}, or else blocks of a fixed size are used.")
    unknown = {node: Normalization(method="unknown") for node in graph.inputs if node not in scalings}
    return replace(
        model,
        normalization=model.normalization | unknown,
        voxel_size=facts.voxel_size or exported.voxel_size,
        images={} if facts.normalization else exported.images,
        edge=exported.edge,
    )


def _model(
    net: OnnxNet, translation: Translation, outputs: Mapping[str, Output], scalings: Mapping[str, Any] = {}
) -> Model:
    """This uses up the translation's layers."""
    ends = {name: each.layer.then() for name, each in outputs.items()}  # since no edge may leave an output
    fuse(list(ends.values()))
    network, state = network_of({name: each.layer for name, each in translation.inputs.items()} | ends)
    sections: dict[str, Any] = {"name": Path(net.name).stem[:200] or "net", "network": network}
    if scalings:
        first = next(iter(scalings.values()))
        others = {node: each for node, each in scalings.items() if each != first}
        sections["data"] = {"normalize": first, "normalize_inputs": others}
    if targets := {name: each.target for name, each in outputs.items() if each.target}:
        sections["target"] = next(iter(targets.values())) if len(outputs) == 1 else {"outputs": targets}
    spec = build_spec(Keys(f"{net.name} cannot be imported", sections), Path(net.name))
    weights = {}
    for key, like in Network(spec.graph).state_dict().items():
        values = np.array(state.get(key, 0))  # only a batch norm's count is missing
        if values.shape != like.shape:
            raise InputError(
                f'{net.name} is malformed: it has {format_shape(values.shape)} values for "{key}", which '
                f"needs {format_shape(like.shape)}. Export the net again."
            )
        weights[key] = torch.from_numpy(np.ascontiguousarray(values)).to(like.dtype).reshape(like.shape)
    check_finite(weights, net.name)
    return Model(spec, weights, outputs={name: each.stamp for name, each in outputs.items()})


def _is_reduced(graph: Graph) -> bool:
    return not all(length.slope for node in graph.outputs for length in graph.fit.lengths[node])


def _halo(graph: Graph, patch: Triple, given: Triple | None) -> Triple:
    """By default an eighth of the patch, or as far as padding reaches if that is less."""
    if given and any(2 * halo >= size for halo, size in zip(given, patch, strict=True)):
        raise InputError(
            f"--halo {','.join(map(str, given))} leaves nothing of a patch whose output is "
            f"{format_shape(patch)}. Give less than half of that."
        )
    patches = graph.patches
    halo = given or np.minimum(np.floor_divide(patch, 8), np.negative(patches.cover(Box.of((1, 1, 1))).start))
    scales = np.array([patches.scale(node) for node in (*graph.inputs, *graph.outputs)])
    coarsest = (scales / patches.scale(graph.outputs[0])).max(0)  # blocks keep to every output's voxels
    wider = -(np.negative(halo) // coarsest) * coarsest
    return triple(map(int, np.where(2 * wider < patch, wider, halo // coarsest * coarsest)))


def _at_patch(model: Model, patch: Triple, halo: Triple) -> Model:
    graph, train = model.spec.graph, model.spec.train.model_copy(update={"patch": patch})
    nodes = {name: graph.nodes[name] for name in (*graph.inputs, *graph.outputs, *graph.nodes)}
    fixed = Graph(nodes, graph.edges, patch=patch, halo=halo)
    return replace(model, spec=replace(model.spec, graph=fixed, train=train))


def write_imported(model: Model, out: Path, inputs: Iterable[Path] = (), *, overwrite: bool = False) -> None:
    """`inputs` are the files that it came from."""
    described = [
        model.voxel_size,
        model.outputs,
        {node: each.model_dump() for node, each in model.normalization.items()},
    ]
    values = {"weights": model.digest(), "spec": dump_spec(model.spec), "description": json.dumps(described)}
    if write_import(out, model, Recipe("import-onnx", 1, values=values), inputs, overwrite=overwrite):
        log.info("Wrote %s.", out)
    else:
        log.info("%s is already imported from this net.", out)
