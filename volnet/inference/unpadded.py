"""Rewrite a padded net so that it computes only the voxels that a block keeps.

What padding touches is thrown away, yet a padded layer computes it. The rewritten net has the same weights
and gives the same values, from layers that shrink towards the output:

    padded    | x x o o o o x x |        unpadded    | o o o o o o o o |
              | x x o o o o x x |                      | o o o o o o |
              | x x o o o o x x |                        | o o o o |
"""

import math

from volnet.geometry import Box, triple
from volnet.inference.layout import hull
from volnet.spec.edges import Crop, Edge
from volnet.spec.graph import Graph
from volnet.spec.nodes import Node
from volnet.spec.windows import Spread


def unpadded(graph: Graph) -> Graph:
    """A net with the same grids and state dict. It is `graph` itself where there is nothing to gain."""
    sliding = {name: each for name, each in graph.windows.items() if not isinstance(each[0], Spread)}
    same = {name for name in sliding if getattr(graph.edges[name], "padding", "valid") != "valid"}
    always_padded = any(max(w.before, w.after) > 0 for name in sliding.keys() - same for w in sliding[name])
    if graph.block_dependent or always_padded or not same:
        return graph
    nodes = {name: graph.nodes[name] for name in (*graph.inputs, *graph.outputs, *graph.nodes)}  # in order
    edges, boxes = dict[str, Edge](), _needed_boxes(graph)

    def crop(name: str, source: str, target: str, whole: Box, part: Box) -> None:
        end = triple(a - b for a, b in zip(whole.stop, part.stop, strict=True))
        offset = part.relative_to(whole).start
        edges[name] = Crop.model_validate({"from": source, "to": target, "offset": offset, "end": end})

    for name, edge in graph.edges.items():
        before, after = f"{name}\0before", f"{name}\0after"  # no spec has such names
        read = _reads(graph, name, boxes[edge.target])
        given = boxes[edge.target] if name in sliding else _gives(graph, name, read)
        changes: dict[str, object] = {"padding": "valid"} if name in same else {}
        if isinstance(edge, Crop):
            changes = {"offset": (0, 0, 0), "end": (0, 0, 0)}
        if read != boxes[edge.source]:
            nodes[before], changes["source"] = Node(channels=nodes[edge.source].channels), before
            crop(before, edge.source, before, boxes[edge.source], read)
        if given != boxes[edge.target]:
            channels = graph.edge_shape(name, read.shape)[0]
            nodes[after], changes["target"] = Node(channels=channels, bias=False), after
            crop(after, after, edge.target, given, boxes[edge.target])
        edges[name] = edge.model_copy(update=changes)
    return Graph(nodes, edges)


def _needed_boxes(graph: Graph) -> dict[str, Box]:
    """The voxels of each node that one step of the pooling grid needs, as the padded net counts them."""
    patches = graph.patches
    placed, period = patches.place(Box.of(patches.smallest)), Box.of(patches.step)
    boxes: dict[str, Box] = {}
    for node in reversed(graph.nodes):
        reads = [_reads(graph, edge, boxes[graph.edges[edge].target]) for edge in graph.out_of(node)]
        if node not in placed:
            boxes[node] = _in_whole_strides(graph, node, hull(reads))
            continue
        own = patches.on_grid(period, node).relative_to(placed[node])
        # An input's context must be equal on both sides, since that is how its place is worked out.
        wide = hull([own, *reads])
        sides = zip(own.start, wide.start, own.stop, wide.stop, strict=True)
        boxes[node] = own.grow(max(a - first, last - b) for a, first, b, last in sides)
    return boxes


def _in_whole_strides(graph: Graph, node: str, box: Box) -> Box:
    """Grown to what an upsampling into the node gives anyway, so that no crop parts it from the sum."""
    start, stop = [], []
    for axis in range(3):
        windows = [graph.windows[edge][axis] for edge in graph.into(node)]
        by = math.lcm(*(w.stride for w in windows if isinstance(w, Spread) and w.span == w.stride))
        start.append(box.start[axis] // by * by)
        stop.append(-(-box.stop[axis] // by) * by)
    return Box(triple(start), triple(stop))


def _reads(graph: Graph, edge: str, box: Box) -> Box:
    spans = [w.reads(a, b) for w, a, b in zip(graph.windows[edge], box.start, box.stop, strict=True)]
    return Box(triple(a for a, _ in spans), triple(b for _, b in spans))


def _gives(graph: Graph, edge: str, read: Box) -> Box:
    """What an upsampling makes of a box."""
    start = (a * window.stride for a, window in zip(read.start, graph.windows[edge], strict=True))
    return Box.of(graph.edge_shape(edge, read.shape)[1:], start)
