"""`volnet export`: write a model as an ONNX file, or as a bioimage.io package."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from volnet.errors import InputError, import_extra
from volnet.files.output_file import OutputFile
from volnet.options import OVERWRITE, Options, option, takes

log = logging.getLogger(__name__)


def _names(given: str | Sequence[str]) -> tuple[str, ...]:
    names = (given,) if isinstance(given, str) else tuple(given)
    if not all(name.strip() and not set(name) & set("/\\") for name in names):
        raise InputError(
            "a name may be neither empty nor hold a slash. Give the option once for each author."
        )
    return names


def _identifier(given: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9.+-]+", given):
        raise InputError(f'"{given}" is no SPDX identifier. Write one such as CC-BY-4.0 or MIT.')
    return given


@dataclass(frozen=True)
class ExportOptions(Options):
    author: tuple[str, ...] = option(
        (), "An author of a package. Give it once for each.", _names, "NAME", repeated=True
    )
    license: str | None = option(
        None, "A package's licence, as an SPDX identifier such as CC-BY-4.0.", _identifier, "ID"
    )
    overwrite: bool = OVERWRITE.field(help="Replace a file that was not made from this model.")


@takes(ExportOptions)
def export(model: str | os.PathLike[str], output: str | os.PathLike[str], *, options: ExportOptions) -> None:
    """Write the net of a model folder as `.onnx`, or as a bioimage.io package in a `.zip`.

    The ONNX file takes normalised `(n, c, z, y, x)` inputs of any valid size. A package adds the scaling.
    """
    import_extra("onnxscript", "export", "Exporting a model")
    from volnet.network.model import read_model
    from volnet.network.onnx_export import is_export, to_onnx
    from volnet.network.onnx_import.reading import MOST_BYTES
    from volnet.zoo.writing import is_package_of, to_package

    path, suffixes = Path(output), (".onnx", ".zip")
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(
            f"{path} is not the name of an ONNX file or a package. Give a file name that ends in .onnx, or "
            "in .zip for bioimage.io."
        )
    packaged = path.suffix.lower() == ".zip"
    if not packaged and (options.author or options.license):
        raise InputError("--author and --license belong to a package. Leave them out, or export a .zip.")
    stored = read_model(model)
    if sum(each.nbytes for each in stored.weights.values()) > MOST_BYTES:
        raise InputError(
            f"The weights of {model} exceed the 2 GB that one ONNX file holds. Export a smaller net."
        )
    credits = {"authors": [{"name": name} for name in options.author], "license": options.license}
    credits = {key: value for key, value in credits.items() if value}

    def is_ours(path: Path) -> bool:
        return is_package_of(path, stored, credits) if packaged else is_export(path, stored)

    target = OutputFile(
        path,
        inputs=[each for each in Path(model).iterdir() if each.suffix.lower() not in suffixes],
        overwrite=options.overwrite,
        is_ours=is_ours,
        reason="was not made from this model" + " with these options" * packaged,
    )
    if not options.overwrite and is_ours(path):
        log.info("%s is already exported from this model.", path)
        return
    target.save(to_package(stored, path.stem, credits) if packaged else to_onnx(stored))
    log.info("Wrote %s.", path)
