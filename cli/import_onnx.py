"""`volnet import-onnx`"""

from typing import Any

import click

from volnet.commands.import_onnx import ImportOnnxOptions, import_onnx

from . import options


@click.command("import-onnx")
@click.argument("net", metavar="NET.onnx|PACKAGE.zip")
@click.option("--out", metavar="MODEL", required=True, help="The model folder to write.")
@options.declared(ImportOnnxOptions)
def command(net: str, out: str, **given: Any) -> None:
    """Turn another program's convolutional net into a model.

    The net becomes a readable spec, MODEL/spec.yaml, and is checked against ONNX Runtime. ONNX does not say
    how the input is scaled or what the output holds: predict and segment need --normalize and --target.
    A bioimage.io package with ONNX weights states the scaling itself.

    \b
    Example:
      volnet import-onnx unet.onnx --normalize volume --target boundary --out unet
      volnet predict unet stack.tif labels.tif
    """
    import_onnx(net, out, **given)
