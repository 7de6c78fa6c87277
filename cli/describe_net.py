"""What `volnet describe` prints for a spec or a model."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import click

from volnet.geometry import Triple, format_shape
from volnet.machine import format_bytes
from volnet.spec.load import load_spec
from volnet.spec.summary import summarise, to_dot

from .console import print_json, print_table


def describe_net(
    name: str, *, is_model: bool, overrides: Iterable[str], patch: Triple | None, as_json: bool, dot: bool
) -> None:
    stored: dict[str, Any] = {}
    if is_model:
        from volnet.network.model import read_model

        model = read_model(name, overrides)
        spec = model.spec
        stored = {
            "normalization": {
                node: each.model_dump(mode="json") for node, each in model.normalization.items()
            },
            "repaired_inputs": list(model.images),
            "voxel_size": model.voxel_size,
            "edge": model.edge,
            "output_attributes": model.outputs,
            "engines": model.engines,
        }
    else:
        spec = load_spec(name, overrides)
    if dot:
        click.echo(to_dot(spec, patch))
        return
    facts = {"kind": "model" if is_model else "spec"} | summarise(spec, patch) | stored
    if as_json:
        print_json(facts)
        return
    print_table([["Node", "Shape (c, z, y, x)", "Dilation", "Parameters", "Steps"], *_node_rows(facts)])
    click.echo()
    print_table(_net_rows(facts) + (_model_rows(facts) if is_model else []))


def _commas(values: Iterable[float]) -> str:
    return ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values)


def _node_rows(facts: dict[str, Any]) -> list[list[str]]:
    return [
        [
            name,
            format_shape(node["shape"]),
            _commas(node["dilation"]),
            f"{node['parameters']:>10,}",
            " > ".join(node["steps"]),
        ]
        for name, node in facts["nodes"].items()
    ]


def _net_rows(facts: dict[str, Any]) -> list[list[str]]:
    memory = {key: format_bytes(count) for key, count in facts["memory"].items()}
    operations = f"{facts['operations_per_voxel_in_patch']:,} in this patch"
    rows = [["Parameters", f"{facts['parameters']:,} ({memory['weights']})"]]
    if facts["field_of_view"]:
        rows.append(["Field of view", format_shape(facts["field_of_view"])])
    if valid := facts["valid_patches"]:
        rows.append(
            ["Valid patches", f"{_commas(valid['smallest'])} and up, in steps of {_commas(valid['step'])}"]
        )
        operations += f", and {facts['operations_per_voxel']:,} in large blocks"
        if set(facts["subsampling"]) != {1}:
            rows.append(["Subsampling", _commas(facts["subsampling"])])
    rows += [
        ["Patch shown", format_shape(facts["patch"])],
        ["Operations per voxel", operations],
        [
            "Memory",
            f"{memory['inference']} to predict this patch, and about {memory['training']} to train on it",
        ],
    ]
    return rows + [["Depends on the block", part] for part in facts["block_dependent"]]


def _model_rows(facts: dict[str, Any]) -> list[list[str]]:
    size = facts["voxel_size"]
    rows = [
        ["Voxel size", f"{format_shape(size)} nm" if size else "not known"],
        ["Volume edge", facts["edge"]],
    ]
    for node, scaling in facts["normalization"].items():
        bounds = f" {_commas(scaling['range'])}" if scaling["range"] else ""
        repairs = ", with repairs" * (node in facts["repaired_inputs"])
        rows.append([f'Input "{node}"', f"normalisation: {scaling['method']}{bounds}{repairs}"])
    for node, attributes in facts["output_attributes"].items():
        rows += [[f'Output "{node}"', f"{key}: {value}"] for key, value in attributes.items()]
    return [*rows, ["Engines", _engines(facts["engines"])]]


def _engines(plans: dict[str, str]) -> str:
    """One line for the plans of all layers and passes, each of which is an engine and perhaps its tile."""
    counts = Counter(plan.partition(" ")[0] for plan in plans.values())
    if not counts:
        return "none stored; they are chosen when the net runs"
    listed = ", ".join(f"{count} {engine}" for engine, count in counts.most_common())
    return f"{listed} (--json lists them by layer and pass)"
