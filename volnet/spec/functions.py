"""Activations and initialisers: a name, and perhaps a few numbers."""

import contextlib
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self

from pydantic import model_serializer, model_validator

from volnet.errors import did_you_mean
from volnet.fields import Section, Split, as_list, plain_word


class _Function(Section):
    """Typed as `relu`, or with arguments as `{type: tanh, args: [1.7159, 0.6666]}`."""

    DEFAULTS: ClassVar[dict[str, tuple[float, ...]]]
    ALIASES: ClassVar[dict[str, str]]

    type: str
    args: Annotated[tuple[float, ...], Split] = ()

    @model_validator(mode="before")
    @classmethod
    def _complete(cls, value: Any) -> Any:
        if isinstance(value, cls):
            return value
        given = dict(value) if isinstance(value, Mapping) else {"type": value}
        if "type" not in given:
            raise ValueError("Give a name, or {type: NAME, args: [...]}")
        word = plain_word(str(given["type"]))
        name = cls.ALIASES.get(word, word)
        if name not in cls.DEFAULTS:
            raise ValueError(did_you_mean(word, cls.DEFAULTS))
        args, defaults = list(as_list(given.get("args", []))), cls.DEFAULTS[name]
        if len(args) > len(defaults):
            raise ValueError(f'"{name}" takes {len(defaults) or "no"} args')
        if name == "uniform" and len(args) == 1:
            with contextlib.suppress(TypeError, ValueError):  # the field's own check says what is wrong
                args = [-abs(float(args[0])), abs(float(args[0]))]
        return given | {"type": name, "args": [*args, *defaults[len(args) :]]}

    @model_serializer
    def _shortest(self) -> Any:
        return self.type if self.args == self.DEFAULTS[self.type] else {"type": self.type, "args": self.args}

    def __str__(self) -> str:
        plain = self.args == self.DEFAULTS[self.type]
        return self.type if plain else f"{self.type}({', '.join(f'{arg:g}' for arg in self.args)})"


class Activation(_Function):
    DEFAULTS = {  # noqa: RUF012
        "linear": (1.0, 0.0),  # a * x + b
        "relu": (),
        "leaky_relu": (0.01,),  # the slope below 0
        "elu": (1.0,),
        "gelu": (),
        "gelu_tanh": (),  # its approximation
        "silu": (),
        "mish": (),
        "softplus": (),
        "hard_swish": (),
        "clip": (0.0, 1.0),
        "tanh": (1.0, 1.0),  # a * tanh(b * x)
        "soft_sign": (),
        "sigmoid": (),
        "forward_sigmoid": (),  # its gradient is the identity's
        "softmax": (),  # over channels
    }
    ALIASES = {  # noqa: RUF012
        "none": "linear",
        "identity": "linear",
        "rectify_linear": "relu",
        "leakyrelu": "leaky_relu",
        "swish": "silu",
        "softsign": "soft_sign",
        "logistic": "sigmoid",
        "logistics": "sigmoid",
        "forward_logistics": "forward_sigmoid",
    }

    @property
    def is_identity(self) -> bool:
        return self.type == "linear" and self.args == (1, 0)


class Initialiser(_Function):
    DEFAULTS = {  # noqa: RUF012
        "zero": (),
        "constant": (0.0,),
        "uniform": (-0.1, 0.1),
        "gaussian": (0.0, 0.01),  # mean and standard deviation
        "bernoulli": (0.5,),  # the chance of a 1
        "xavier": (),
        "msra": (),
    }
    ALIASES = {"zeros": "zero", "normal": "gaussian", "glorot": "xavier", "he": "msra"}  # noqa: RUF012

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        if self.type == "uniform" and self.args[0] > self.args[1]:
            raise ValueError("Give the lower bound first")
        if self.type == "gaussian" and self.args[1] < 0:
            raise ValueError("The standard deviation cannot be negative")
        if self.type == "bernoulli" and not 0 <= self.args[0] <= 1:
            raise ValueError("The chance must be from 0 to 1")
        return self
