"""`volnet convert`"""

from typing import Any

import click

from volnet.volumes import ReadOptions, WriteOptions

from . import affinity_options, options, volume_options
from .console import progress_bar


@click.command("convert")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.argument("output")
@click.option(
    "--dtype",
    type=volume_options.DTYPE,
    help="The output's type. Affinities are scaled, with 1 as 255 in uint8. "
    "Any other value that the type cannot hold is refused.",
)
@click.option(
    "--concat", type=click.Choice(list("czyx"), case_sensitive=False), help="Join the inputs along this axis."
)
@click.option("--mean", is_flag=True, help="Average the inputs, such as the predictions of several models.")
@volume_options.region
@volume_options.reading
@affinity_options.layout
@affinity_options.to_layout
@volume_options.writing
@options.verbosity
def command(
    inputs: tuple[str, ...],
    output: str,
    read_options: ReadOptions,
    write_options: WriteOptions,
    **settings: Any,
) -> None:
    """Copy volumes into another format, with their voxel size and offset.

    The output's name says its format: .h5, .zarr, .n5, .precomputed, .tif, .mrc, .npy, .raw, a folder for
    TIFF slices, or 'folder/*.png'. A volume of any size is streamed, and an interrupted copy resumes.

    \b
    Examples:
      volnet convert slices/ em.h5:/raw --voxel-size 40,4,4
      volnet convert em.h5:/raw part.zarr --region 0:100,0:512,0:512 --pyramid
      volnet convert a.h5 b.h5 c.h5 ensemble.h5 --mean
      volnet convert znn.bin affinities.h5 --layout znn --dtype uint8
    """
    from volnet.affinities.conversion import convert_files

    with progress_bar() as progress:
        convert_files(inputs, output, read_options, write_options, progress=progress, **settings)
