"""Volume names, such as `em.h5:/raw@c=0:3`, and the format that each one stands for."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from volnet.errors import InputError
from volnet.volumes import formats
from volnet.volumes.formats import Format

Name = str | os.PathLike[str]

ENDING = r"@(?:[ct]=[^/\\.@]*|sparse|unoriented)"
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+]+)://")  # at least two letters, because C: is a drive
_CHANNELS = re.compile(r"([0-9]{1,9})|([0-9]{0,9}):([0-9]{0,9})")


@dataclass(frozen=True)
class VolumeName:
    """`location` is a path, a glob or an address. `format` is set where a prefix such as `n5://` gave it.

    `besides` is a path within the file or store that does not count where its only array is meant.
    `channels`, `time`, `sparse` and `unoriented` are what `@c=`, `@t=`, `@sparse` and `@unoriented` said.
    """

    text: str
    location: str
    dataset: str | None = None
    channels: slice | None = None
    format: Format | None = None
    besides: str | None = None
    time: int | None = None
    sparse: bool = False
    unoriented: bool = False

    def __str__(self) -> str:
        return self.text

    @property
    def remote(self) -> bool:
        return bool(_SCHEME.match(self.location))

    @property
    def path(self) -> Path:
        return Path(self.location)

    @property
    def is_glob(self) -> bool:
        """Square brackets alone make no glob, since files have them in their names."""
        wild = not self.remote and not self.dataset and bool(re.search("[*?]", self.path.name))
        return wild and not os.path.lexists(self.path)


def format_of_suffix(name: str) -> Format | None:
    return formats.first(lambda format: name.lower().endswith(format.suffixes))


def format_of_folder(path: Path) -> Format | None:
    return formats.first(lambda format: any((path / file).is_file() for file in format.store_files))


def enclosing_store(location: str) -> tuple[Format, str] | None:
    """The format and the root of the innermost store, such as `a.zarr`, in a path or an address."""
    for end in reversed([*re.finditer(r"[/\\]|$", location)]):
        if (format := format_of_suffix(root := location[: end.start()])) and format.is_store:
            return format, root
    return None


def _split_prefix(text: str) -> tuple[Format | None, str, str]:
    """The format that a prefix such as `n5://` names, that prefix, and the path or address after it."""
    scheme, _, rest = text.partition("://")
    if _SCHEME.match(text) and (format := formats.first(lambda format: scheme.lower() in format.schemes)):
        return format, f"{scheme}://", rest.removeprefix("file://")
    return None, "", text.removeprefix("file://")


def parse_name(name: Name | VolumeName) -> VolumeName:
    """Split a name into its parts. A file of that very name is meant, whatever the name holds."""
    if isinstance(name, VolumeName):
        return name
    if not isinstance(name, str | os.PathLike):
        raise InputError(f"A volume's name must be text or a path, and not {type(name).__name__}.")
    text = rest = os.fspath(name)
    picks: dict[str, Any] = {}
    while not os.path.lexists(rest) and (ending := re.search(rf"{ENDING}\Z", rest)):
        rest, picks = rest[: ending.start()], picks | _parse_ending(text, ending[0][1:])
    format, _, rest = _split_prefix(rest)
    if not rest.strip() or re.search("[\0\ud800-\udc7f\udd00-\udfff]", rest):
        raise InputError(f"{text!r} is not a volume's name. Give a path such as em.h5:/raw or stack.tif.")
    if scheme := _SCHEME.match(rest):
        if scheme[1] not in ("http", "https", "s3", "gs") or not rest[scheme.end() :].strip("/"):
            raise InputError(
                f"{text}: this is not an address. Use http://, https://, s3:// or gs://, then a path."
            )
        return VolumeName(text, rest.rstrip("/"), None, format=format, **picks)
    location, dataset = _split_dataset(os.path.expanduser(rest))  # noqa: PTH111 (Path's raises for no such user)
    lengths = [len(os.fsencode(part)) for part in Path(location).parts]
    if len(os.fsencode(location)) > 4000 or max(lengths, default=0) > 255:
        raise InputError(f"{text[:60]}...: this name is too long for a file. Use a shorter one.")
    return VolumeName(text, location, dataset, format=format, **picks)


def _parse_ending(text: str, ending: str) -> dict[str, Any]:
    kind, _, picked = ending.partition("=")
    if kind in ("sparse", "unoriented"):
        return {kind: True}
    if kind == "t":
        if not re.fullmatch("[0-9]{1,9}", picked):
            raise InputError(f'{text}: "@t={picked}" picks no time point. Write @t=0 for the first.')
        return {"time": int(picked)}
    if match := _CHANNELS.fullmatch(picked):
        start = int(match[1] or match[2] or 0)
        stop = start + 1 if match[1] else int(match[3]) if match[3] else None
        if stop is None or stop > start:
            return {"channels": slice(start, stop)}
    raise InputError(f'{text}: "@c={picked}" picks no channel. Write @c=1 for one, or @c=0:3 for three.')


def _split_dataset(text: str) -> tuple[str, str | None]:
    """Find the colon, or the slash after an HDF5 file, at which the path ends and the dataset begins."""
    if os.path.lexists(text):
        return text, None
    cuts = [(text[: at.start()], at[0], text[at.end() :]) for at in re.finditer("[:/]", text)]
    for must_exist in (True, False):
        for path, separator, inside in cuts:
            format = format_of_suffix(path) or formats.NO_FORMAT
            if separator == ":" and format.is_store and inside.startswith("/") and not must_exist:
                return path + inside, None
            if must_exist:
                is_cut = format.has_datasets or (separator + inside).startswith(":/")
                found = is_cut and os.path.isfile(path)  # noqa: PTH113 (Path's raises for a long name)
            else:
                found = format.has_datasets and separator == ":"
            if found:
                parts = [part for part in inside.split("/") if part not in ("", ".")]
                return path, "/" + "/".join(parts) if parts else None
    return text, None


def relative_name(name: Name, folder: Name) -> str:
    """The name of a volume that a file in `folder` calls `name`. Addresses and absolute paths stay."""
    text = os.fspath(name)
    _, prefix, rest = _split_prefix(text)
    if _SCHEME.match(rest) or rest.startswith("~"):
        return text
    return prefix + os.path.join(folder, rest)  # noqa: PTH118 (Path would drop a closing slash)


def output_format(name: Name | VolumeName) -> Format:
    """The format in which an output of this name is written."""
    name = parse_name(name)
    store, slices = enclosing_store(name.location), formats.known()["slices"]
    if name.channels is not None or name.time is not None or name.sparse or name.unoriented:
        raise InputError(f"{name}: only an input can pick channels or a time point. Leave out the @ part.")
    if name.format:
        return name.format
    if name.remote and not store:
        raise InputError(f"{name}: an address must name a .zarr or .n5 store, or start with precomputed://.")
    if name.dataset:
        return formats.known()["hdf5"]
    if name.is_glob and name.path.name.count("*") == 1:
        return slices
    if not name.remote and (format := format_of_suffix(name.path.name)):
        return format
    if store:
        return store[0]
    if name.path.is_dir():
        return format_of_folder(name.path) or slices
    if name.location.endswith(("/", os.sep)) or not name.path.suffix:
        return slices
    raise InputError(
        f'{name}: the ending "{name.path.suffix}" names no format that volnet writes. '
        f"Use one of {formats.usual_suffixes()}, or end with / for a folder of slices."
    )
