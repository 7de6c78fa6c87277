"""The plans that can compute a layer, how accurate they are, and roughly what each costs.

A plan is text, so that models and ledgers can store it: "direct" (PyTorch), "taps", or an engine with its
tile size along z, y and x, as in "winograd 6,6,8" or "fft 1,16,16".
"""

import functools
import itertools
import math
from typing import Literal

from volnet.kernels.net.algorithms import fourier_algorithms, real_algorithms
from volnet.kernels.net.vectors import LANES, LINE, padded
from volnet.network.tuned.direct import Direct
from volnet.network.tuned.layer import Layer, Method
from volnet.network.tuned.taps import Taps
from volnet.network.tuned.tiled import GROUP, GROUP_FOR_GRADIENT, Tiled, tiles_along

# "infer" keeps its transformed filters. The three passes of training transform them every time.
Pass = Literal["infer", "forward", "backward", "weights"]

# A layer's largest error is about 1e-7 of its largest output per unit of growth. This keeps it under 1e-5,
# which leaves room for a deep net within 1e-4.
MOST_GROWTH = 65
MOST_FILTER_BYTES = 2**25
MOST_SCRATCH_BYTES = 2**26  # per thread
_CACHED_BYTES = 2**23


@functools.lru_cache(maxsize=1024)
def _methods(kernel: tuple[int, ...]) -> dict[str, Method]:
    """Every plan for a kernel size that is accurate enough."""
    found: dict[str, Method] = {"direct": Direct(), "taps": Taps()}
    for along in itertools.product(*map(real_algorithms, kernel)):
        if any(a.family == "winograd" for a in along) and math.prod(a.growth for a in along) <= MOST_GROWTH:
            found[f"winograd {','.join(str(a.inputs) for a in along)}"] = Tiled(along)
    for along in itertools.product(*map(fourier_algorithms, kernel, "zyx")) if max(kernel) > 1 else ():
        found[f"fft {','.join(str(a.inputs) for a in along)}"] = Tiled(along)
    return found


def can_compute(plan: str, layer: Layer) -> bool:
    """`plan` may be any text, since a stored one can come from another version."""
    method = _methods(layer.kernel).get(plan)
    return layer.stride == (1, 1, 1) if isinstance(method, Tiled) else method is not None


def method_of(plan: str, layer: Layer) -> Method:
    """The method of a plan that can compute the layer."""
    return _methods(layer.kernel)[plan]


def plans(layer: Layer) -> list[str]:
    """The plans that can compute a layer in a modest amount of memory."""

    def fits(method: Method) -> bool:
        if not isinstance(method, Tiled):
            return True
        filters = 4 * method.points * layer.inputs * padded(layer.outputs)
        scratch = 4 * method.points * GROUP * (padded(layer.inputs) + padded(layer.outputs))
        return filters <= MOST_FILTER_BYTES and scratch <= MOST_SCRATCH_BYTES

    return [
        plan for plan, method in _methods(layer.kernel).items() if can_compute(plan, layer) and fits(method)
    ]


def cycles(plan: str, layer: Layer, purpose: Pass, threads: int) -> float:
    """An estimate of the processor cycles of all threads together. Timing corrects it for a machine."""
    method = method_of(plan, layer)
    if isinstance(method, Tiled):
        return _tiled_cycles(method, layer, purpose, threads)
    vectors, depth = padded(layer.outputs) // LANES, layer.inputs * math.prod(layer.kernel)
    per_vector = 0.55 * depth + 10 if plan == "taps" else 0.6 * depth + 60
    return layer.batch * math.prod(layer.size) * vectors * per_vector


def _tiled_cycles(method: Tiled, layer: Layer, purpose: Pass, threads: int) -> float:
    z, points = method.along[0], method.points
    tiles = layer.batch * math.prod(map(tiles_along, method.along, layer.size, layer.dilation))
    steps = 1 if z.taps == 1 else -(-layer.size[0] // (layer.dilation[0] * z.outputs))
    inputs, outputs = padded(layer.inputs) // LANES, padded(layer.outputs) // LANES
    products = tiles * points * layer.inputs * outputs * 0.55
    in_slices = points / z.points * z.parts * z.outputs
    transforms = (
        tiles * (inputs + outputs) * (in_slices * (8 + 3 * (z.parts - 1)) + points * 4 * (z.points > 1))
    )
    # Every group of tiles reads all the filters, or reads and writes all the sums.
    floats = points * layer.inputs * padded(layer.outputs)
    group = GROUP_FOR_GRADIENT if purpose == "weights" else GROUP
    readings = max(-(-tiles // (steps * group)) * steps, threads)
    traffic = (
        readings * floats / LINE * (2 if 4 * floats < _CACHED_BYTES else 8) * (1 + (purpose == "weights"))
    )
    renewal = {"infer": 0, "weights": threads}.get(purpose, 1) * floats / LANES * 14
    return products + transforms + traffic + renewal
