"""`volnet bench`."""

from typing import Any

import click

from volnet.commands.bench import BenchOptions, bench
from volnet.geometry import format_shape

from . import options
from .console import print_json, print_table, progress_bar


@click.command()
@options.declared(BenchOptions)
@options.as_json
def command(as_json: bool, **given: Any) -> None:
    """Time volnet against plain PyTorch on this machine.

    It takes a few minutes. Run nothing else meanwhile.

    \b
    Example:
      volnet bench --net unet --job inference --threads 2
    """
    with progress_bar() as progress:
        report = bench(progress=progress, **given)
    if as_json:
        print_json(report)
        return
    header = ["Net", "Job", "Input", "volnet", "PyTorch", "Speed-up", "Spread", "Of peak", "Difference"]
    print_table([header, *map(_cells, report["results"])])
    click.echo(
        f"\nMedians of {BenchOptions.of(given).runs} turns on {report['threads']} threads. "
        "The difference is relative to the largest output."
    )
    if peak := report["peak_operations_per_second"]:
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
