"""volnet predict"""

from collections.abc import Sequence
from typing import Any

import click

from volnet.commands.predict import PredictOptions, predict
from volnet.jobs.batch import BatchError

from . import job_report, options
from .console import progress_bar
from .infer import inputs_by_node


@click.command("predict")
@click.argument("model")
@click.argument("volumes", nargs=-1, metavar="INPUT... OUTPUT")
@inputs_by_node
@options.declared(PredictOptions)
@options.as_json
def command(model: str, volumes: Sequence[str], inputs: dict[str, str], as_json: bool, **given: Any) -> None:
    """Turn an image of any size into labels, as infer and then segment would.

    MODEL is a folder that train wrote. An image of another voxel size is resampled to the model's, and its
    labels back. A time series gives labels for each time point.

    With {name} in OUTPUT, each input gets an output of its name, and with {t}, each time point. Such a batch
    skips what is finished, goes on past a bad file, and names it at the end. --workers and --shard then
    divide the files. Repeat an interrupted command to finish it.

    \b
    Examples:
      volnet predict model stack.tif labels.tif
      volnet predict model 'stacks/*.tif' 'out/{name}.tif' --workers 4 --measure objects.csv
      volnet predict model 'stacks/*.h5:/raw@c=1' 'out/{name}.h5'
      volnet predict model movie.tif 'out/labels_{t:03}.tif'
      volnet predict model em.zarr labels.zarr --memory 8G --save-affinities affinities.zarr
    """
    if len(volumes) != 1 if inputs else len(volumes) < 2:
        wanted = "only OUTPUT beside --input" if inputs else "INPUT and OUTPUT"
        raise click.UsageError(f"After MODEL, give {wanted}. Found: {', '.join(volumes) or 'nothing'}.")
    try:
        with progress_bar() as progress:
            report = predict(model, inputs or volumes[:-1], volumes[-1], progress=progress, **given)
    except BatchError as error:
        job_report.show(error.report, as_json)
        raise
    job_report.show(report, as_json)
