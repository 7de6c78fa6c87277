"""Go through an ONNX graph at one size of input. Nothing is computed but constants, such as shapes."""

import math
import re
from collections.abc import Mapping
from fractions import Fraction
from typing import Any

import numpy as np
import onnx
import pydantic
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from volnet.errors import InputError
from volnet.geometry import Triple, format_shape
from volnet.network.onnx_import.functions import ELEMENTWISE, Function, Unknown, elementwise, settled
from volnet.network.onnx_import.layers import Layer, Misfit, Unsupported
from volnet.network.onnx_import.operators import OPERATORS, TAKE_RESHAPED, concat, unchanged
from volnet.network.onnx_import.reading import OnnxNet, is_standard
from volnet.network.onnx_import.tensors import Operator, Reshaped, Survey, Tensor

_VARYING = (Tensor, Function, Reshaped)
_SHAPE_ARITHMETIC = """
    And Cast CastLike Ceil Concat Constant ConstantOfShape Equal Expand Flatten Floor Gather Identity Mod Not
    Or Range ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum Reshape Round ScatterND Sign Slice
    Split Sqrt Squeeze Tile Transpose Unsqueeze
"""
_ON_CONSTANTS = {*ELEMENTWISE, *_SHAPE_ARITHMETIC.split()}
_MOST_VALUES = 1 << 27
_FAULTS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError, AssertionError)


class Translation:
    """The `inputs` and `outputs` of a net, for inputs with these `axes` and `(z, y, x)` sizes."""

    def __init__(self, net: OnnxNet, axes: Mapping[str, str], sizes: Mapping[str, Triple]) -> None:
        self.net, self.sizes, self.survey = net, sizes, Survey()
        self.values: dict[str, Any] = dict(net.constants)
        self.inputs: dict[str, Tensor] = {}
        for name, shape in net.inputs.items():
            stated = dict(zip(axes[name], shape, strict=True))
            layer = Layer((stated.get("c") or 1, *sizes[name]), (Fraction(1),) * 3)
            self.inputs[name] = Tensor(
                layer, axes[name], stated.get("n") or 1, re.sub("[nc]", "", axes[name])
            )
            self._keep(name, self.inputs[name])
        self._run(net.proto.graph)
        self.outputs = {name: self._output(name) for name in net.outputs}

    def _output(self, name: str) -> Tensor:
        try:
            value = settled(self.values.get(name))
        except Unknown as error:
            raise self._refusal(error.op, error) from None
        if not isinstance(value, Tensor):
            raise InputError(
                f'{self.net.name}: output "{name}" is not an image that follows from the input. '
                "Export the net without it, or without its last Reshape."
            )
        return value

    def _keep(self, name: str, value: Any) -> None:
        self.values[name] = value
        if isinstance(value, Tensor):
            for seen, size, density in zip(
                self.survey.densities, value.layer.shape[1:], value.layer.density, strict=True
            ):
                seen.setdefault(size, density)

    def _run(self, graph: onnx.GraphProto) -> None:
        for index, node in enumerate(graph.node):
            name = f'"{node.name}"' if node.name else f'that gives "{"".join(node.output[:1])}"'
            kind = node.op_type if is_standard(node.domain) else f"{node.domain}.{node.op_type}"
            place = f"the {kind} {name} (operator {index + 1} of {len(graph.node)})"
            op = Operator(kind, {}, place, _module(node), self.net.opset, len(node.output), self.survey)
            try:
                op.attributes.update({each.name: _attribute(each) for each in node.attribute})
                results = self._apply(op, node, [self.values[name] if name else None for name in node.input])
            except Unsupported as error:
                raise self._refusal(getattr(error, "op", op), error) from None
            except Misfit as error:
                given = " and ".join(map(format_shape, self.sizes.values()))
                raise Misfit(
                    f"{self.net.name} does not take an input of {given}: {place} {error}. "
                    "Give --patch with a size that the net takes."
                ) from None
            except InputError:
                raise
            except _FAULTS as error:
                reason = (
                    error.errors()[0]["msg"] if isinstance(error, pydantic.ValidationError) else str(error)
                )
                raise InputError(
                    f"{self.net.name}: {place} is malformed: {reason[:200].rstrip('.')}. Export the net "
                    "again."
                ) from None
            results = results if isinstance(results, list) else [results]
            for index, name in enumerate(node.output):
                self._keep(name, results[index] if index < len(results) else op)

    def _refusal(self, op: Operator, error: Unsupported) -> InputError:
        return InputError(
            f"{self.net.name}: {op.place} cannot be imported. It {error}. Export the net without it, or "
            "replace it with layers that docs/importing.md lists."
        )

    def _apply(self, op: Operator, node: onnx.NodeProto, values: list[Any]) -> Any:
        for value in values:
            if isinstance(value, Operator):  # in the place of a result that has no translation
                raise Unknown(value, "gives a second result, which a later operator reads")
        varying = [isinstance(each, _VARYING) for each in values]
        if op.type == "Shape":
            return np.array(values[0].shape[op.get("start") : op.get("end")], np.int64)
        if op.type == "Size":
            return np.array(math.prod(values[0].shape), np.int64)
        if op.type == "CastLike" and any(varying):
            return values[0] if varying[0] else values[0].astype(np.float32)
        if op.type == "If" and not any(varying):
            branch = op.get("then_branch" if values[0].item() else "else_branch")
            self.values |= {each.name: numpy_helper.to_array(each) for each in branch.initializer}
            self._run(branch)
            return [self.values[each.name] for each in branch.output]
        if op.type in _ON_CONSTANTS and not any(varying):
            return _constant(op, node, values)
        if op.type in ELEMENTWISE:
            return elementwise(op, *values)
        if (function := OPERATORS.get(op.type)) is None:
            raise Unsupported("is an operator that volnet lacks")
        if varying != [function is concat or not index for index in range(len(values))]:
            raise Unsupported("has a constant for its input, or weights that depend on the input")
        if function not in TAKE_RESHAPED and any(isinstance(each, Reshaped) for each in values):
            raise Unsupported("works on a tensor whose channels and voxels a Reshape has mixed")
        return function(op, *(values if function is unchanged else map(settled, values)))


def _attribute(attribute: onnx.AttributeProto) -> Any:
    value = helper.get_attribute_value(attribute)
    return value.decode() if isinstance(value, bytes) else value


def _module(node: onnx.NodeProto) -> str | None:
    """From `down.0.conv.weight`, or from `/down/0/conv/Conv` where the exporter has renamed the weights."""
    found = re.fullmatch(r"(.+)\.weight", "".join(node.input[1:2])) or re.fullmatch(r"/(.+)/\w+", node.name)
    return found and found[1]


def _constant(op: Operator, node: onnx.NodeProto, values: list[Any]) -> list[np.ndarray]:
    if op.type == "Constant" and op.get("value") is not None:
        return [numpy_helper.to_array(op.get("value"))]
    match op.type, values:
        case "Range", (start, stop, step):
            count = (stop.item() - start.item()) / step.item()
        case "ConstantOfShape" | "Expand", _:
            count = math.prod(values[-1].tolist())
        case "Tile", (x, repeats):
            count = x.size * math.prod(repeats.tolist())
        case _:
            count = 0
    if count > _MOST_VALUES:
        raise Unsupported(f"makes a constant of {count:.3g} values")
    given = {name: value for name, value in zip(node.input, values, strict=True) if name}
    inputs, outputs = (
        [helper.make_empty_tensor_value_info(name) for name in names] for names in (given, node.output)
    )
    evaluator = ReferenceEvaluator(
        helper.make_graph([node], "constant", inputs, outputs), opsets={"": op.opset}
    )
    with np.errstate(all="ignore"):
        return list(map(np.asarray, evaluator.run(None, given)))
