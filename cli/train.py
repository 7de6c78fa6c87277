"""`volnet train`."""

from pathlib import Path
from typing import Any

import click

from volnet.commands.train import TrainOptions, train

from . import options
from .console import print_json, progress_bar

_DENSE = (
    "threshold {threshold:g}, VOI {voi_split:.3f} split + {voi_merge:.3f} merge, "
    "adapted Rand error {adapted_rand_error:.3f}."
)
_ON_BACKGROUND = (
    "F1 {f1:.3f}, panoptic quality {panoptic_quality:.3f}, foreground IoU {foreground_iou:.3f}, at threshold "
    "{threshold:g}, background {background:g} and least size {min_size}."
)


@click.command()
@click.argument("spec", required=False)
@options.declared(TrainOptions)
@options.as_json
def command(spec: str | None, as_json: bool, **given: Any) -> None:
    """Train a net, or resume its training.

    SPEC is a YAML file, the name of a shipped spec, or a model to train on from. Without one, the net is
    planned from --raw, --labels and --minutes, as by `init`. Ctrl-C saves, and the same command resumes. A
    part of the data is held out to choose the weights and the threshold.

    \b
    Examples:
      volnet train --raw stack.tif --labels labels.tif --zero background --minutes 5 --out model
      volnet train unet --raw em.h5:/raw --labels em.h5:/labels --minutes 10 --out run
      volnet train spec.yaml --steps 5000 --set train.optimizer.rate=1e-3
      volnet train spec.yaml --workers 4 --set train.exchange=average
    """
    from volnet.training.distributed.world import find_world

    with progress_bar() as progress:
        result = train(spec, **given, progress=progress)
    if find_world(given["workers"]).rank:  # under torchrun, only rank 0 prints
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
            line = _ON_BACKGROUND if "f1" in scores else _DENSE
            click.echo(f"{node}: {line.format_map(scores)}")
        if result["model_labelled"]:
            click.echo("Sparse labels give no truth in 3D, so those scores are against model-labelled ids.")
    if (report := Path(result["model"], REPORT)).exists():
        click.echo(f"Report: {report}")
