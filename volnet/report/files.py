"""The file of a page or a picture. It replaces one that volnet drew, and no other file unless asked to."""

from collections.abc import Iterable
from pathlib import Path

from volnet.errors import InputError
from volnet.files.output_file import OutputFile
from volnet.volumes import Name
from volnet.volumes.inputs import input_paths

MARK = "Drawn by volnet"
"""Stands near the start of every page and picture."""

_HEAD_BYTES = 512


def check_target(
    name: Name, suffixes: tuple[str, ...], *, overwrite: bool, inputs: Iterable[Name | None] = ()
) -> OutputFile:
    """Refuse a name that cannot or must not be written, before any work. `inputs` name volumes."""
    path = Path(name)
    if path.suffix.lower() not in suffixes or path.is_dir():
        raise InputError(f"{path} is not a name for this file. Give one that ends in {suffixes[0]}.")
    return OutputFile(
        path,
        inputs=input_paths(inputs),
        overwrite=overwrite,
        is_ours=drawn_by_volnet,
        reason="volnet did not draw it",
    )


def check_drawing(path: Path, inputs: Iterable[Name | None] = ()) -> OutputFile:
    """The same for a name that volnet chose, under which no option replaces a file of the user's."""
    if path.is_file() and path.stat().st_size and not drawn_by_volnet(path):
        raise InputError(f"{path} exists, and volnet did not draw it. Move it, or choose another folder.")
    return check_target(path, (path.suffix.lower(),), overwrite=False, inputs=inputs)


def drawn_by_volnet(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return MARK.encode() in file.read(_HEAD_BYTES)


def drawable(text: str) -> str:
    """A file's name need not be valid Unicode, and pages and fonts take nothing else."""
    return text.encode(errors="replace").decode()
