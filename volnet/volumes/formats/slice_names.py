"""Which files of a folder are its slices, and in what order."""

import collections
import fnmatch
import itertools
import logging
import re
import shlex
from pathlib import Path

from volnet.errors import InputError
from volnet.volumes.formats import known
from volnet.volumes.names import VolumeName, format_of_folder
from volnet.volumes.source import ambiguous

log = logging.getLogger(__name__)


def _natural(path: Path) -> list[str | int]:
    return [int(part) if at % 2 else part for at, part in enumerate(re.split("([0-9]+)", path.name.lower()))]


def pictures_of(name: VolumeName) -> list[Path]:
    """The pictures in a folder, or that match a glob, in natural order. Hidden files do not count."""
    folder, pattern = (name.path, "*") if name.path.is_dir() else (name.path.parent, name.path.name.lower())
    suffixes = tuple(end for format in known().values() if format.may_be_slice for end in format.suffixes)
    files = folder.iterdir() if folder.is_dir() else ()
    # iCloud leaves .name.icloud in place of a file that it has evicted.
    names = {re.sub(r"^\.(.+)\.icloud$", r"\1", path.name) for path in files}
    pictures = [folder / each for each in names if each[0] != "." and each.lower().endswith(suffixes)]
    for each in (pattern.replace("[", "[[]"), pattern):  # square brackets stand for themselves, if they can
        if found := [path for path in pictures if fnmatch.fnmatchcase(path.name.lower(), each)]:
            break
    return sorted(found, key=lambda path: (_natural(path), path.name))


def numbered_pictures(name: VolumeName) -> list[Path]:
    """The pictures that would be read as slices. One without a number is passed over."""
    return list(filter(_numbers, pictures_of(name)))


def _numbers(path: Path) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", path.stem)]


def _series(paths: list[Path]) -> dict[str, list[Path]]:
    """The numbered pictures by series, each under a glob whose stars stand for its changing numbers."""
    alike, series = collections.defaultdict(list), collections.defaultdict(list)
    for path in filter(_numbers, paths):
        kind = {".tiff": ".tif", ".jpeg": ".jpg"}.get(path.suffix.lower(), path.suffix.lower())
        alike[re.sub("[0-9]+", "*", path.stem.lower()), kind].append(path)
    for files in alike.values():
        counts = [len(set(field)) for field in zip(*map(_numbers, files), strict=True)]
        changing = [at for at, count in enumerate(counts) if count > 1] or [len(counts) - 1]
        if counts[changing[0]] < len(files):  # channels, time points or tiles, each with all the sections
            marked = [at for at in changing if re.split("[0-9]+", files[0].stem.lower())[at].endswith("z")]
            changing = marked[-1:] or [max(changing[::-1], key=counts.__getitem__)]
        ending = files[0].suffix if len({path.suffix.lower() for path in files}) == 1 else ".*"
        for path in files:
            parts = re.split("([0-9]+)", path.stem.lower())
            stem = ("*" if at % 2 and at // 2 in changing else part for at, part in enumerate(parts))
            series["".join(stem) + ending.lower()].append(path)
    return series


def slices_of(name: VolumeName) -> list[Path]:
    """The slices, first to last. A stray picture is passed over, and a gap in the numbers is refused."""
    paths, whole_folder = pictures_of(name), name.path.is_dir()
    below = (path for depth in ("*/", "*/*/") for path in name.path.glob(depth) if format_of_folder(path))
    if not paths and (store := next(below, None)):
        raise InputError(f"{name} is no volume itself. Name one inside it, such as {store}.")
    if not paths:
        raise InputError(
            f"{name} holds no TIFF or PNG slices, and is no Zarr, N5 or precomputed store. Check the path."
        )
    if not (series := _series(paths)):
        if whole_folder and len(paths) > 1:
            raise InputError(
                f"{name} holds pictures without slice numbers, such as {paths[0].name} and {paths[1].name}. "
                f"Name one, or give {shlex.quote(str(name.path / '*'))} to stack them in that order."
            )
        return paths
    if strays := [path.name for path in paths if not _numbers(path)]:
        log.info(f"{name}: passing over {', '.join(strays[:5])}, without a slice number.")
    if len(series) > 1 and not whole_folder:
        ordered = sorted(itertools.chain(*series.values()), key=_numbers)
        first = _numbers(ordered[0])[-1]
        if [_numbers(path)[-1] for path in ordered] == list(range(first, first + len(ordered))):
            return ordered  # one count that runs through them all
        if (pattern := name.path.name.lower()) in series:
            series = {pattern: series[pattern]}
    if len(series) > 1:
        globs = {str(files[0].with_name(glob)): f"({len(files)} files)" for glob, files in series.items()}
        remedy = "Name one, in quotes, or join them with volnet convert --concat"
        raise ambiguous(name, "series of slices", globs, remedy)
    (files,) = series.values()
    _check_numbers(name, files)
    return files


def _check_numbers(name: VolumeName, paths: list[Path]) -> None:
    """The first number that differs between the names must count up in even steps."""
    fields = list(zip(*map(_numbers, paths), strict=True))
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
        log.info(f"{name}: the slices are numbered in steps of {step}, and are taken as consecutive.")
