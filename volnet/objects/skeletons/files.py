"""Read skeletons, in whichever form they are stored."""

from collections.abc import Iterator
from pathlib import Path

from volnet.errors import InputError
from volnet.objects.skeletons.precomputed import read_precomputed
from volnet.objects.skeletons.skeleton import Skeleton
from volnet.objects.skeletons.swc import read_swc


def swc_files(folder: Path) -> list[Path]:
    """With numbers in their order. Hidden files, such as the `._1.swc` of macOS, are no skeletons."""
    found = (path for path in folder.iterdir() if path.suffix.lower() == ".swc" and path.name[0] != ".")
    return sorted(found, key=lambda path: (len(path.stem), path.stem))


def read_skeletons(path: Path) -> Iterator[tuple[str, Skeleton]]:
    """Each with its name, which is its file's or its id. `path` is a SWC file, a folder, or precomputed."""
    if not path.exists():
        raise InputError(f"{path} does not exist.")
    if files := swc_files(path) if path.is_dir() else [path]:
        return ((file.stem, read_swc(file)) for file in files)
    if (path / "info").is_file():
        return ((str(label), skeleton) for label, skeleton in read_precomputed(path))
    raise InputError(f"{path} holds no skeletons. Name a folder of .swc files, or of precomputed skeletons.")
