"""`volnet export`: write a model as an ONNX file."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path

from volnet.errors import InputError, import_extra
from volnet.files.output_file import OutputFile
from volnet.options import OVERWRITE, Options, takes

MOST_BYTES = 2**31 - 2**24  # a protobuf message ends at 2 GB

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportOptions(Options):
    overwrite: bool = OVERWRITE.field(help="Replace a file that was not made from this model.")


@takes(ExportOptions)
def export(model: str | os.PathLike[str], output: str | os.PathLike[str], *, options: ExportOptions) -> None:
    """Write the net of a model folder as ONNX, for normalised `(n, c, z, y, x)` inputs of any valid size."""
    import_extra("onnxscript", "export", "Exporting a model")
    from volnet.network.model import read_model
    from volnet.network.onnx_export import is_export, to_onnx

    path = Path(output)
    if path.suffix.lower() != ".onnx" or path.is_dir():
        raise InputError(f"{path} is not the name of an ONNX file. Give a file name that ends in .onnx.")
    stored = read_model(model)
    if sum(each.nbytes for each in stored.weights.values()) > MOST_BYTES:
        raise InputError(
            f"The weights of {model} exceed the 2 GB that one ONNX file holds. Export a smaller net."
        )
    target = OutputFile(
        path,
        inputs=[each for each in Path(model).iterdir() if each.suffix.lower() != ".onnx"],
        overwrite=options.overwrite,
        is_ours=lambda path: is_export(path, stored),
        reason="was not made from this model",
    )
    if not options.overwrite and is_export(path, stored):
        log.info("%s is already exported from this model.", path)
        return
    target.save(to_onnx(stored))
    log.info("Wrote %s.", path)
