"""`volnet convert`"""

from typing import Any

import click

from volnet.commands.convert import ConvertOptions, convert

from . import job_report, options
from .console import progress_bar


@click.command("convert")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.argument("output")
@options.declared(ConvertOptions)
@options.as_json
def command(inputs: tuple[str, ...], output: str, as_json: bool, **given: Any) -> None:
    """Copy volumes into another format, with their voxel size and offset.

    The output's name says its format: .h5, .zarr, .n5, .precomputed, .tif, .mrc, .nii.gz, .npy, .raw, a
    folder for TIFF slices, or 'folder/*.png'. A volume of any size is streamed, and an interrupted copy
    resumes.

    \b
    Examples:
      volnet convert slices/ em.h5:/raw --voxel-size 40,4,4
      volnet convert em.h5:/raw part.zarr --region 0:100,0:512,0:512 --pyramid
      volnet convert slices/ s3://bucket/em.zarr --pyramid --workers 8
      volnet convert labels.tif coarse.tif --resample 500,250,250
      volnet convert labels.tif whole.tif --drop-edge --drop-smaller 100
      volnet convert a.h5 b.h5 c.h5 ensemble.h5 --mean
      volnet convert znn.bin affinities.h5 --layout znn --dtype uint8
    """
    with progress_bar() as progress:
        report = convert(inputs, output, progress=progress, **given)
    job_report.show(report, as_json)
