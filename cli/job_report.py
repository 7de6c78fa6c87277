"""What a job that may be spread over workers prints."""

from typing import Any

import click

from volnet.geometry import format_shape
from volnet.jobs.cluster import PLAN
from volnet.machine import format_bytes

from .console import print_json, print_table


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
            ["scratch", f"{format_bytes(report['scratch'])} of that, until the job ends"],
            ["files", f"{report['files']:,}"],
            ["memory", f"{format_bytes(report['memory'])} for each worker"],
            ["hours", f"about {_hours(report['hours'])} on {workers} like this machine"],
        ]
    )


def _hours(hours: float) -> str:
    return f"{hours:,.0f}" if hours >= 10 else f"{hours:.2g}" if hours >= 0.001 else "0.001"
