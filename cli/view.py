"""`volnet view`: look at volumes in Neuroglancer, or draw their sections."""

import contextlib
import functools
import logging
import time
from typing import Any
from urllib.parse import urlsplit

import click

from volnet.geometry import parse_triple
from volnet.volumes.options import ReadOptions

from . import options, volume_options

log = logging.getLogger(__name__)


@click.command("view")
@click.argument("volumes", nargs=-1, metavar="VOLUME...")
@click.option(
    "--raw", multiple=True, metavar="VOLUME", help="Show this as an image, whatever it seems to be."
)
@click.option(
    "--labels", multiple=True, metavar="VOLUME", help="Show this as labels, whatever it seems to be."
)
@click.option(
    "--at",
    type=options.Parsed("z,y,x", functools.partial(parse_triple, minimum=0)),
    help="The voxel of the first input to look at.  [default: the middle of what all volumes cover]",
)
@click.option(
    "--port",
    type=click.IntRange(0, 65535),
    metavar="N",
    help="The port on 127.0.0.1, to name in an SSH tunnel.  [default: any free one]",
)
@click.option("--any-user", is_flag=True, help="Serve any user of this machine who has the address.")
@click.option(
    "--png", metavar="FILE", help="Draw three orthogonal sections into this file, and serve nothing."
)
@options.overwrite
@volume_options.region
@volume_options.reading
@options.verbosity
def command(
    volumes: tuple[str, ...],
    raw: tuple[str, ...],
    labels: tuple[str, ...],
    port: int | None,
    any_user: bool,
    png: str | None,
    overwrite: bool,
    read_options: ReadOptions,
    **place: Any,
) -> None:
    """Look at images, affinities and labels in Neuroglancer, or draw their sections.

    It prints an address to open in a browser, and serves it until Ctrl-C. Each volume is placed by its voxel
    size and offset, and only what is on the screen is read.

    \b
    Examples:
      volnet view em.h5:/raw affinities.h5 labels.h5
      volnet view em.zarr labels.h5 --port 8080
      volnet view em.h5:/raw labels.h5 --png look.png
    """
    groups = ((raw, "image"), (volumes, None), (labels, "labels"))
    if not (names := [(name, kind) for group, kind in groups for name in group]):
        raise click.UsageError("There is nothing to show. Name one volume or more.")
    if png is not None and port is not None:
        raise click.UsageError("--png draws a file and serves nothing, so it takes no --port. Give one.")

    from volnet.report.files import check_target
    from volnet.report.layers import open_scene

    inputs = [*raw, *volumes, *labels, place["region_of"]]
    path = None if png is None else check_target(png, (".png",), overwrite=overwrite, inputs=inputs)
    with contextlib.ExitStack() as closer:
        scene = open_scene(names, closer, read_options, **place)
        if path:
            from volnet.report.planes import draw_planes

            draw_planes(scene, path)
            click.echo(path)
            return

        from volnet.report.viewer import serving

        click.echo(address := closer.enter_context(serving(scene, port or 0, any_user=any_user)))
        tunnel = "{0}:127.0.0.1:{0}".format(urlsplit(address).port)
        log.info("Open that in a browser. Ctrl-C stops. From another machine, first: ssh -L %s HOST", tunnel)
        while True:
            time.sleep(3600)
