"""`volnet skeletonize`"""

from typing import Any

import click

from volnet.commands.skeletonize import SkeletonizeOptions, skeletonize

from . import job_report, options
from .console import progress_bar


@click.command("skeletonize")
@click.argument("labels")
@click.argument("output", metavar="FOLDER")
@options.declared(SkeletonizeOptions)
@click.option("--json", "as_json", is_flag=True, help="Print how far the job is as one JSON object.")
def command(labels: str, output: str, as_json: bool, **given: Any) -> None:
    """Write each object's centre lines with their radii, as FOLDER/<id>.swc in nm.

    Each connected piece gets one tree, which lies inside it. Trees are the same for any blocks and workers.
    Repeat an interrupted command to finish it.

    \b
    Examples:
      volnet skeletonize labels.h5 skeletons
      volnet skeletonize labels.h5 trunks --ids 1,2 --branch-length 2000
      volnet skeletonize labels.zarr skeletons.precomputed --workers 4
    """
    with progress_bar() as progress:
        report = skeletonize(labels, output, progress=progress, **given)
    job_report.show(report, as_json)
