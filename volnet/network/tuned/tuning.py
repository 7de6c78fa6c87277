"""Choose each layer's plan: by estimate within one engine, and by timing between engines."""

import contextlib
import functools
import json
import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import numba

from volnet.geometry import triple
from volnet.kernels import net
from volnet.kernels.compiler import family_folder
from volnet.network.tuned.layer import Layer
from volnet.network.tuned.plans import Pass, cycles, plans

log = logging.getLogger(__name__)

Trial = Callable[[str, Layer], Callable[[], object]]  # prepares a plan on a part of the layer, for timing

_WORTH_TIMING = 3e6  # cycles; a smaller layer goes by its estimate
_LONGEST_TRIAL = 1.5e8  # cycles per thread; a larger layer is timed on a part
_MARGIN = 1.5  # a plan estimated to be this much slower than the best is not tried
_RUNS = 3


def choose(engine: str, layer: Layer, purpose: Pass, trial: Trial) -> str:
    threads = numba.get_num_threads()
    estimates = {plan: cycles(plan, layer, purpose, threads) for plan in plans(layer)}
    ranked = sorted(estimates, key=estimates.__getitem__)

    def best(family: str, count: int = 1) -> list[str]:
        """Of two plans that only swap y and x, the one with the better estimate stands for both."""
        distinct: dict[tuple[str, ...], str] = {}
        for plan in ranked:
            if plan.startswith(family):
                z, *others = plan.split(",")
                distinct.setdefault((z, *sorted(others)), plan)
        return list(distinct.values())[:count]

    if engine == "fft":
        return (best("fft") or ["taps"])[0]
    if engine == "winograd":
        return min([*best("winograd"), "taps"], key=estimates.__getitem__)
    least = estimates[ranked[0]]
    contenders = [*best("winograd", 2), *best("fft", 2), "taps", "direct"]
    contenders = [plan for plan in contenders if estimates[plan] <= _MARGIN * least]
    if least < _WORTH_TIMING or len(contenders) == 1:
        return ranked[0]
    # Layers of one kind within a factor of four in size share their timings, so a new block size needs none.
    kind = (
        f"{purpose} {layer.inputs} {layer.outputs} {layer.kernel} {layer.dilation} {layer.stride} {threads}"
    )
    kind += f" {int(math.log(layer.batch * math.prod(layer.size), 4))}"
    known = _timings()
    if untimed := [plan for plan in contenders if f"{kind} {plan}" not in known]:
        part = _part(layer, _LONGEST_TRIAL * threads / least)
        for plan, seconds in _time(untimed, part, trial).items():
            _remember(f"{kind} {plan}", seconds / cycles(plan, part, purpose, threads))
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
    return family_folder(Path(net.__file__).parent) / "timings-v1.jsonl"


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
