"""A checked spec as readable YAML, with its template expanded and one line for each node and edge."""

import math
import re
from typing import Any

import yaml

from volnet.fields import AXES
from volnet.spec.edges import Edge, Strided
from volnet.spec.graph import Graph
from volnet.spec.load import Spec
from volnet.spec.schema import VERSION


class _Line(dict[str, Any]):
    """A mapping written on one line."""


class _Dumper(yaml.SafeDumper):
    """Writes lists of plain values, and each `_Line`, on one line."""


def _represent_list(dumper: _Dumper, items: list[Any]) -> yaml.Node:
    flat = not any(isinstance(item, dict) for item in items)
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=flat)


def _represent_text(dumper: _Dumper, text: str) -> yaml.Node:
    """Quote whatever the spec reader might take for another type, which is more than PyYAML would."""
    plain = re.fullmatch(r"[A-Za-z_/][\w/.-]*", text) and text.lower() not in ("null", "true", "false")
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style=None if plain else '"')


_Dumper.add_representer(list, _represent_list)
_Dumper.add_representer(str, _represent_text)
_Dumper.add_representer(
    _Line, lambda dumper, line: dumper.represent_mapping("tag:yaml.org,2002:map", line, True)
)


def dump_spec(spec: Spec) -> str:
    """The training sections are written in full, so that a later change of a default leaves a model alone."""
    document = {"volnet": VERSION, "name": spec.name, "network": network_section(spec.graph)}
    for section in ("data", "target", "train"):
        document[section] = getattr(spec, section).model_dump(mode="json", exclude_none=True)
    return yaml.dump(document, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=math.inf)


def network_section(graph: Graph) -> dict[str, Any]:
    # Inputs and outputs keep their order, since the first of each has a meaning.
    inner = [name for name in graph.nodes if graph.into(name) and graph.out_of(name)]
    return {
        "nodes": {name: _node_line(graph, name) for name in (*graph.inputs, *inner, *graph.outputs)},
        "edges": {name: _edge_line(edge) for name, edge in graph.edges.items()},
    } | ({"patch": list(graph.patch), "halo": list(graph.halo)} if graph.patch else {})


def _node_line(graph: Graph, name: str) -> _Line:
    line = _Line(graph.nodes[name].model_dump(mode="json", exclude_defaults=True))
    if line["bias"] == graph.is_convolved(name):
        del line["bias"]
    if "axis" in line:
        line["axis"] = AXES[line["axis"]]
    return line


def _edge_line(edge: Edge) -> _Line:
    full = edge.model_dump(mode="json", by_alias=True)
    changed = edge.model_dump(mode="json", by_alias=True, exclude_defaults=True)
    line = _Line({key: full[key] for key in ("type", "from", "to")})
    line |= ({"size": changed["size"]} if "size" in changed else {}) | changed
    if isinstance(edge, Strided):
        line["stride"] = full["stride"]
        if edge.stride == edge.size:
            del line["stride"]
    if "end" in line and line["end"] == line["offset"]:
        del line["end"]
    if "axes" in line:
        line["axes"] = [AXES[axis] for axis in sorted(line["axes"])]
    return line
