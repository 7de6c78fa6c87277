"""Whether two paths lead to the same place, by any link, mount or case of their letters."""

import os
from pathlib import Path


def real_path(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.realpath(path))


def file_id(path: Path) -> object:
    """A value that is equal for all the names of one file or folder, even one that is still to be made."""
    try:
        stat = path.stat()
    except OSError:
        return real_path(path)
    return (stat.st_dev, stat.st_ino) if stat.st_ino else real_path(path)  # some mounts number no files


def is_same(one: Path, other: Path) -> bool:
    return file_id(one) == file_id(other)


def is_within(path: Path, folder: Path) -> bool:
    """Whether `path` is `folder`, or lies in it."""
    path = real_path(path)
    return file_id(folder) in map(file_id, (path, *path.parents))
