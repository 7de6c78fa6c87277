"""The options that spread a job over workers, and what such a job prints."""

from typing import Any

import click

from volnet.geometry import format_shape
from volnet.jobs.cluster import PLAN, Cluster
from volnet.machine import format_bytes

from . import options
from .console import print_json, print_table
from .volume_options import gathered

cluster = options.together(
    click.option(
        "--workers",
        type=click.IntRange(min=1),
        metavar="N",
        help="Share the blocks among N processes on this machine.",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run the blocks on the workers of a Dask scheduler."),
    click.option(
        "--shard",
        metavar="I/N",
        help="Do share I of N, counted from 0, with no scheduler. The last to end finishes the output.",
    ),
    click.option(
        "--stage",
        metavar="NAME",
        help='Run only this stage. "plan" only stores the plan.  [default: all, or for a shard the next]',
    ),
    click.option(
        "--dry-run", is_flag=True, help="Show the blocks, disk, memory and hours, and write nothing."
    ),
    click.option("--json", "as_json", is_flag=True, help="Print how far the job is as one JSON object."),
    gathered(Cluster, "cluster"),
)


def show(report: dict[str, Any], as_json: bool) -> None:
    """Print the report of `run_job`. Without --json, only a dry run has anything to say."""
    if as_json:
        return print_json(report)
    if "hours" not in report or report["finished"]:
        return None
    rows = [["stage", "blocks", "done", "block", "memory", "hours"]]
    if report["hours_to_plan"]:
        rows.append([PLAN, "-", "-", "-", "-", _hours(report["hours_to_plan"])])
    for stage in report["stages"]:
        block = format_shape(stage["block"]) if stage["block"] else "-"
        sizes = [block, format_bytes(stage["memory"]), _hours(stage["hours"])]
        rows.append([stage["name"], f"{stage['tasks']:,}", f"{stage['done']:,}", *sizes])
    print_table(rows)
    click.echo()
    workers = f"{report['workers']} worker{'s' * (report['workers'] > 1)}"
    return print_table(
        [
            ["disk", f"{format_bytes(report['disk'])} before compression"],
            ["files", f"{report['files']:,}"],
            ["memory", f"{format_bytes(report['memory'])} for each worker"],
            ["hours", f"about {_hours(report['hours'])} on {workers} like this machine"],
        ]
    )


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}" if hours >= 0.001 else "0.001"
