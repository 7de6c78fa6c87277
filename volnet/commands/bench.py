"""`volnet bench`: time the engines against plain PyTorch."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from volnet.machine import usable_cores
from volnet.network.runtime import Runtime
from volnet.options import Option, Options, number, option, takes
from volnet.progress import Progress, Update, silent

NETS, JOBS = ("unet", "n4", "zinet"), ("inference", "training")


def _any_of(name: str, choices: Sequence[str]) -> Any:
    one = Option(None, "", choices=choices).exact

    def parse(given: Any) -> tuple[str, ...]:
        return tuple(map(one, [given] if isinstance(given, str) else given))

    return option((), f"Time only this {name}.", parse, "|".join(choices), flag=f"--{name}", repeated=True)


@dataclass(frozen=True)
class BenchOptions(Options):
    nets: tuple[str, ...] = _any_of("net", NETS)
    jobs: tuple[str, ...] = _any_of("job", JOBS)
    runs: int = option(5, "Timed turns of each case.", number(int, 1), "N")
    runtime: Runtime = Runtime()


@takes(BenchOptions)
def bench(*, options: BenchOptions, progress: Progress = silent) -> dict[str, Any]:
    """Time each net and job, and return the object that `--json` prints."""
    from volnet.network import benchmark
    from volnet.network.build import build_network

    threads = options.runtime.threads or usable_cores()
    cases, rows = list(itertools.product(options.nets or NETS, options.jobs or JOBS)), []
    for done, (net, job) in enumerate(cases):
        progress(Update("Timing", done, len(cases), "cases", f"{net} {job}"))
        network = build_network(benchmark.bench_spec(net).graph, replace(options.runtime, threads=threads))
        size = benchmark.NETS[net][job == "training"]
        result = benchmark.compare(network, size, train=job == "training", runs=options.runs)
        rows.append({"net": net, "job": job, "input": size, **result._asdict()})
    progress(Update("Timing", len(cases), len(cases), "cases"))
    peak = benchmark.peak_operations_per_second(threads) if network.device.type == "cpu" else None
    for row in rows:
        row["share_of_peak"] = row["operations"] / row["seconds"] / peak if peak else None
    return {"threads": threads, "peak_operations_per_second": peak, "results": rows}
