"""`volnet init`."""

import shlex
from pathlib import Path

import click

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
) -> None:
    """Write a spec planned from the data and the machine.

    The net's kernels and pooling follow the voxel size, and its patch the volume and the memory. Labels that
    look misaligned or 2D get a warning.

    \b
    Example:
      volnet init em.h5:/raw em.h5:/labels --out spec.yaml
      volnet train spec.yaml
    """
    from volnet.training.planning import plan_spec, write_spec

    write_spec(out, plan_spec(raw, labels, out.parent, read_options, region, zero), overwrite=overwrite)
    click.echo(f"Wrote {out}. Train it with: volnet train {shlex.quote(str(out))}")
