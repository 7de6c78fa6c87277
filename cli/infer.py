"""volnet infer"""

from collections.abc import Sequence
from typing import Any

import click

from volnet.commands.infer import InferOptions, infer

from . import job_report, options
from .console import progress_bar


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


inputs_by_node = _named("input", "An input by name, in place of INPUT. Repeat it for each.")


@click.command("infer")
@click.argument("model")
@click.argument("volumes", nargs=-1, metavar="INPUT OUTPUT")
@inputs_by_node
@_named("output", "An output by name, in place of OUTPUT. Those left out are not stored.")
@options.declared(InferOptions)
@options.as_json
def command(
    model: str,
    volumes: Sequence[str],
    inputs: dict[str, str],
    outputs: dict[str, str],
    as_json: bool,
    **given: Any,
) -> None:
    """Run the net over a volume of any size, block by block from disk to disk.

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
    with progress_bar() as progress:
        report = infer(model, inputs or volumes[0], outputs or volumes[-1], progress=progress, **given)
    job_report.show(report, as_json)
