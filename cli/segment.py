"""`volnet segment`: turn affinities into labels."""

from typing import Any

import click

from volnet.commands.segment import USAGE, SegmentOptions, segment

from . import job_report, options
from .console import progress_bar


@click.command("segment")
@click.argument("names", nargs=-1, metavar="AFFINITIES OUTPUT")
@options.declared(SegmentOptions)
@click.option("--json", "as_json", is_flag=True, help="Print how far the job is as one JSON object.")
def command(names: tuple[str, ...], as_json: bool, **given: Any) -> None:
    """Turn affinities, or a boundary map, into labels.

    With no --method and --threshold, those that training chose are read from the file. Failing that,
    fragments are agglomerated at 0.5. Several thresholds need {threshold} in the output's name.

    The labels are the same for any blocks and workers, except that mutex with --block is an approximation.
    The stages are fragments, graph and labels. Repeat an interrupted command to finish it.

    \b
    Examples:
      volnet segment affinities.h5 labels.h5
      volnet segment affinities.zarr labels.zarr --workers 4 --memory 8G
      volnet segment affinities.h5 'labels_{threshold}.h5' --threshold 0.3,0.5,0.7
      volnet segment membranes.tif labels.tif --layout boundary --min-size 100
      volnet segment affinities.h5 labels.h5 --save-fragments f.h5 --save-graph g.csv
      volnet segment --fragments f.h5 --graph g.csv --threshold 0.6 labels_0.6.h5
      volnet segment affinities.zarr labels.zarr --save-fragments f.zarr --save-graph g.graph
    """
    if len(names) != (1 if given["graph"] else 2):
        raise click.UsageError(USAGE)
    with progress_bar() as progress:
        report = segment(None if given["graph"] else names[0], names[-1], progress=progress, **given)
    job_report.show(report, as_json)
