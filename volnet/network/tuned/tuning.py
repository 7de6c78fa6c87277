"""Choose each layer's plan: by estimate within one engine, and by timing between engines.

A plan is text, so that models and ledgers can store it: "direct" (PyTorch), "taps", or an engine with its
tile size along z, y and x, as in "winograd 6,6,8" or "fft 1,16,16".
"""

import contextlib
import functools
import itertools
import json
import logging
import math
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Literal

from volnet.geometry import Triple, triple
from volnet.kernels.net import native
from volnet.kernels.net.algorithms import fourier_algorithms, real_algorithms
from volnet.kernels.net.threads import thread_count
from volnet.kernels.net.vectors import LANES, LINE, padded
from volnet.machine import cache_sizes
from volnet.network.tuned.direct import Direct, Taps
from volnet.network.tuned.layer import Layer, Method
from volnet.network.tuned.tiled import Tiled
from volnet.network.tuned.tiling import GROUP, cut_layer, piece_bounds

# "infer" keeps its transformed filters. The three passes of training transform them every time.
Pass = Literal["infer", "forward", "backward", "weights", "gradients"]
Trial = Callable[[str, Layer], Callable[[], object]]  # prepares a plan on a part of the layer, for timing

# A layer's largest error is about 1e-7 of its largest output per unit of growth. This keeps it under 1e-5,
# which leaves room for a deep net within 1e-4.
MOST_GROWTH = 65
MOST_FILTER_BYTES = 2**25
MOST_SCRATCH_BYTES = 2**26  # per thread
_WORTH_TIMING = 3e6  # cycles; a smaller layer goes by its estimate
_LONGEST_TRIAL = 6e7  # cycles per thread; a larger layer is timed on a part
_MARGIN = 1.3  # a plan estimated to be this much slower than the best is not tried
_RUNS = 3
_HANDICAP = 1.5  # of PyTorch's convolution, whose threads go on spinning through the layers after it

log = logging.getLogger(__name__)


@functools.lru_cache(maxsize=1024)
def methods(kernel: Triple, stride: Triple) -> dict[str, Method]:
    """Every plan that can compute such a layer and is accurate enough."""
    found: dict[str, Method] = {"direct": Direct(), "taps": Taps()}
    if stride != (1, 1, 1):
        return found
    for along in itertools.product(*map(real_algorithms, kernel)):
        if any(a.family == "winograd" for a in along) and math.prod(a.growth for a in along) <= MOST_GROWTH:
            found[f"winograd {','.join(str(a.inputs) for a in along)}"] = Tiled(along)
    for along in itertools.product(*map(fourier_algorithms, kernel, "zyx")) if max(kernel) > 1 else ():
        found[f"fft {','.join(str(a.inputs) for a in along)}"] = Tiled(along)
    return found


def plans(layer: Layer) -> Iterator[str]:
    """The plans that can compute a layer in a modest amount of memory."""
    for plan, method in methods(layer.kernel, layer.stride).items():
        points = method.points if isinstance(method, Tiled) else 0
        filters = 4 * points * layer.inputs * padded(layer.outputs)
        scratch = 4 * points * GROUP * (padded(layer.inputs) + padded(layer.outputs))
        if filters <= MOST_FILTER_BYTES and scratch <= MOST_SCRATCH_BYTES:
            yield plan


def cycles(plan: str, layer: Layer, purpose: Pass, threads: int) -> float:
    """An estimate of the processor cycles of all threads together. Timing corrects it for a machine."""
    method = methods(layer.kernel, layer.stride)[plan]
    convolving, weights = purpose != "weights", purpose in ("weights", "gradients")
    if isinstance(method, Tiled):
        return _tiled_cycles(method, layer, convolving, weights, purpose != "infer", threads)
    vectors, depth = padded(layer.outputs) // LANES, layer.inputs * math.prod(layer.kernel)
    per_vector = 0.55 * depth + 6 if plan == "taps" else (0.6 * depth + 60) * _HANDICAP
    if plan == "taps" and 4 * LANES * vectors * depth > cache_sizes().l2:  # each row reads all the filters
        per_vector += 4 * depth / layer.size[2]
    return layer.batch * math.prod(layer.size) * vectors * per_vector * (convolving + weights)


def _tiled_cycles(
    method: Tiled, layer: Layer, convolving: bool, weights: bool, renewed: bool, threads: int
) -> float:
    (z, y, x), points, cut = method.along, method.points, cut_layer(layer, method.along, weights, threads)
    inputs, outputs = padded(layer.inputs) // LANES, padded(layer.outputs) // LANES
    passes, in_slices = convolving + weights, points / z.points * z.parts * z.outputs
    per_value = 5.5 if z.parts == 1 else 3 + (y.inputs + x.inputs) / 3
    transform = in_slices * per_value + points * z.parts * 2 * (z.points > 1)
    per_tile = points * layer.inputs * outputs * 0.55 * passes + transform * (inputs + outputs * passes)
    # Each step of each group reads all the filters, or reads and writes all the sums.
    floats = points * layer.inputs * padded(layer.outputs)
    per_line, per_vector = (1.5, 6) if 4 * floats < cache_sizes().l3 / 2 else (6, 14)
    traffic = cut.all_steps * floats / LINE * per_line * (convolving + 3 * weights)
    shares = len(piece_bounds(cut.all_steps, threads, True)) - 1 if weights else 0
    renewal = (convolving * renewed + shares) * floats / LANES * per_vector
    return max(cut.columns * cut.steps, cut.group * threads) * per_tile + traffic + renewal


@functools.lru_cache(maxsize=4096)
def _contenders(engine: str, layer: Layer, purpose: Pass, threads: int) -> dict[str, float]:
    """The plans that may be the engine's fastest, with their estimates, from the least on."""
    estimates = {plan: cycles(plan, layer, purpose, threads) for plan in plans(layer)}
    ranked = sorted(estimates, key=estimates.__getitem__)
    best = {plan.split()[0]: plan for plan in reversed(ranked)}  # of each family
    if engine != "auto":
        allowed = [best.get(engine, "taps")] if engine == "fft" else [best.get(engine), "taps"]
        ranked = [plan for plan in ranked if plan in allowed][:1]
    most = estimates[ranked[0]] * (_MARGIN if estimates[ranked[0]] >= _WORTH_TIMING else 1)
    return {plan: estimates[plan] for plan in ranked if plan in best.values() and estimates[plan] <= most}


def choose(engine: str, layer: Layer, purpose: Pass, trial: Trial) -> str:
    threads = thread_count()
    estimates = _contenders(engine, layer, purpose, threads)
    contenders, least = list(estimates), min(estimates.values())
    if len(contenders) == 1:
        return contenders[0]
    # Layers of one kind within a factor of four in size share their timings, so a new block size needs none.
    size = int(math.log(layer.batch * math.prod(layer.size), 4))
    form = f"{layer.inputs} {layer.outputs} {layer.kernel} {layer.dilation} {layer.stride}"
    kind = f"{purpose} {form} {threads} {size}"
    known = _timings()
    if untimed := [plan for plan in contenders if f"{kind} {plan}" not in known]:
        part = _part(layer, _LONGEST_TRIAL * threads / least)
        for plan, seconds in _time(untimed, part, trial).items():
            counted = seconds * (_HANDICAP if plan == "direct" else 1)
            _remember(f"{kind} {plan}", counted / cycles(plan, part, purpose, threads))
    return min(contenders, key=lambda plan: estimates[plan] * known[f"{kind} {plan}"])


def _part(layer: Layer, share: float) -> Layer:
    """About this share of a layer. It keeps whole rows and slices where it can, as the real work has them."""
    sizes = [layer.batch, *layer.size]
    for axis, least in enumerate((1, *(4 * reach or 1 for reach in layer.reach))):
        kept = min(sizes[axis], max(math.ceil(sizes[axis] * share), least))
        share, sizes[axis] = share * sizes[axis] / kept, kept
    return replace(layer, batch=sizes[0], size=triple(sizes[1:]))


def _time(contenders: list[str], layer: Layer, trial: Trial) -> dict[str, float]:
    """Each plan's fastest run. They take turns, so that a busy moment does not count against only one."""
    _announce()
    runs = {plan: trial(plan, layer) for plan in contenders}
    fastest = dict.fromkeys(contenders, math.inf)
    for _ in range(_RUNS):
        for plan, run in runs.items():
            start = time.perf_counter()
            run()
            fastest[plan] = min(fastest[plan], time.perf_counter() - start)
    log.debug("%s: %s", layer, ", ".join(f"{plan} {1000 * took:.1f} ms" for plan, took in fastest.items()))
    return fastest


@functools.cache
def _announce() -> None:
    log.info("Timing the engines on this net's layers. Later runs reuse the results.")


def _timings_file() -> Path:
    return native.folder() / "timings.jsonl"


@functools.cache
def _timings() -> dict[str, float]:
    """Seconds per estimated cycle, by kind of layer and plan. The first entry of a kind holds."""
    known: dict[str, float] = {}
    with contextlib.suppress(OSError):
        for line in _timings_file().read_bytes().splitlines():
            with contextlib.suppress(ValueError, TypeError):  # cut short by a kill
                key, value = json.loads(line)
                known.setdefault(key, float(value))
    return known


def _remember(key: str, value: float) -> None:
    _timings()[key] = value
    with contextlib.suppress(OSError), _timings_file().open("a") as file:
        file.write(json.dumps([key, value]) + "\n")
