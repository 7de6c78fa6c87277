"""The axes and sizes of a net's inputs: as its file or the user states them, or else ones that suit it."""

from collections.abc import Mapping

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Triple, format_shape, triple
from volnet.network.onnx_import.layers import Misfit
from volnet.network.onnx_import.reading import OnnxNet
from volnet.network.onnx_import.translation import Translation
from volnet.spec.graph import Graph

Stated = Mapping[str, list[int | None]]
"""Each input's z, y and x, with None where it is free."""

_SPACE = {4: "yx", 5: "zyx"}
_TRIED = range(384, 384 + 64)  # the first suits any padded net, and one of the rest an unpadded one
_LEAST_CHECKED = 32


def input_axes(net: OnnxNet, given: str | None) -> dict[str, str]:
    if not net.inputs:
        raise InputError(f"{net.name} has no input. Export the net again.")
    axes = {}
    for name, shape in net.inputs.items():
        shown = " x ".join(str(size or "any") for size in shape) or "no axes"
        start = f'Input "{name}" of {net.name} has the shape {shown}'
        if len(shape) != len(given) if given else len(shape) not in (4, 5):
            raise InputError(
                f"{start}, and not {given or 'nczyx or ncyx'}. Give --axes with a letter for each."
            )
        axes[name] = given or _usual_axes(net, name, len(shape))
    return axes


def _usual_axes(net: OnnxNet, name: str, rank: int) -> str:
    """A net from Keras starts by moving its channels to the front."""
    moved = [0, rank - 1, *range(1, rank - 1)]
    for node in net.proto.graph.node:
        if (
            node.op_type == "Transpose"
            and name in node.input
            and [list(each.ints) for each in node.attribute] == [moved]
        ):
            return f"n{_SPACE[rank]}c"
    return f"nc{_SPACE[rank]}"


def stated_sizes(net: OnnxNet, axes: Mapping[str, str], patch: Triple | None) -> Stated:
    stated = {}
    for name, shape in net.inputs.items():
        stated[name] = sizes = [dict(zip(axes[name], shape, strict=True)).get(axis, 1) for axis in "zyx"]
        if patch and any(size not in (None, wanted) for size, wanted in zip(sizes, patch, strict=True)):
            shown = " x ".join(str(size or "any") for size in sizes)
            raise InputError(
                f"{net.name} takes an input of {shown}, and not {format_shape(patch)}. Leave out --patch, or "
                "export the net with an example of that size."
            )
    return {name: list(patch or sizes) for name, sizes in stated.items()}


def translate(
    net: OnnxNet, axes: Mapping[str, str], stated: Stated, known: Mapping[str, Triple]
) -> Translation:
    """Free axes get `known` sizes, or else ones at which the fewest windows leave voxels over."""

    def at(free: Triple) -> Translation:
        sizes = {
            name: triple(a or b for a, b in zip(own, known.get(name, free), strict=True))
            for name, own in stated.items()
        }
        return Translation(net, axes, sizes)

    is_free = np.any([[size is None for size in own] for own in stated.values()], 0)
    if known or not is_free.any():
        return at((1, 1, 1))
    uneven = {}
    for size in _TRIED:
        try:
            uneven[size] = (translation := at(triple(size))).survey.uneven * is_free
        except Misfit:
            continue
        if not uneven[size].any():
            return translation
        if not np.min(list(uneven.values()), 0).any():
            break
    return at(
        triple(min(uneven, key=lambda size: uneven[size][axis], default=_TRIED[0]) for axis in range(3))
    )


def sizes_to_check(graph: Graph, stated: Stated, translation: Translation) -> dict[str, Triple]:
    """Small along free axes, which also shows that the translation holds at another size."""
    fit, first = graph.fit, graph.inputs[0]
    steps = np.maximum(
        -(np.subtract(fit.smallest, _LEAST_CHECKED) // fit.step), 2 if graph.block_dependent else 1
    )
    small = np.minimum(fit.smallest + steps * fit.step, translation.sizes[first])
    return graph.input_sizes([own or int(size) for own, size in zip(stated[first], small, strict=True)])
