"""The formats of volumes. Each is a module here that defines a `FORMAT`, and is listed in `MODULES`."""

from __future__ import annotations

import contextlib
import functools
import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from volnet.errors import InputError, VolnetError

if TYPE_CHECKING:
    from volnet.volumes.formats.store import Node, Store
    from volnet.volumes.names import VolumeName
    from volnet.volumes.options import ReadOptions, WriteOptions
    from volnet.volumes.source import Source
    from volnet.volumes.writer import Writer

MODULES = ("hdf5", "zarr", "n5", "precomputed", "tiff", "picture", "npy", "mrc", "nifti", "raw", "slices")


def _unsupported(name: VolumeName, options: object) -> NoReturn:
    raise InputError(f"{name}: volnet does not write this format. Use .h5 or .zarr.")


@dataclass(frozen=True, eq=False)
class Format:
    """How volumes of one format are recognised, read and written, and what the rest of volnet may assume."""

    name: str
    read: Callable[[VolumeName, ReadOptions], Source] = _unsupported
    writer: Callable[[VolumeName, WriteOptions], Writer] = _unsupported
    suffixes: tuple[str, ...] = ()  # in lower case, the usual one first
    marks: Sequence[tuple[int, bytes]] = ()  # bytes that a file has at an offset, within its first 1024
    detect: Callable[[VolumeName], bool] = lambda name: False  # by other signs, such as a file beside it
    side_files: Callable[[Path], list[Path]] = lambda path: []  # also read, so no output may replace them

    has_datasets: bool = False  # one file holds several arrays, named as in em.h5:/raw
    may_be_slice: bool = False  # a folder of such files is a stack
    file_per_section: bool = False
    decodes_sections: bool = False  # any part of a section costs as much as all of it
    znn_layout: bool = False  # its affinities are in ZNN's layout

    # A store is a folder with a file for each chunk. It may be remote, and have several writers at once.
    node_at: Callable[[Store], Node | None] | None = None  # makes it a store
    store_files: tuple[str, ...] = ()  # any of them shows that a folder is such a store
    attribute_files: tuple[str, ...] = ()  # its other metadata
    schemes: tuple[str, ...] = ()  # prefixes that name it, as in n5://
    has_groups: bool = False  # any folder in it may be taken for an array

    @property
    def is_store(self) -> bool:
        return self.node_at is not None

    def open(self, name: VolumeName, options: ReadOptions) -> Source:
        with blamed_on(name, "it cannot be read"):
            return self.read(name, options)


NO_FORMAT = Format("array")
"""Of what is in memory, or is no volume."""


@functools.cache
def known() -> dict[str, Format]:
    """Every format by its name. They are imported only now, which keeps their libraries out of --help."""
    return {name: importlib.import_module(f"{__name__}.{name}").FORMAT for name in MODULES}


def first(test: Callable[[Format], object]) -> Format | None:
    return next(filter(test, known().values()), None)


def usual_suffixes() -> str:
    return ", ".join(format.suffixes[0] for format in known().values() if format.suffixes)


def metadata_files() -> list[str]:
    return [file for format in known().values() for file in (*format.store_files, *format.attribute_files)]


@contextlib.contextmanager
def blamed_on(name: object, what: str) -> Iterator[None]:
    """Turn whatever a format's library raises on a broken file into one message."""
    try:
        yield
    except (VolnetError, MemoryError):
        raise
    except PermissionError as error:
        raise InputError(f"{name}: permission to read it is denied. Check its owner and mode.") from error
    except Exception as error:
        cause = str(error).split(" [tensorstore")[0].split(" [source locations")[0][:300].rstrip(". ")
        raise InputError(
            f"{name}: {what} ({cause or type(error).__name__}). If it is damaged or cut short, copy it again."
        ) from error
