"""`volnet export`"""

from typing import Any

import click

from volnet.commands.export import ExportOptions, export

from . import options


@click.command("export")
@click.argument("model")
@click.argument("output", metavar="OUT.onnx|OUT.zip")
@options.declared(ExportOptions)
def command(model: str, output: str, **given: Any) -> None:
    """Write a model as ONNX, or as a bioimage.io package.

    The ONNX file takes normalised float32 inputs (n, c, z, y, x) of any valid size, named as the net's nodes.
    Its metadata say how to normalise them, and which sizes are valid. A .zip is a package for ilastik,
    deepImageJ and BiaPy, which scale the image and tile it as the package says.

    \b
    Examples:
      volnet export runs/unet unet.onnx
      volnet export runs/unet unet.zip --license CC-BY-4.0
    """
    export(model, output, **given)
