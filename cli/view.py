"""`volnet view`"""

from typing import Any

import click

from volnet.commands.view import ViewOptions, view

from . import options


@click.command("view")
@click.argument("volumes", nargs=-1, metavar="VOLUME...")
@options.declared(ViewOptions)
def command(volumes: tuple[str, ...], **given: Any) -> None:
    """Look at images, affinities and labels in Neuroglancer, or draw their sections.

    It prints an address to open in a browser, and serves it until Ctrl-C. Each volume is placed by its voxel
    size and offset, and only what is on the screen is read. Folders from mesh and skeletonize, and a table
    from measure, belong to the last labels.

    \b
    Examples:
      volnet view em.h5:/raw affinities.h5 labels.h5
      volnet view em.h5:/raw labels.h5 meshes skeletons objects.csv
      volnet view em.zarr labels.h5 --port 8080
      volnet view em.h5:/raw labels.h5 --png look.png
    """
    click.echo(view(*volumes, announce=click.echo, **given))
