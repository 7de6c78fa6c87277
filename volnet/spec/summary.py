"""The facts about a spec that `volnet describe` shows, and its graph in Graphviz's DOT."""

import math
from typing import Any

from volnet.geometry import Triple, format_shape
from volnet.spec import costs
from volnet.spec.edges import Weighted
from volnet.spec.graph import Graph
from volnet.spec.load import Spec
from volnet.spec.nodes import Node


def summarise(spec: Spec, patch: Triple | None = None) -> dict[str, Any]:
    """Shapes and costs are for `patch`, or else the spec's, or else the smallest.

    Facts about patches are None for a net whose output is reduced over space.
    """
    graph, patch = spec.graph, patch or spec.graph.patch or spec.train.patch
    reduced = not all(length.slope for node in graph.outputs for length in graph.fit.lengths[node])
    patches = None if reduced and not patch else graph.patches
    sizes = patches.input_sizes(patch or patches.smallest) if patches else None
    shapes = graph.shapes(sizes or graph.input_sizes(graph.fit.smallest))
    output = shapes[graph.outputs[0]][1:]
    return {
        "name": spec.name,
        "inputs": graph.inputs,
        "outputs": graph.outputs,
        "nodes": {
            name: {
                "shape": shapes[name],
                "dilation": graph.node_dilation(name),
                "parameters": costs.node_parameters(graph, name),
                "steps": _steps(graph, name),
            }
            for name in graph.nodes
        },
        "edges": {
            name: edge.model_dump(mode="json", by_alias=True) | {"dilation": graph.dilation(name)}
            for name, edge in graph.edges.items()
        },
        "parameters": costs.parameters(graph),
        "patch": output,
        "field_of_view": patches and patches.field_of_view(),
        "subsampling": patches and [float(scale) for scale in patches.scale(graph.outputs[0])],
        "valid_patches": patches and {"smallest": patches.smallest, "step": patches.step},
        "operations_per_voxel": patches and costs.operations_per_voxel(graph),
        "operations_per_voxel_in_patch": round(costs.operations(graph, shapes) / math.prod(output)),
        "memory": {
            "weights": costs.FLOAT * costs.parameters(graph),
            "inference": costs.inference_memory(graph, shapes),
            "training": costs.training_memory(graph, shapes, spec.train.batch),
        },
        "block_dependent": graph.block_dependent,
    }


def _edge_label(graph: Graph, name: str) -> str:
    edge = graph.edges[name]
    size = getattr(edge, "size", None) or getattr(edge, "offset", None)
    return f"{edge.type} {','.join(map(str, size))}" if size else edge.type


def _finish(node: Node) -> list[str]:
    steps = [f"{node.norm} norm"] if node.norm else []
    return steps if node.activation.is_identity else [*steps, str(node.activation)]


def _steps(graph: Graph, name: str) -> list[str]:
    """What a node does, in order: `["conv 3,3,3", "batch norm", "relu"]`."""
    node, edges = graph.nodes[name], [_edge_label(graph, edge) for edge in graph.into(name)]
    if len(edges) > 1:
        edges = [f"{node.combine}({'; '.join(edges)})"]
    return [*edges, *_finish(node)] or ["input"]


def to_dot(spec: Spec, patch: Triple | None = None) -> str:
    graph, nodes = spec.graph, summarise(spec, patch)["nodes"]
    ids = {name: f"n{index}" for index, name in enumerate(graph.nodes)}
    lines = [f"digraph {_quoted(spec.name)} {{", "  node [shape=box];"]
    for name, node in graph.nodes.items():
        steps = [node.combine] * (len(graph.into(name)) > 1) + _finish(node)
        label = _quoted(name, format_shape(nodes[name]["shape"]), ", ".join(steps))
        lines.append(f"  {ids[name]} [label={label}];")
    for name, edge in graph.edges.items():
        style = "bold" if isinstance(edge, Weighted) else "solid"
        label = _quoted(name, _edge_label(graph, name))
        lines.append(f"  {ids[edge.source]} -> {ids[edge.target]} [label={label}, style={style}];")
    return "\n".join([*lines, "}"])


def _quoted(*lines: str) -> str:
    """A DOT string in which every character stands for itself."""
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;", "\n": " ", "\r": " "})
    return '"' + "\\n".join(line.translate(escapes) for line in lines if line) + '"'
