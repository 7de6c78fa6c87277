"""The message for edges that bring one node different shapes."""

from collections.abc import Mapping, Sequence

from volnet.fields import AXES, SpecError
from volnet.geometry import format_shape
from volnet.spec.edges import Crop, Weighted
from volnet.spec.wiring import Wiring

_VERBS = {
    "sum": "sums",
    "mean": "averages",
    "product": "multiplies",
    "max": "takes the maximum of",
    "concat": "concatenates",
}


def combination(net: Wiring, node: str, shapes: Mapping[str, Sequence[int]]) -> str:
    """`node "m" sums "a" (8 x 4 x 4 x 4) and "b" (8 x 6 x 6 x 6)`"""
    parts = [f'"{name}" ({format_shape(shape)})' for name, shape in shapes.items()]
    return f'node "{node}" {_VERBS[net.nodes[node].combine]} {" and ".join(parts)}'


def channel_mismatch(net: Wiring, node: str, shapes: Mapping[str, Sequence[int]], stated: int) -> SpecError:
    """`shapes` are those of the edges at fault, which do not add up to the node's `stated` channels."""
    name = list(shapes)[-1]
    edge = net.edges[name]
    if net.nodes[node].joins(0):
        total = sum(shape[0] for shape in shapes.values())
        return SpecError(
            ("nodes", node, "channels"),
            f"{combination(net, node, shapes)} into {total} channels, but should have {stated}. "
            f'Write "channels: {total}".',
        )
    fix = f'Give both nodes the same "channels", or use a conv of size 1 after "{edge.source}".'
    if isinstance(edge, Weighted):
        fix = 'Give the edge and the node the same "channels".'
    if len(shapes) > 1:
        problem = f"{combination(net, node, shapes)}, whose channels differ"
    else:
        problem = (
            f'node "{node}" is {format_shape([stated, *shapes[name][1:]])}, but edge "{name}" brings '
            f'{format_shape(shapes[name])} from "{edge.source}"'
        )
    return SpecError(("edges", name), f"{problem}. {fix}")


def scale_mismatch(net: Wiring, node: str, shapes: Mapping[str, Sequence[int]], axis: int) -> SpecError:
    first, second = shapes
    return SpecError(
        ("edges", second),
        f"{combination(net, node, shapes)}, which are subsampled differently along {AXES[axis]}. "
        f'Give the paths to "{first}" and "{second}" the same pooling and upsampling.',
    )


def size_mismatch(
    net: Wiring, node: str, shapes: Mapping[str, Sequence[int]], excess: list[int]
) -> SpecError:
    """The first of the two edges in `shapes` is longer than the second by `excess` along z, y and x."""
    first, second = shapes
    fixes = {}
    for name, sign in ((first, 1), (second, -1)):
        edge = net.edges[name]
        surplus = [sign * amount for amount in excess]
        if isinstance(edge, Crop) and edge.offset:
            total = [a + b + c for a, b, c in zip(edge.offset, edge.end or edge.offset, surplus, strict=True)]
            if min(total) >= 0:
                fixes = {name: f'Change crop "{name}" to {_crop(total)}, or leave its offset out'}
                break
        if max(surplus) > 0:
            fixes[name] = f'Add a crop edge of {_crop([max(amount, 0) for amount in surplus])} after "{name}"'
    return SpecError(
        ("edges", next(iter(fixes))), f"{combination(net, node, shapes)}. {'. '.join(fixes.values())}."
    )


def _crop(total: list[int]) -> str:
    offset, end = [amount // 2 for amount in total], [amount - amount // 2 for amount in total]
    return f"{offset}" if offset == end else f'{offset} with "end: {end}"'
