"""A net as ONNX operators. Crops and padding do not depend on the input's size, so any valid size runs."""

import functools
import math
from types import ModuleType
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike

from volnet.network.module import Network
from volnet.spec import edges
from volnet.spec.functions import Activation
from volnet.spec.windows import Window

_END = np.iinfo(np.int64).max
_PLAIN = {"relu": "Relu", "soft_sign": "Softsign", "sigmoid": "Sigmoid", "forward_sigmoid": "Sigmoid"}


class OnnxGraph:
    """Methods take and return the names of ONNX values."""

    def __init__(self, onnx: ModuleType, network: Network) -> None:
        self._onnx, self._network, self._graph = onnx, network, network.graph
        self._operators: list[Any] = []
        self._constants: list[Any] = []
        self._names, self._layer = set(self._graph.nodes), ""
        fit = self._graph.fit
        # Large enough that only a broadcast axis has size 1.
        self._shapes = self._graph.shapes(self._graph.input_sizes(np.add(fit.smallest, fit.step).tolist()))

    def build(self, name: str) -> Any:
        graph, helper = self._graph, self._onnx.helper
        for node in graph.nodes:
            if graph.into(node):
                self._operators.append(helper.make_node("Identity", [self._node(node)], [node]))

        def ends(nodes: tuple[str, ...]) -> list[Any]:
            shapes = {
                node: ["n", graph.nodes[node].channels, *(f"{node}_{a}" for a in "zyx")] for node in nodes
            }
            return [
                helper.make_tensor_value_info(n, self._onnx.TensorProto.FLOAT, s) for n, s in shapes.items()
            ]

        return helper.make_graph(
            self._operators, name, ends(graph.inputs), ends(graph.outputs), self._constants
        )

    def _fresh(self, kind: str) -> str:
        name = f"{self._layer}/{kind}_{len(self._names)}"
        while name in self._names:
            name += "_"
        self._names.add(name)
        return name

    def _op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = self._fresh(kind)
        self._operators.append(self._onnx.helper.make_node(kind, inputs, [name], name, **attributes))
        return name

    def _constant(self, value: ArrayLike | torch.Tensor, dtype: type = np.float32) -> str:
        plain = value.detach().numpy() if isinstance(value, torch.Tensor) else value
        array: np.ndarray = np.array(plain, dtype, order="C")
        self._constants.append(self._onnx.numpy_helper.from_array(array, name := self._fresh("constant")))
        return name

    def _integers(self, value: ArrayLike) -> str:
        return self._constant(value, np.int64)

    def _per_channel(self, value: torch.Tensor) -> str:
        return self._constant(value.view(-1, 1, 1, 1))

    def _node(self, name: str) -> str:
        parts = [self._edge(edge) for edge in self._graph.into(name)]
        self._layer = name
        x = self._combine(name, parts) if parts[1:] else parts[0]
        if (bias := self._network.bias(name)) is not None:
            x = self._op("Add", x, self._per_channel(bias))
        if (norm := self._network.norm(name)) is not None:
            x = self._norm(norm, x)
        return self._activate(self._graph.nodes[name].activation, x)

    def _edge(self, name: str) -> str:
        self._layer, edge = name, self._graph.edges[name]
        x, windows, dilations = edge.source, self._graph.windows[name], self._graph.dilation(name)
        strides = [window.stride for window in windows]
        pads = [max(w.before, 0) for w in windows] + [max(w.after, 0) for w in windows]
        match edge:
            case edges.Conv():
                kernel = self._constant(self._network.kernel(name))
                return self._op(
                    "Conv", self._crop(x, windows), kernel, strides=strides, pads=pads, dilations=dilations
                )
            case edges.ConvTranspose():
                kernel = self._constant(self._network.kernel(name))
                return self._op("ConvTranspose", x, kernel, strides=strides, pads=pads)
            case edges.MaxFilter() | edges.MaxPool():
                if any(pads):
                    widths = self._integers([0, 0, *pads[:3], 0, 0, *pads[3:]])
                    x = self._op("Pad", x, widths, self._constant(-math.inf))
                return self._op("MaxPool", x, kernel_shape=edge.size, strides=strides, dilations=dilations)
            case edges.AveragePool():
                return self._op("AveragePool", x, kernel_shape=edge.size, strides=strides)
            case edges.Upsample():
                return self._op("Resize", x, "", self._constant([1, 1, *edge.size]), mode=edge.mode)
            case edges.Softmax():
                return self._op("Softmax", x, axis=1)
            case edges.Reduce():
                return self._op(
                    f"Reduce{edge.op.title()}", x, self._integers([a + 1 for a in sorted(edge.axes)])
                )
            case _:
                assert isinstance(edge, edges.Crop | edges.Identity | edges.Dropout)
                return self._crop(x, windows)

    def _crop(self, x: str, windows: list[Window]) -> str:
        """Apply the windows' negative padding."""
        starts, ends = [max(-w.before, 0) for w in windows], [min(w.after, 0) or _END for w in windows]
        if not any(starts) and set(ends) == {_END}:
            return x
        return self._op("Slice", x, *map(self._integers, (starts, ends, [2, 3, 4])))

    def _combine(self, name: str, parts: list[str]) -> str:
        node = self._graph.nodes[name]
        if node.combine != "concat":
            kind = {"product": "Mul", "max": "Max"}.get(node.combine, "Add")
            x = functools.reduce(lambda a, b: self._op(kind, a, b), parts)
            return self._op("Div", x, self._constant(len(parts))) if node.combine == "mean" else x
        sources = {edge: self._shapes[self._graph.edges[edge].source] for edge in self._graph.into(name)}
        across = {tuple(np.delete(self._graph.edge_shape(*each), node.axis)) for each in sources.items()}
        if len(across) > 1:  # Concat does not broadcast
            largest = self._op("Max", *(self._op("Shape", part) for part in parts))
            limit = self._integers([1 if axis == node.axis + 1 else 2**31 - 1 for axis in range(5)])
            shape = self._op("Min", largest, limit)
            parts = [self._op("Expand", part, shape) for part in parts]
        return self._op("Concat", *parts, axis=node.axis + 1)

    def _norm(self, norm: Any, x: str) -> str:
        if isinstance(norm, torch.nn.BatchNorm3d):
            values: tuple[Any, ...] = (norm.weight, norm.bias, norm.running_mean, norm.running_var)
            return self._op("BatchNormalization", x, *map(self._constant, values), epsilon=norm.eps)
        # ONNX's GroupNormalization changed its meaning between opsets, so normalise groups as instances.
        grouped = self._op("Reshape", x, self._integers([0, norm.num_groups, -1]))
        unit = [self._constant(np.full(norm.num_groups, value)) for value in (1, 0)]
        grouped = self._op("InstanceNormalization", grouped, *unit, epsilon=norm.eps)
        x = self._op("Reshape", grouped, self._op("Shape", x))
        return self._op(
            "Add", self._op("Mul", x, self._per_channel(norm.weight)), self._per_channel(norm.bias)
        )

    def _activate(self, activation: Activation, x: str) -> str:
        def times(factor: float, value: str) -> str:
            return value if factor == 1 else self._op("Mul", value, self._constant(factor))

        match activation.type, activation.args:
            case "linear", (a, b):
                return self._op("Add", times(a, x), self._constant(b)) if b else times(a, x)
            case "tanh", (a, b):
                return times(a, self._op("Tanh", times(b, x)))
            case "leaky_relu", (slope,):
                return self._op("LeakyRelu", x, alpha=slope)
            case "elu", (alpha,):
                return self._op("Elu", x, alpha=alpha)
            case "gelu", _:
                gate = self._op("Add", self._op("Erf", times(math.sqrt(0.5), x)), self._constant(1))
                return times(0.5, self._op("Mul", x, gate))
            case "softmax", _:
                return self._op("Softmax", x, axis=1)
            case _:
                return self._op(_PLAIN[activation.type], x)
