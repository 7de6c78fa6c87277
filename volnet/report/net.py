"""Where a page draws a net's graph, with no layout program: a row for each node, set in by its coarseness.

    +-- [down0]          conv 3,3,3      16 x 40 x 40 x 40
    |      [down1]       max_pool 2,2,2  16 x 20 x 20 x 20
    +-> [up0]            sum(...)        16 x 40 x 40 x 40

An edge to the next row goes straight down. Any other takes a lane on the left.
"""

import math
from collections.abc import Iterable
from typing import Any

from volnet.spec.load import Spec
from volnet.spec.summary import summarise

Span = tuple[int, int]

_ROW, _BOX, _LANE, _INDENT, _LETTER = 36, 22, 12, 22, 7.3
_MOST_INDENTS = 8


def assign_lanes(spans: Iterable[Span]) -> dict[Span, int]:
    """For each pair of rows, a lane from 0 that no overlapping pair has. Short ones lie innermost."""
    lanes: dict[Span, int] = {}
    for first, last in sorted(set(spans), key=lambda span: (span[1] - span[0], span)):
        taken = {lane for (a, b), lane in lanes.items() if a < last and first < b}
        lanes[first, last] = min(set(range(len(taken) + 1)) - taken)
    return lanes


def _indents(spec: Spec) -> list[int]:
    """Each node's rank by how far its voxels, or its filters' taps, lie apart."""
    graph = spec.graph
    apart = [
        math.prod(graph.patches.scale(node)) * math.prod(graph.node_dilation(node)) for node in graph.nodes
    ]
    return [min(sorted(set(apart)).index(each), _MOST_INDENTS) for each in apart]


def lay_out_net(spec: Spec) -> dict[str, Any]:
    """The spec's summary, with the nodes' "boxes" and the edges' "wires" as SVG paths. Row 0 is a heading."""
    summary = summarise(spec)
    row_of = {name: row for row, name in enumerate(summary["nodes"])}
    spans: dict[Span, list[str]] = {}
    for name, edge in spec.graph.edges.items():
        spans.setdefault((row_of[edge.source], row_of[edge.target]), []).append(name)
    lanes = assign_lanes(span for span in spans if span[1] - span[0] > 1)
    margin = _LANE * (max(lanes.values(), default=-1) + 2)
    lefts = [margin + _INDENT * indent for indent in _indents(spec)]
    tops = [_ROW * (row + 1.5) - _BOX / 2 for row in row_of.values()]
    width = round(_LETTER * max(map(len, row_of))) + 32

    def wire(first: int, last: int) -> str:
        if (first, last) in lanes:
            lane, x, y = margin - _LANE * (lanes[first, last] + 1.5), lefts[last], tops[last] + _BOX / 2 - 4
            return f"M{lefts[first]},{tops[first] + _BOX / 2 + 4} H{lane} V{y} H{x} m-5,-3 l5,3 l-5,3"
        start, end = (lefts[row] + width / 2 for row in (first, last))
        return f"M{start},{tops[first] + _BOX} v5 H{end} V{tops[last]} m-3,-5 l3,5 l3,-5"

    wires = [(wire(*span), names) for span, names in spans.items()]
    boxes = [(left, top, width, _BOX) for left, top in zip(lefts, tops, strict=True)]
    return summary | {"wires": wires, "boxes": boxes, "row": _ROW, "right": max(lefts) + width + 1}
