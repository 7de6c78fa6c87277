"""`volnet measure`"""

from typing import Any

import click

from volnet.commands.measure import MeasureOptions, measure

from . import job_report, options
from .console import progress_bar


@click.command("measure")
@click.argument("labels", metavar="LABELS...", nargs=-1, required=True)
@click.argument("output", metavar="OUT.csv")
@options.declared(MeasureOptions)
@options.as_json
def command(labels: tuple[str, ...], output: str, as_json: bool, **given: Any) -> None:
    """Write a table with each object's size, place, shape and intensities.

    Lengths are in µm or, where no voxel size is known, in voxels. Several stacks, or the time points of
    one, share a table that has a column "file" or "t". The table is the same for any blocks and workers.
    Repeat an interrupted command to finish it.

    \b
    Examples:
      volnet measure labels.tif objects.csv
      volnet measure labels.tif objects.csv --raw stack.tif --report objects.html
      volnet measure 'out/*.tif' objects.csv --raw 'stacks/{name}.tif'
      volnet measure labels.zarr neurons.csv --skeletons skeletons --workers 4
    """
    with progress_bar() as progress:
        report = measure(labels, output, progress=progress, **given)
    job_report.show(report, as_json)
