"""`volnet export`"""

import click

from volnet.commands.export import ExportOptions, export

from . import options


@click.command("export")
@click.argument("model")
@click.argument("output", metavar="OUT.onnx")
@options.declared(ExportOptions)
def command(model: str, output: str, overwrite: bool) -> None:
    """Write a model as ONNX.

    The file takes normalised float32 inputs (n, c, z, y, x) of any valid size, named as the net's nodes.
    Its metadata say how to normalise them, and which sizes are valid.

    \b
    Example:
      volnet export runs/unet unet.onnx
    """
    export(model, output, overwrite=overwrite)
