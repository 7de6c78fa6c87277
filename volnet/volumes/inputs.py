"""Where an input's voxels and description really lie, so that no output takes their place."""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path

from volnet.errors import InputError
from volnet.volumes.names import Name, VolumeName, parse_name

_SIDE_FILES = (".json", ".size")


def input_paths(names: Iterable[Name | VolumeName | None]) -> list[Path]:
    """The files and folders that these volumes are read from. A name that is None or wrong has none."""
    paths = []
    for name in filter(None, names):
        with contextlib.suppress(InputError, OSError):  # whoever opens it will say what is wrong
            paths += _paths_of(parse_name(name))
    return paths


def _paths_of(name: VolumeName) -> list[Path]:
    from volnet.volumes.formats.slice_names import pictures_of

    if name.remote:
        return []
    if name.is_glob:
        return [*pictures_of(name), name.path.with_name("volnet.json")]
    if name.path.is_dir():
        return [name.path, *pictures_of(name)]
    beside = [Path(f"{path}{end}") for path in (name.path, name.path.resolve()) for end in _SIDE_FILES]
    return [name.path, *filter(os.path.isfile, beside)]
