"""volnet infer"""

from collections.abc import Sequence
from typing import Any

import click

from volnet.inference.settings import CHOICES, Settings
from volnet.jobs.cluster import Cluster
from volnet.network.runtime import Runtime
from volnet.volumes import ReadOptions, WriteOptions

from . import cluster_options, options, volume_options
from .console import progress_bar


def _choice(name: str, help: str) -> options.Decorator:
    valid = click.Choice(CHOICES[name], case_sensitive=False)
    return click.option(
        f"--{name}", type=valid, default=getattr(Settings, name), show_default=True, help=help
    )


def _by_node(ctx: click.Context, param: click.Parameter, pairs: Sequence[str]) -> dict[str, str]:
    named: dict[str, str] = {}
    for pair in pairs:
        node, _, name = pair.partition("=")
        if not node or not name:
            raise click.BadParameter(f'"{pair}" is not NODE=VOLUME. volnet describe MODEL lists the nodes.')
        if node in named:
            raise click.BadParameter(f'the node "{node}" is given twice.')
        named[node] = name
    return named


def _named(role: str, help: str) -> options.Decorator:
    return click.option(
        f"--{role}", f"{role}s", multiple=True, metavar="NODE=VOLUME", callback=_by_node, help=help
    )


@click.command("infer")
@click.argument("model")
@click.argument("volumes", nargs=-1, metavar="INPUT OUTPUT")
@_named("input", "An input by name, in place of INPUT. Repeat it for each.")
@_named("output", "An output by name, in place of OUTPUT. Those left out are not stored.")
@volume_options.region
@click.option("--mask", metavar="VOLUME", help="Predict only where this is not 0. It may be coarser.")
@_choice(
    "edge",
    "mirror gives the input's shape, and valid only the voxels whose whole context is in it.  "
    "[default: mirror, unless an imported model says valid]",
)
@_choice("normalize", "Scale the input as in training, or take its values as they are.")
@_choice(
    "defects",
    "Repair hot pixels, blank parts and drift, or keep them. "
    "auto repairs them if training did, and else refuses them.",
)
@_choice("contrast", "The input's, compared with the training images'. auto refuses one that seems inverted.")
@click.option("--tta", is_flag=True, help="Average over flips and transposes, at up to 48 times the work.")
@click.option("--tta-as-images", is_flag=True, help="Let --tta turn channels of unknown meaning as images.")
@_choice("dtype", "The output's type. uint8 stores 0 to 1 as 0 to 255.")
@click.option(
    "--ignore-voxel-size", is_flag=True, help="Accept a voxel size unlike that of the training data."
)
@options.memory
@click.option(
    "--block", type=options.TRIPLE, help="Output voxels per block.  [default: planned from --memory]"
)
@options.runtime
@volume_options.reading
@volume_options.writing
@cluster_options.cluster
@options.verbosity
def command(
    model: str,
    volumes: Sequence[str],
    inputs: dict[str, str],
    outputs: dict[str, str],
    engine: str,
    device: str,
    precision: str,
    threads: int | None,
    read_options: ReadOptions,
    write_options: WriteOptions,
    cluster: Cluster,
    as_json: bool,
    **settings: Any,
) -> None:
    """Predict over a volume of any size, block by block from disk to disk.

    MODEL is a folder that train or import-znn wrote. The result is the same for any blocks and workers, to
    rounding. Repeat an interrupted command to finish it.

    \b
    Examples:
      volnet infer run em.h5:/raw affinities.h5
      volnet infer run em.zarr out.zarr --region 0:100,:,: --dtype uint8 --memory 8G
      volnet infer run em.zarr out.zarr --workers 4 --dry-run
      volnet infer run em.zarr out.zarr --shard 0/16
      volnet infer stage2 --input image=em.h5 --input prior=stage1.h5@c=1 --output output=out.h5
    """
    expected = [role for role, named in (("INPUT", inputs), ("OUTPUT", outputs)) if not named]
    if len(volumes) != len(expected):
        wanted = " and ".join(expected) or "no other volume beside --input and --output"
        raise click.UsageError(f"After MODEL, give {wanted}. Found: {', '.join(volumes) or 'nothing'}.")
    chosen, runtime = Settings(**settings), Runtime(engine, device, precision, threads)

    from volnet.inference.job import infer_files

    with progress_bar() as progress:
        sources, targets = inputs or volumes[0], outputs or volumes[-1]
        report = infer_files(
            model, sources, targets, chosen, runtime, read_options, write_options, progress, cluster
        )
    cluster_options.show(report, as_json)
