"""`volnet demo`."""

import shlex
from pathlib import Path
from typing import Any

import click

from volnet.commands.demo import MODEL, VIEWED, DemoOptions, demo, volume_name

from . import options
from .console import print_json, print_table, progress_bar


@click.command()
@click.argument("folder", metavar="[DIR]", default="volnet-demo")
@options.declared(DemoOptions)
@options.as_json
def command(folder: str, as_json: bool, **given: Any) -> None:
    """Run the whole pipeline on a generated sample.

    It makes two small volumes that look like electron microscopy, trains on one for up to a minute, and
    segments and scores the other. The volumes, the model and a picture are left in DIR (by default
    volnet-demo). Nothing is downloaded.

    \b
    Example:
      volnet demo
    """
    from volnet.training.reporting.reporter import REPORT

    with progress_bar() as progress:
        scores = demo(folder, progress=progress, **given)
    if as_json:
        print_json(scores)
        return
    print_table(
        [
            ["VOI split", f"{scores['voi_split']:.3f} bits"],
            ["VOI merge", f"{scores['voi_merge']:.3f} bits"],
            ["Adapted Rand error", f"{scores['adapted_rand_error']:.3f}"],
            ["Segments", f"{scores['segments']}, for {scores['objects']} true objects"],
            ["Picture", scores["picture"]],
            ["Training report", str(Path(folder, MODEL, REPORT))],
            ["Look closer", shlex.join(["volnet", "view", *(volume_name(folder, name) for name in VIEWED)])],
        ]
    )
