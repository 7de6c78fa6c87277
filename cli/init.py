"""`volnet init`."""

import itertools
import shlex
from pathlib import Path
from typing import Any

import click

from volnet.files.output_file import OutputFile, holds
from volnet.volumes.inputs import input_paths
from volnet.volumes.labels import LabelOptions
from volnet.volumes.options import ReadOptions

from . import label_options, options, volume_options


@click.command()
@click.argument("raw")
@click.argument("labels")
@click.option(
    "--out",
    type=click.Path(path_type=Path),
    default="spec.yaml",
    show_default=True,
    help="The spec to write.",
)
@label_options.zero
@label_options.meaning
@label_options.region
@volume_options.reading
@options.overwrite
@options.verbosity
def command(
    raw: str,
    labels: str,
    out: Path,
    zero: str | None,
    region: str | None,
    read_options: ReadOptions,
    overwrite: bool,
    **meaning: Any,
) -> None:
    """Write a spec planned from the data and the machine.

    The net's kernels and pooling follow the voxel size, and its patch the volume and the memory. Labels are
    checked as `train` checks them.

    \b
    Example:
      volnet init em.h5:/raw em.h5:/labels --out spec.yaml
      volnet train spec.yaml
    """
    from volnet.training.planning import plan_spec

    inputs = input_paths([raw, labels])
    OutputFile(out, inputs=inputs, overwrite=True)  # a name that cannot be written is refused before the work
    text = plan_spec(raw, labels, out.parent, read_options, region, zero, LabelOptions(**meaning)).encode()
    OutputFile(
        out,
        inputs=inputs,
        overwrite=overwrite,
        is_ours=lambda path: holds(path, text),
        reason="may hold your changes",
    ).save(text)
    words = ["volnet", "train", f"./{out}" if str(out).startswith("-") else str(out)]
    if Path("runs", out.stem).exists():  # the default folder, which another run has taken
        free = (
            name for number in itertools.count(2) if not Path(name := f"runs/{out.stem}-{number}").exists()
        )
        words += ["--out", next(free)]
    click.echo(f"Wrote {out}. Train it with: {shlex.join(words)}")
