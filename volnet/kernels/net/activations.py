"""Activations on vectors, and their gradients."""

import math
from collections.abc import Callable

from volnet.kernels.net.vectors import Vector

_LOG_TAIL = [2.9926748e-05, -0.00073989423, 0.0079775201, -0.053238261, -0.45891564, -1.1511471]
_POWER_OF_TWO = [0.0013264791, 0.0096715376, 0.055507338, 0.24022242, 0.69314698]


def _polynomial(x: Vector, coefficients: list[float]) -> Vector:
    """The polynomial with no constant term, from its highest coefficient down."""
    total = x * coefficients[0]
    for coefficient in coefficients[1:]:
        total = (total + coefficient) * x
    return total


def _exp_parts(x: Vector) -> tuple[Vector, Vector]:
    """(p, q) such that exp(x) = p * (1 + q), where p is a power of two. x is held within ±80."""
    x = (x > 80).choose(80, (x < -80).choose(-80, x))
    whole, power = (x * math.log2(math.e)).rounded_with_power()
    high = 0.693359375  # the first bits of ln 2, whose product with `whole` is exact
    rest = x - whole * high - whole * (math.log(2) - high)
    return power, _polynomial(rest, [1 / math.factorial(n) for n in range(7, 0, -1)])


def _exp(x: Vector) -> Vector:
    power, rest = _exp_parts(x)
    return power * rest + power


def _expm1(x: Vector) -> Vector:
    power, rest = _exp_parts(x)
    return power * rest + (power - 1)


def _tanh(x: Vector) -> Vector:
    grown = _expm1(x * 2)
    return grown / (grown + 2)


def _gelu(x: Vector) -> Vector:
    """max(x, 0) - |x| Φ(-|x|), by polynomials for log2 Φ and for 2**r. Both are fitted to 1e-7."""
    size = (abs(x) > 6).choose(6, abs(x))
    exponent = _polynomial(size, _LOG_TAIL) - 1
    whole, power = exponent.rounded_with_power()
    return (x < 0).choose(0, x) - size * power * (_polynomial(exponent - whole, _POWER_OF_TWO) + 1)


def _sigmoid(x: Vector) -> Vector:
    return 1 / (_exp(-x) + 1)


def _clip(x: Vector, low: Vector | float, high: Vector | float) -> Vector:
    x = (x < low).choose(low, x)
    return (x > high).choose(high, x)


def _mish(x: Vector) -> Vector:
    """tanh(log(1 + e)) is n / (n + 2), where n = e * (e + 2)."""
    e = _exp((x > 20).choose(20, x))
    n = e * (e + 2)
    return x * n / (n + 2)


def _softplus(x: Vector) -> Vector:
    """max(x, 0) + log(1 + e), where e = exp(-|x|). That is 2 atanh(t), for t = e / (e + 2) of at most 1/3."""
    e = _exp(-abs(x))
    t = e / (e + 2)
    return (x < 0).choose(0, x) + t * (_polynomial(t * t, [2 / n for n in range(15, 1, -2)]) + 2)


# Each takes the value and two arguments, a and b. NaN stays NaN, as in PyTorch.
FUNCTIONS: dict[str, Callable[[Vector, Vector, Vector], Vector]] = {
    "identity": lambda x, a, b: x,
    "linear": lambda x, a, b: x * a + b,
    "relu": lambda x, a, b: (x < 0).choose(0, x),
    "leaky_relu": lambda x, a, b: (x < 0).choose(x * a, x),
    "elu": lambda x, a, b: (x < 0).choose(_expm1(x) * a, x),
    "gelu": lambda x, a, b: _gelu(x),
    "gelu_tanh": lambda x, a, b: x * _sigmoid(x * (x * x * 0.044715 + 1) * math.sqrt(8 / math.pi)),
    "silu": lambda x, a, b: x * _sigmoid(x),
    "mish": lambda x, a, b: _mish(x),
    "softplus": lambda x, a, b: _softplus(x),
    "hard_swish": lambda x, a, b: x * _clip(x * (1 / 6) + 0.5, 0, 1),
    "clip": _clip,
    "sigmoid": lambda x, a, b: _sigmoid(x),
    "tanh": lambda x, a, b: _tanh(x * b) * a,
    "soft_sign": lambda x, a, b: x / (abs(x) + 1),
}

# The gradient g, carried back through a function whose result was y. These hold for a > 0.
GRADIENTS: dict[str, Callable[[Vector, Vector, Vector, Vector], Vector]] = {
    "identity": lambda g, y, a, b: g,
    "linear": lambda g, y, a, b: g * a,
    "relu": lambda g, y, a, b: (y > 0).choose(g, 0),
    "leaky_relu": lambda g, y, a, b: (y > 0).choose(g, g * a),
    "elu": lambda g, y, a, b: (y > 0).choose(g, g * (y + a)),
    "sigmoid": lambda g, y, a, b: g * y * (1 - y),
    "tanh": lambda g, y, a, b: g * b * (a - y * y / a),
    "soft_sign": lambda g, y, a, b: g * (1 - abs(y)) * (1 - abs(y)),
}
