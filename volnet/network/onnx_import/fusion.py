"""Merge layers into as few nodes as a person would write, and name them.

conv -> + bias -> norm -> * factor -> relu        becomes        conv1: {norm: instance, activation: relu}
"""

import collections
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from volnet.network.module import state_key
from volnet.network.onnx_import.layers import Layer, Link, in_order
from volnet.spec.functions import Activation

_STEPS = ("bias", "norm", "activation")


def fuse(outputs: list[Layer]) -> None:
    """Each layer takes in the sources that nothing else reads."""
    layers = in_order(outputs)
    readers = collections.Counter(link.source for layer in layers for link in layer.links)

    def is_private(link: Link) -> bool:
        return link.keys["type"] == "identity" and bool(link.source.links) and readers[link.source] == 1

    for layer in layers:
        if layer.linear is not None and not (is_private(layer.links[0]) and _fold_linear(layer)):
            _spell_out_linear(layer)
        if len(layer.links) > 1:
            layer.links = [
                new for link in layer.links for new in (is_private(link) and _hoisted(layer, link)) or [link]
            ]
        elif layer.links and is_private(layer.links[0]):
            _continue(layer, layer.links[0].source)


def _steps(layer: Layer) -> list[int]:
    present = (layer.bias is not None, layer.norm, layer.activation)
    return [index for index in range(len(_STEPS)) if present[index]]


def _added(a: np.ndarray | None, b: np.ndarray | None) -> np.ndarray | None:
    return b if a is None else a if b is None else a + b


def _continue(layer: Layer, source: Layer) -> None:
    """Do the source's work in the layer, if the steps then come in a node's order."""
    first, last = min(_steps(layer), default=len(_STEPS)), max(_steps(source), default=0)
    if first > last or first == last == 0:
        layer.links, layer.combine, layer.bias = source.links, source.combine, _added(source.bias, layer.bias)
        layer.norm, layer.norm_state = layer.norm or source.norm, layer.norm_state or source.norm_state
        layer.activation = layer.activation or source.activation


def _hoisted(layer: Layer, link: Link) -> list[Link] | None:
    """The links of a source that can lead straight into the layer."""
    source = link.source
    if (
        not layer.combine
        and not source.combine
        and source.shape == layer.shape
        and _steps(source) in ([], [0])
    ):
        layer.bias = _added(layer.bias, source.bias)
        return source.links
    return (
        source.links
        if len(source.links) == 1 and not _steps(source) and source.links[0].weight is None
        else None
    )


def _fold_linear(layer: Layer) -> bool:
    """Into the source's norm or convolutions, which then have the layer's channels."""
    source, linear = layer.links[0].source, layer.linear
    assert linear is not None

    def mapped(values: np.ndarray, axis: int = 0) -> np.ndarray:
        last = np.moveaxis(values, axis, -1)
        return np.moveaxis(last * linear if linear.ndim == 1 else last @ linear.T, -1, axis)

    def output_axis(link: Link) -> int | None:
        axis = {"conv": 0, "conv_transpose": 1}.get(link.keys["type"])
        whole = link.keys.get("groups", 1) == 1 or (axis == 0 and linear.ndim == 1)
        fits = axis is not None and link.weight is not None and link.weight.shape[axis] == source.channels
        return axis if whole and fits else None

    axes = list(map(output_axis, source.links))
    if linear.ndim == 1 and (linear == 1).all() and not source.norm:
        pass
    elif source.activation:
        return False
    elif source.norm and linear.ndim == 1:
        state = source.norm_state
        state |= {"weight": mapped(state["weight"]), "bias": _added(mapped(state["bias"]), layer.bias)}  # type: ignore[dict-item]
        layer.bias = None
    elif not source.norm and not source.combine and None not in axes:
        for link, axis in zip(source.links, axes, strict=True):
            link.weight = mapped(link.weight, axis)  # type: ignore[arg-type]
        source.bias = None if source.bias is None else mapped(source.bias)
        source.shape = layer.shape
    else:
        return False
    layer.linear = None
    return True


def _spell_out_linear(layer: Layer) -> None:
    linear, link, bias = layer.linear, layer.links[0], np.zeros(1) if layer.bias is None else layer.bias
    assert linear is not None
    layer.linear = None
    if linear.ndim == 1 and not np.ptp(linear) and not np.ptp(bias):
        activation = Activation(type="linear", args=(short(linear[0]), short(bias[0])))
        layer.bias, layer.activation = None, None if activation.is_identity else activation
    elif linear.ndim == 1:
        link.keys, link.weight = (
            {"type": "conv", "size": 1, "groups": len(linear)},
            linear.reshape(-1, 1, 1, 1, 1),
        )
    else:  # it picks or sums channels, which training is not to change
        link.keys, link.weight = {"type": "conv", "size": 1, "frozen": True}, linear[..., None, None, None]


def short(value: Any) -> float:
    """The number with the fewest digits that is the same float32."""
    return float(str(np.float32(value)))


def network_of(ends: Mapping[str, Layer]) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A spec's `network` and its state dict, from the fused layers that are its inputs and outputs."""
    layers, names = in_order(list(ends.values())), {layer: name for name, layer in ends.items()}
    taken, counts = set(ends), collections.Counter[str]()

    def unique(stem: str, numbered: bool) -> str:
        name = None if numbered else stem
        while name is None or name in taken:
            counts[stem] += 1
            name = f"{stem}{counts[stem]}" if numbered else f"{stem}_{counts[stem] + 1}"
        taken.add(name)
        return name

    nodes, edges, state = dict.fromkeys(ends), {}, dict[str, np.ndarray]()
    for layer in layers:
        name = names[layer] = names.get(layer) or unique(_kind(layer), True)
        keys = {"channels": layer.channels, "bias": layer.bias is not None, **layer.combine, **layer.norm}
        nodes[name] = keys | ({"activation": layer.activation} if layer.activation else {})
        state |= {state_key(name, f"norm.{key}"): values for key, values in layer.norm_state.items()}
        if layer.bias is not None:
            state[state_key(name, "bias")] = layer.bias
        for link in layer.links:
            source = names[link.source]
            edge = unique(
                re.sub(r"\W+", "_", link.name or f"{source}_to_{name}").strip("_")[-100:] or "edge", False
            )
            edges[edge] = {"from": source, "to": name, **link.keys}
            if link.weight is not None:
                state[state_key(edge, "weight")] = link.weight
    return {"nodes": nodes, "edges": edges}, state


def _kind(layer: Layer) -> str:
    if len(layer.links) > 1:
        return layer.combine.get("combine", "sum")
    if (kind := layer.links[0].keys["type"]) != "identity":
        return {"conv_transpose": "up", "upsample": "up"}.get(kind, kind.rpartition("_")[2])
    return "norm" if layer.norm else layer.activation.type if layer.activation else "copy"
