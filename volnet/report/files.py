"""Saving a page or a picture. It replaces one that volnet drew, and no other file unless asked to."""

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


def drawn_by_volnet(path: Path) -> bool:
    with path.open("rb") as file:
        return MARK.encode() in file.read(_HEAD_BYTES)


def save(target: OutputFile | Path, content: bytes) -> None:
    """In one step, so that a browser never loads half a page. A bare path replaces only volnet's drawing."""
    if isinstance(target, Path):
        target = check_target(target, (target.suffix.lower(),), overwrite=False)
    target.save(content)


def drawable(text: str) -> str:
    """A file's name need not be valid Unicode, and pages and fonts take nothing else."""
    return text.encode(errors="replace").decode()
