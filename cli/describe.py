"""`volnet describe`"""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

import click

from volnet.commands.describe import DescribeOptions, describe
from volnet.geometry import format_shape
from volnet.machine import format_bytes
from volnet.segmentation.learned.model import ATTRIBUTE
from volnet.volumes.orientation import ORIENTATION, Orientation

from . import options
from .console import print_json, print_table, progress_bar
from .job_status import job_rows

Facts = dict[str, Any]
Rows = Iterator[list[str]]


@click.command("describe")
@click.argument("name", metavar="SPEC|MODEL|VOLUME")
@options.as_json
@options.declared(DescribeOptions)
def command(name: str, as_json: bool, **given: Any) -> None:
    """Show what a spec, a model or a volume holds.

    For a net: each node's shape, dilation and parameters, the field of view, the valid patch sizes, the
    operations and the memory. For a volume: its shape, type, voxel size, chunks and values. For an
    output that is being written: its stage, the share done, the failures and the time left.

    \b
    Examples:
      volnet describe unet --patch 64
      volnet describe runs/unet --dot | dot -Tsvg > unet.svg
      volnet describe em.h5:/raw --json
    """
    if given["dot"] and as_json:
        raise click.UsageError("Give either --dot or --json.")
    with progress_bar() as progress:
        facts = describe(name, progress=progress, **given)
    if as_json:
        print_json(facts)
    elif "dot" in facts:
        click.echo(facts["dot"])
    elif "nodes" in facts:
        print_table([*_node_rows(facts)])
        click.echo()
        print_table([*_net_rows(facts), *(_model_rows(facts) if facts["kind"] == "model" else ())])
    elif not facts["finished"]:
        print_table([*(_volume_rows(facts) if "shape" in facts else [["output", name]]), *job_rows(facts)])
    elif facts["kind"] == "graph":
        print_table([*_graph_rows(facts)])
    else:
        replacement = job_rows(facts["replacement"], "replacement") if facts["replacement"] else ()
        print_table([*_volume_rows(facts), *_value_rows(facts), *replacement])


def _commas(values: Iterable[float]) -> str:
    return ",".join(f"{value:g}" if isinstance(value, float) else str(value) for value in values)


def _attribute(key: str, value: Any) -> str:
    return (
        "a learned model (--json lists its weights)"
        if key == ATTRIBUTE and isinstance(value, dict)
        else str(value)
    )


def _node_rows(facts: Facts) -> Rows:
    yield ["Node", "Shape (c, z, y, x)", "Dilation", "Parameters", "Steps"]
    for name, node in facts["nodes"].items():
        shape, steps = format_shape(node["shape"]), " > ".join(node["steps"])
        yield [name, shape, _commas(node["dilation"]), f"{node['parameters']:>10,}", steps]


def _net_rows(facts: Facts) -> Rows:
    weights, inference, training = (
        format_bytes(facts["memory"][use]) for use in ("weights", "inference", "training")
    )
    operations = f"{facts['operations_per_voxel_in_patch']:,} in this patch"
    yield ["Parameters", f"{facts['parameters']:,} ({weights})"]
    if facts["field_of_view"]:
        yield ["Field of view", format_shape(facts["field_of_view"])]
    if valid := facts["valid_patches"]:
        yield ["Valid patches", f"{_commas(valid['smallest'])} and up, in steps of {_commas(valid['step'])}"]
        operations += f", and {facts['operations_per_voxel']:,} in large blocks"
        if set(facts["subsampling"]) != {1}:
            yield ["Subsampling", _commas(facts["subsampling"])]
    yield ["Patch shown", format_shape(facts["patch"])]
    yield ["Operations per voxel", operations]
    yield ["Memory", f"{inference} to predict this patch, and about {training} to train on it"]
    yield from (["Depends on the block", part] for part in facts["block_dependent"])


def _model_rows(facts: Facts) -> Rows:
    yield ["Voxel size", f"{format_shape(facts['voxel_size'])} nm" if facts["voxel_size"] else "not known"]
    yield ["Volume edge", facts["edge"]]
    for node, scaling in facts["normalization"].items():
        bounds = f" {_commas(scaling['range'])}" if scaling["range"] else ""
        repairs = ", with repairs" * (node in facts["repaired_inputs"])
        yield [f'Input "{node}"', f"normalisation: {scaling['method']}{bounds}{repairs}"]
    for node, attributes in facts["output_attributes"].items():
        yield from (
            [f'Output "{node}"', f"{key}: {_attribute(key, value)}"] for key, value in attributes.items()
        )
    # Each layer and pass has a plan, which is an engine and perhaps its tile.
    counts = Counter(plan.partition(" ")[0] for plan in facts["engines"].values())
    if listed := ", ".join(f"{count} {engine}" for engine, count in counts.most_common()):
        yield ["Engines", f"{listed} (--json lists them by layer and pass)"]
    else:
        yield ["Engines", "none stored; they are chosen when the net runs"]


def _graph_rows(facts: Facts) -> Rows:
    yield ["graph", facts["name"]]
    yield ["of a volume of", f"{format_shape(facts['shape'])} (z, y, x)"]
    yield ["contacts", f"{facts['contacts']:,}"]
    yield ["shards", f"{facts['shards']:,}"]


def _volume_rows(facts: Facts) -> Rows:
    size, offset = facts["voxel_size"], facts["offset"]
    channel = "" if facts["channels"] == 1 else "colour, " if facts["colour"] else "channel, "
    yield ["volume", facts["name"] + (f" ({facts['format']})" if facts["finished"] else "")]
    yield ["shape", f"{format_shape(facts['array_shape'])} ({channel}z, y, x)"]
    yield ["type", f"{facts['dtype']}, {format_bytes(facts['bytes'])} in memory"]
    yield ["voxel size", f"{format_shape(size)} nm" if size else "not stated"]
    if offset:
        yield ["offset", f"{', '.join(f'{start:.12g}' for start in offset)} {'nm' if size else 'voxels'}"]
    for key, value in facts["attrs"].items():  # offsets as --offsets takes them, and anything else as it is
        value = str(Orientation(**value)) if key == ORIENTATION else value
        nested = isinstance(value, list) and all(isinstance(row, list) for row in value)
        yield [key, " ".join(",".join(map(str, row)) for row in value) if nested else _attribute(key, value)]


def _value_rows(facts: Facts) -> Rows:
    values = " to ".join(_commas([end]) for end in facts["range"] or ()) or "none that is finite"
    if facts["not_finite"]:
        values += f", and {facts['not_finite']} NaN or infinite"
    yield ["chunks", format_shape(facts["chunks"]) if facts["chunks"] else "none"]
    yield ["values", values + ", in a sample" * facts["sampled"]]
    yield ["seems to be", facts["kind"]]
