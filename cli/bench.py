"""`volnet bench`."""

from dataclasses import asdict
from typing import Any

import click

from volnet.geometry import format_shape
from volnet.machine import usable_cores
from volnet.network.runtime import Runtime
from volnet.progress import Update

from . import options
from .console import print_json, print_table, progress_bar

_NETS = ("unet", "n4", "zinet")
_JOBS = ("inference", "training")


@click.command()
@click.option(
    "--net", "nets", type=click.Choice(_NETS, case_sensitive=False), multiple=True, help="Time only this net."
)
@click.option(
    "--job", "jobs", type=click.Choice(_JOBS, case_sensitive=False), multiple=True, help="Time only this job."
)
@click.option(
    "--runs",
    type=click.IntRange(min=1),
    default=5,
    show_default=True,
    metavar="N",
    help="Timed turns of each case.",
)
@options.runtime
@options.as_json
@options.verbosity
def command(nets: tuple[str, ...], jobs: tuple[str, ...], runs: int, as_json: bool, **settings: Any) -> None:
    """Time volnet against plain PyTorch on this machine.

    It takes a few minutes. Run nothing else meanwhile.

    \b
    Example:
      volnet bench --net unet --job inference --threads 2
    """
    from volnet.bench import measure

    threads = settings["threads"] = settings["threads"] or usable_cores()
    runtime = Runtime(**settings)
    cases = [(net, job) for net in nets or _NETS for job in jobs or _JOBS]
    rows = []
    with progress_bar() as progress:
        for done, (net, job) in enumerate(cases):
            progress(Update("Timing", done, len(cases), "cases", f"{net} {job}"))
            network, size = (
                measure.loaded(measure.bench_spec(net), runtime),
                measure.NETS[net][job == "training"],
            )
            result = measure.compare(network, size, train=job == "training", runs=runs)
            rows.append({"net": net, "job": job, "input": size, **asdict(result)})
        progress(Update("Timing", len(cases), len(cases), "cases"))
    peak = measure.peak_operations_per_second(threads) if next(network.parameters()).is_cpu else None
    for row in rows:
        row["share_of_peak"] = row["operations"] / row["seconds"] / peak if peak else None
    if as_json:
        print_json({"threads": threads, "peak_operations_per_second": peak, "results": rows})
        return
    header = ["Net", "Job", "Input", "volnet", "PyTorch", "Speed-up", "Spread", "Of peak", "Difference"]
    print_table([header, *map(_cells, rows)])
    click.echo(
        f"\nMedians of {runs} turns on {threads} threads. The difference is relative to the largest output."
    )
    if peak:
        click.echo(
            f"The peak is {peak / 1e9:.0f} GFLOP/s in float32. Its share counts the operations of a direct "
            "convolution,\nso an engine that needs fewer can pass 100%."
        )


def _cells(row: dict[str, Any]) -> list[str]:
    return [
        row["net"],
        row["job"],
        format_shape(row["input"]),
        f"{row['seconds']:.3f} s",
        f"{row['plain_seconds']:.3f} s",
        f"{row['speedup']:.1f}x",
        f"{row['slowest_speedup']:.1f} to {row['fastest_speedup']:.1f}",
        f"{row['share_of_peak']:.0%}" if row["share_of_peak"] else "-",
        f"{row['error']:.0e}",
    ]
