"""`volnet train`."""

from pathlib import Path
from typing import Any

import click

from volnet.volumes.options import ReadOptions

from . import label_options, options, volume_options
from .console import print_json, progress_bar


@click.command()
@click.argument("spec")
@click.option("--raw", multiple=True, metavar="[NODE=]VOLUME", help="The image, instead of the spec's data.")
@click.option("--labels", multiple=True, metavar="[NODE=]VOLUME", help="Its true labels.")
@click.option("--mask", multiple=True, metavar="[NODE=]VOLUME", help="Use labels only where this is not 0.")
@label_options.zero
@label_options.meaning
@label_options.region
@click.option("--out", metavar="MODEL", help="The model's folder.  [default: runs/<spec name>]")
@click.option("--steps", type=click.IntRange(min=0), metavar="N", help="Steps in all, over every resumption.")
@click.option(
    "--minutes", type=click.FloatRange(min=0), metavar="M", help="Minutes in all, over every resumption."
)
@click.option(
    "--seed", type=click.IntRange(min=0), metavar="N", help="Decides the first weights and all patches."
)
@click.option("--set", "overrides", multiple=True, metavar="KEY=VALUE", help="Change a value of the spec.")
@click.option(
    "--workers",
    type=click.IntRange(min=1),
    metavar="N",
    help="Train in N processes on this machine, each on its own batch.",
)
@click.option(
    "--preview",
    is_flag=True,
    help="Draw augmented patches with their targets into MODEL/preview.png, and stop.",
)
@volume_options.reading
@options.runtime
@options.overwrite
@options.as_json
@options.verbosity
def command(spec: str, read_options: ReadOptions, as_json: bool, **given: Any) -> None:
    """Train a net, or resume its training.

    SPEC is a YAML file, the name of a shipped spec, or a model to train on from. Ctrl-C saves, and the same
    command resumes. A part of the data is held out to choose the weights and the threshold.

    \b
    Examples:
      volnet train unet --raw em.h5:/raw --labels em.h5:/labels --minutes 10 --out run
      volnet train spec.yaml --steps 5000 --set train.optimizer.rate=1e-3
      volnet train spec.yaml --workers 4 --set train.exchange=average
    """
    from volnet.training.distributed.rank import find_rank
    from volnet.training.job import train

    dtype = read_options.input_dtype
    given |= {"voxel_size": read_options.voxel_size, "axes": read_options.axes}
    given |= {"input_dtype": None if dtype is None else str(dtype)}
    with progress_bar() as progress:
        result = train(spec, **given, progress=progress)
    if find_rank(given["workers"]).rank:  # under torchrun, only the first worker prints
        return
    if as_json:
        print_json(result)
    elif "preview" in result:
        click.echo(result["preview"])
    else:
        _summarise(result)


def _summarise(result: dict[str, Any]) -> None:
    from volnet.training.reporting.reporter import REPORT

    click.echo(f"{result['model']}: {result['steps']} steps in {result['minutes']:.1f} minutes.")
    if validation := result["validation"]:
        click.echo(
            f"Kept the weights of step {result['kept_step']}, with validation loss {validation['loss']:.4f}."
        )
        for node, scores in validation["outputs"].items():
            click.echo(
                f"{node}: threshold {scores['threshold']:g}, VOI {scores['voi_split']:.3f} split + "
                f"{scores['voi_merge']:.3f} merge, adapted Rand error {scores['adapted_rand_error']:.3f}."
            )
    if (report := Path(result["model"], REPORT)).exists():
        click.echo(f"Report: {report}")
