"""A net's graph as SVG, with no layout program: a row for each node, set in by its coarseness.

    +-- [down0]          conv 3,3,3      16 x 40 x 40 x 40
    |      [down1]       max_pool 2,2,2  16 x 20 x 20 x 20
    +-> [up0]            sum(...)        16 x 40 x 40 x 40

An edge to the next row goes straight down. Any other takes a lane on the left.
"""

import math
from collections.abc import Iterable

from volnet.geometry import format_shape
from volnet.report.markup import Markup, tag
from volnet.spec.load import Spec
from volnet.spec.summary import summarise

Span = tuple[int, int]

_ROW, _BOX, _LANE, _INDENT, _LETTER, _GAP = 36, 22, 12, 22, 7.3, 24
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


def draw_net(spec: Spec) -> Markup:
    nodes = summarise(spec)["nodes"]
    row_of = {name: row for row, name in enumerate(nodes)}
    spans: dict[Span, list[str]] = {}
    for name, edge in spec.graph.edges.items():
        spans.setdefault((row_of[edge.source], row_of[edge.target]), []).append(name)
    lanes = assign_lanes(span for span in spans if span[1] - span[0] > 1)
    margin = _LANE * (max(lanes.values(), default=-1) + 2)
    lefts: list[float] = [margin + _INDENT * indent for indent in _indents(spec)]
    width = _LETTER * max(map(len, nodes)) + 32

    def middle(row: int) -> float:
        return _ROW * (row + 1.3)

    parts = []
    for (first, last), names in spans.items():
        if (first, last) in lanes:
            lane, x, y = margin - _LANE * (lanes[first, last] + 1.5), lefts[last], middle(last) - 4
            path = f"M{lefts[first]},{middle(first) + 4:.1f} H{lane} V{y:.1f} H{x} m-5,-3 l5,3 l-5,3"
        else:
            start, x = (lefts[row] + width / 2 for row in (first, last))
            top, y = middle(first) + _BOX / 2, middle(last) - _BOX / 2
            path = f"M{start:.1f},{top:.1f} v5 H{x:.1f} V{y:.1f} m-3,-5 l3,5 l3,-5"
        parts.append(tag("path", tag("title", ", ".join(names)), d=path, class_="wire"))
    for row, name in enumerate(nodes):
        x, y = lefts[row], middle(row)
        parts.append(tag("rect", x=x, y=y - _BOX / 2, width=width, height=_BOX, rx=4, class_="box"))
        parts.append(tag("text", name, x=x + width / 2, y=y + 4, text_anchor="middle", class_="name"))

    right = max(lefts) + width
    for column in (
        ["Steps", *(" > ".join(node["steps"]) for node in nodes.values())],
        ["Channels, z, y, x", *(format_shape(node["shape"]) for node in nodes.values())],
        ["Parameters", *(f"{node['parameters']:,}" if node["parameters"] else "" for node in nodes.values())],
    ):
        for row, text in enumerate(column, -1):
            parts.append(
                tag("text", text, x=right + _GAP, y=middle(row) + 4, font_weight=600 if row < 0 else None)
            )
        right += _GAP + _LETTER * max(map(len, column))
    drawing = tag(
        "svg", parts, width=right + _GAP, height=middle(len(nodes)), role="img", aria_label="The net"
    )
    return tag("div", drawing, class_="wide")
