"""`volnet init`."""

import itertools
import shlex
from pathlib import Path
from typing import Any

import click

from volnet.commands.init import InitOptions, init

from . import options


@click.command()
@click.argument("raw")
@click.argument("labels")
@options.declared(InitOptions)
def command(raw: str, labels: str, **given: Any) -> None:
    """Write a spec planned from the data and the machine.

    The net's kernels and pooling follow the voxel size, and its patch the volume and the memory. Labels are
    checked as `train` checks them.

    \b
    Example:
      volnet init em.h5:/raw em.h5:/labels --out spec.yaml
      volnet train spec.yaml
    """
    out = init(raw, labels, **given)
    words = ["volnet", "train", f"./{out}" if str(out).startswith("-") else str(out)]
    if Path("runs", out.stem).exists():  # the default folder, which another run has taken
        names = (f"runs/{out.stem}-{number}" for number in itertools.count(2))
        words += ["--out", next(name for name in names if not Path(name).exists())]
    click.echo(f"Wrote {out}. Train it with: {shlex.join(words)}")
