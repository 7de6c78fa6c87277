"""Which files of a folder are its slices, and in what order."""

import collections
import fnmatch
import itertools
import logging
import re
from pathlib import Path

from volnet.errors import InputError
from volnet.volumes.names import VolumeName, format_of_folder, format_of_suffix

log = logging.getLogger(__name__)


def _natural(path: Path) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", path.name.lower()))]


def pictures_of(name: VolumeName) -> list[Path]:
    """The pictures in a folder, or that match a glob, in natural order. Hidden files do not count."""
    folder, pattern = (name.path.parent, name.path.name) if name.is_glob else (name.path, "*")
    found = [
        path
        for path in (folder.iterdir() if folder.is_dir() else ())
        if format_of_suffix(path.name) in ("tiff", "picture")
        and not path.name.startswith(".")
        and fnmatch.fnmatchcase(path.name.lower(), pattern.lower())
    ]
    return sorted(found, key=lambda path: (_natural(path), path.name))


def slices_of(name: VolumeName) -> list[Path]:
    """The slices, first to last. A stray picture is passed over, and a gap in the numbers is refused."""
    paths = pictures_of(name)
    below = (path for depth in ("*/", "*/*/") for path in name.path.glob(depth) if format_of_folder(path))
    if not paths and (store := next(below, None)):
        raise InputError(f"{name} is no volume itself. Name one inside it, such as {store}.")
    if not paths:
        raise InputError(
            f"{name} holds no TIFF or PNG slices, and is no Zarr, N5 or precomputed store. Check the path."
        )
    series = collections.defaultdict(list)
    for path in paths:
        kind = {".tiff": ".tif", ".jpeg": ".jpg"}.get(path.suffix.lower(), path.suffix.lower())
        series[re.sub("[0-9]+", "*", path.stem.lower()) + kind].append(path)
    numbered = {pattern: files for pattern, files in series.items() if "*" in pattern}
    if not numbered:
        return paths
    if len(numbered) > 1 and not name.is_glob:
        listed = "".join(
            f"\n  '{name.path / pattern}'  ({len(files)} files)"
            for pattern, files in list(numbered.items())[:10]
        )
        raise InputError(f"{name} holds several series of slices. Name one, in quotes:{listed}")
    if strays := [files[0].name for pattern, files in series.items() if pattern not in numbered]:
        log.info(f"{name}: passing over {', '.join(strays[:5])}, without a slice number.")
    for files in numbered.values():
        _check_numbers(name, files)
    return sorted(itertools.chain(*numbered.values()), key=_natural)


def _check_numbers(name: VolumeName, paths: list[Path]) -> None:
    """The first number that differs between the names must count up in even steps."""
    fields = list(zip(*(map(int, re.findall("[0-9]+", path.stem)) for path in paths), strict=True))
    numbers = next((field for field in fields if len(set(field)) > 1), fields[0])
    steps = [b - a for a, b in itertools.pairwise(numbers)]
    if 0 in steps:
        at = steps.index(0)
        raise InputError(
            f"{name}: {paths[at].name} and {paths[at + 1].name} both have the number {numbers[at]}. "
            "Remove one, or pick one series with a glob in quotes."
        )
    step = min(steps) if len(steps) > 1 else 1
    if gaps := [at for at, each in enumerate(steps) if each != step]:
        raise InputError(
            f"{name}: slice {numbers[gaps[0]] + step} is missing, between {paths[gaps[0]].name} and "
            f"{paths[gaps[0] + 1].name}. Put it back, copy a neighbour in its place, or renumber the slices."
        )
    if step > 1:
        log.info(
            f"{name}: the slices are numbered in steps of {step}, and are taken as consecutive sections."
        )
