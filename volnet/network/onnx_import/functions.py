"""Operators that treat each value alone.

Each exporter spells an activation in its own way, and GELU may take eight operators. So they are collected
into a `Function` of one tensor, which is told by its values once another kind of operator needs it.
"""

import contextlib
import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from scipy import special

from volnet.network.module import apply_activation
from volnet.network.onnx_import.fusion import short
from volnet.network.onnx_import.layers import Unsupported, combined
from volnet.network.onnx_import.tensors import Operator, Reshaped, Tensor
from volnet.spec.functions import Activation

_MAGNITUDES = np.r_[1, 1e30, np.geomspace(1e-3, 1e6, 200)]
_PROBE = np.r_[0, np.c_[_MAGNITUDES, -_MAGNITUDES].ravel()]  # starts with 0, 1, -1, huge, -huge


def _activation(name: str, x: np.ndarray, *args: float) -> np.ndarray:
    return apply_activation(Activation(type=name, args=args), torch.tensor(x, dtype=torch.float64)).numpy()


def _clip(op: Operator, x: np.ndarray, low: Any = None, high: Any = None) -> np.ndarray:
    return np.clip(
        x, op.get("min", -np.inf) if low is None else low, op.get("max", np.inf) if high is None else high
    )


def _plain(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *values: function(*values)


def _folded(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda op, *values: functools.reduce(function, values)


FORMULAS: dict[str, Any] = {
    "Abs": _plain(np.abs),
    "Add": _plain(np.add),
    "Clip": _clip,
    "Div": _plain(np.divide),
    "Elu": lambda op, x: _activation("elu", x, op.get("alpha", 1)),
    "Erf": _plain(special.erf),
    "Exp": _plain(np.exp),
    "Gelu": lambda op, x: _activation("gelu_tanh" if op.get("approximate") == "tanh" else "gelu", x),
    "Greater": _plain(np.greater),
    "GreaterOrEqual": _plain(np.greater_equal),
    "HardSwish": lambda op, x: _activation("hard_swish", x),
    "LeakyRelu": lambda op, x: _activation("leaky_relu", x, op.get("alpha", 0.01)),
    "Less": _plain(np.less),
    "LessOrEqual": _plain(np.less_equal),
    "Log": _plain(np.log),
    "Max": _folded(np.maximum),
    "Mean": lambda op, *values: sum(values) / len(values),
    "Min": _folded(np.minimum),
    "Mish": lambda op, x: _activation("mish", x),
    "Mul": _plain(np.multiply),
    "Neg": _plain(np.negative),
    "Pow": _plain(np.power),
    "PRelu": lambda op, x, slope: _activation("leaky_relu", x, slope),
    "Reciprocal": _plain(np.reciprocal),
    "Relu": lambda op, x: _activation("relu", x),
    "Sigmoid": _plain(special.expit),
    "Softplus": lambda op, x: _activation("softplus", x),
    "Softsign": lambda op, x: _activation("soft_sign", x),
    "Sub": _plain(np.subtract),
    "Sum": _folded(np.add),
    "Swish": lambda op, x: x * special.expit(x * op.get("alpha", 1)),
    "Tanh": _plain(np.tanh),
    "Where": _plain(np.where),
}


class Unknown(Unsupported):
    """Raised where a function is needed, about the operator that made it."""

    def __init__(self, op: Operator, reason: str) -> None:
        super().__init__(reason)
        self.op = op


@dataclass(frozen=True, eq=False)
class Function:
    """An operator on numbers and on functions of the one tensor `root`."""

    op: Operator
    operands: list[Any]
    root: Tensor

    @property
    def shape(self) -> tuple[int, ...]:
        return self.root.shape

    @functools.cached_property
    def inner(self) -> list["Function"]:
        """The functions within it, innermost first."""
        parts = (
            each
            for operand in self.operands
            if isinstance(operand, Function)
            for each in (*operand.inner, operand)
        )
        return list(dict.fromkeys(parts))

    @functools.cached_property
    def tensor(self) -> Tensor:
        """As one activation of as early a value as will do, or else as its operator on its operands."""
        for base in list[Tensor | Function]([self.root, *self.inner]):
            if (y := self._values(base)) is not None and (activation := _identify(y)):
                with contextlib.suppress(Unknown):  # the base may be a part of another activation
                    x = settled(base)
                    if activation.type == "linear":
                        return x.of(x.layer.mapped(*activation.args))
                    return x.of(x.layer.then(activation=activation))
        try:
            return arithmetic(
                self.op, *(np.array(each) if np.isscalar(each) else settled(each) for each in self.operands)
            )
        except Unknown:
            raise
        except Unsupported as error:
            raise Unknown(self.op, str(error)) from None

    def _values(self, base: "Tensor | Function") -> np.ndarray | None:
        """Its values where `base` has the probe's, or None if they depend on more than that."""
        known: dict[Any, np.ndarray] = {base: _PROBE}
        for each in (*self.inner, self):
            with contextlib.suppress(KeyError), np.errstate(all="ignore"):
                values = [known[x] if isinstance(x, Tensor | Function) else x for x in each.operands]
                known.setdefault(each, np.asarray(FORMULAS[each.op.type](each.op, *values), float))
        return known.get(self)


def settled(value: Any) -> Any:
    return value.tensor if isinstance(value, Function) else value


def _identify(y: np.ndarray) -> Activation | None:
    at_zero, at_one, at_minus_one, greatest, least = y[:5]
    args = {
        "linear": (at_one - at_zero, at_zero),
        "leaky_relu": (-at_minus_one,),
        "elu": (-least,),
        "clip": (least, greatest),
    }
    for name in Activation.DEFAULTS if np.isfinite(y).all() and np.abs(y).max() < 1e38 else ():
        candidate = Activation(type=name, args=tuple(map(short, args.get(name, ()))))
        if name != "softmax" and np.allclose(_activation(name, _PROBE, *candidate.args), y, 1e-5, 1e-6):
            return candidate
    return None


def elementwise(op: Operator, *operands: Any) -> Tensor | Function:
    def step(kind: str, *values: Any, **attributes: Any) -> Any:
        given = (np.array(each) if np.isscalar(each) else each for each in values)
        return elementwise(replace(op, type=kind, attributes=attributes), *given)

    x = operands[0]
    match op.type:  # these take a second node, or scale the weights before them
        case "HardSigmoid":
            return step(
                "Clip", step("Add", step("Mul", x, op.get("alpha", 0.2)), op.get("beta", 0.5)), 0.0, 1.0
            )
        case "Selu":
            return step("Mul", step("Elu", x, alpha=op.get("alpha", 1.6732632)), op.get("gamma", 1.050701))
        case "Celu":
            return step("Mul", step("Elu", step("Div", x, op.get("alpha", 1.0))), op.get("alpha", 1.0))
    if any(isinstance(each, Reshaped) for each in operands):
        raise Unsupported("works on a tensor whose channels and voxels a Reshape has mixed")
    varying = (each for each in operands if isinstance(each, Tensor | Function))
    root, *others = {each.root if isinstance(each, Function) else each for each in varying}
    constants = [each for each in operands if isinstance(each, np.ndarray)]
    if others or not all(each.ndim <= len(root.axes) and (each == each.flat[0]).all() for each in constants):
        return arithmetic(op, *map(settled, operands))
    return Function(
        op, [float(each.flat[0]) if isinstance(each, np.ndarray) else each for each in operands], root
    )


ELEMENTWISE = (*FORMULAS, "HardSigmoid", "Selu", "Celu")
_COMBINATIONS = {"Add": "sum", "Sub": "sum", "Sum": "sum", "Mul": "product", "Max": "max", "Mean": "mean"}


def arithmetic(op: Operator, *operands: Any) -> Tensor:
    """Of several tensors, or of one and a constant for each channel."""
    tensors = [each for each in operands if isinstance(each, Tensor)]
    if len(tensors) == len(operands) and op.type in _COMBINATIONS:
        widest = max(tensors, key=lambda each: (len(each.axes), np.prod(each.shape)))
        layers = [each.as_axes(widest.axes[-len(each.axes) :]).layer for each in tensors]
        if op.type == "Sub":
            layers[1] = layers[1].mapped(-1.0)
        return widest.of(combined(layers, _COMBINATIONS[op.type]))
    if len(operands) == 2 and len(tensors) == 1:
        x, is_first = tensors[0], operands[0] is tensors[0]
        values = x.per_channel(operands[is_first])
        match op.type, is_first:
            case "Add" | "Sum", _:
                return x.of(x.layer.mapped(1.0, values))
            case "Sub", _:
                return x.of(x.layer.mapped(1.0, -values) if is_first else x.layer.mapped(-1.0, values))
            case "Mul", _:
                return x.of(x.layer.mapped(values))
            case "Div", True if values.all():
                return x.of(x.layer.mapped(1 / values))
            case "PRelu", True:
                return x.of(
                    x.layer.through({"type": "prelu"}, values.reshape(-1, 1, 1, 1, 1), name=op.module)
                )
    raise Unsupported("computes a function that is none of volnet's activations, sums and products")
