"""`volnet mesh`"""

from typing import Any

import click

from volnet.commands.mesh import MeshOptions, mesh

from . import job_report, options
from .console import progress_bar


@click.command("mesh")
@click.argument("labels")
@click.argument("output", metavar="FOLDER")
@options.declared(MeshOptions)
@click.option("--json", "as_json", is_flag=True, help="Print how far the job is as one JSON object.")
def command(labels: str, output: str, as_json: bool, **given: Any) -> None:
    """Write a closed surface for each object, as FOLDER/<id>.ply in nm.

    Surfaces face outwards and enclose their objects' volumes. They are the same for any blocks and workers.
    Repeat an interrupted command to finish it.

    \b
    Examples:
      volnet mesh labels.h5 meshes
      volnet mesh labels.h5 two --format obj --ids 1,2 --max-error 20
      volnet mesh labels.zarr meshes.precomputed --workers 4
    """
    with progress_bar() as progress:
        report = mesh(labels, output, progress=progress, **given)
    job_report.show(report, as_json)
