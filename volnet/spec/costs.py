"""What a net costs: parameters, operations and memory."""

import math
from fractions import Fraction

from volnet.errors import InputError
from volnet.geometry import format_shape
from volnet.machine import format_bytes, usable_memory
from volnet.spec.edges import Conv, Weighted
from volnet.spec.graph import Graph, Shapes

FLOAT = 4


def node_parameters(graph: Graph, name: str) -> int:
    """The values of a node's bias and norm, and of the weights held by the edges into it."""
    node = graph.nodes[name]
    held = [e for e in graph.into(name) if isinstance(graph.edges[e], Weighted) and graph.owner(e) == e]
    per_channel = bool(node.bias) + 2 * bool(node.norm)
    return per_channel * node.channels + sum(math.prod(graph.weight_shape(edge)) for edge in held)


def parameters(graph: Graph) -> int:
    return sum(node_parameters(graph, name) for name in graph.nodes)


def operations(graph: Graph, shapes: Shapes) -> int:
    """The multiplications and additions of one forward pass with direct convolution."""
    total = 0
    for name, edge in graph.edges.items():
        if isinstance(edge, Weighted):
            source = shapes[edge.source]
            places = graph.edge_shape(name, source) if isinstance(edge, Conv) else source
            total += 2 * math.prod(graph.weight_shape(name)) * math.prod(places[1:])
    return total


def operations_per_voxel(graph: Graph) -> int:
    """The same for each voxel of the first output, in a block so large that its context does not count."""
    density = {node: math.prod(each.slope for each in lengths) for node, lengths in graph.fit.lengths.items()}
    total = Fraction(0)
    for name, edge in graph.edges.items():
        if isinstance(edge, Weighted):
            places = density[edge.source] / Fraction(math.prod(edge.stride) if isinstance(edge, Conv) else 1)
            total += 2 * math.prod(graph.weight_shape(name)) * places
    return round(total / density[graph.outputs[0]])


def inference_memory(graph: Graph, shapes: Shapes) -> int:
    """The most bytes of float32 activations alive at once, with each freed after its last use.

    The node being computed counts twice, for the edge's result and the node's own.
    """
    size = {name: FLOAT * math.prod(shape) for name, shape in shapes.items()}
    alive = peak = sum(size[name] for name in graph.inputs)  # the caller holds these throughout
    for name, finished in graph.last_uses.items():
        if graph.into(name):
            alive += size[name]
            peak = max(peak, alive + size[name])
            alive -= sum(size[source] for source in finished if graph.into(source))
    return peak


def training_memory(graph: Graph, shapes: Shapes, batch: int = 1) -> int:
    """About the bytes that a step takes: activations kept for the gradient, weights and optimiser state."""
    kept = sum(math.prod(shape) * (1 + bool(graph.nodes[name].norm)) for name, shape in shapes.items())
    return batch * (FLOAT * kept + inference_memory(graph, shapes)) + 4 * FLOAT * parameters(graph)


def check_fits_in_memory(graph: Graph) -> None:
    """Refuse a net that this machine cannot run even on its smallest input."""
    weights = FLOAT * parameters(graph)
    shapes = graph.shapes(graph.input_sizes(graph.fit.smallest))
    activations = inference_memory(graph, shapes)
    if weights + activations > usable_memory():
        raise InputError(
            f"The net does not fit in this machine's {format_bytes(usable_memory())} of memory. Its weights "
            f"take {format_bytes(weights)}, and its smallest input, {format_shape(graph.fit.smallest)}, "
            f"takes {format_bytes(activations)} more. Use fewer channels, or smaller kernels and dilations.",
        )
