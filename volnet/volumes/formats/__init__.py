"""A module for each format, imported on first use, with a function `read` and a class `Writer`.

The longer writers have modules of their own.
"""

import importlib
from collections.abc import Callable

from volnet.volumes.names import STORES, VolumeName
from volnet.volumes.options import ReadOptions, WriteOptions
from volnet.volumes.source import Source, blamed_on
from volnet.volumes.writer import Writer

__all__ = ["STORES", "reader", "writer"]


def reader(format: str) -> Callable[[VolumeName, ReadOptions], Source]:
    def read(name: VolumeName, options: ReadOptions) -> Source:
        with blamed_on(name, "it cannot be read"):
            return importlib.import_module(f"{__name__}.{format}").read(name, options)

    return read


def writer(format: str, name: VolumeName, options: WriteOptions) -> Writer:
    module = f"{format}_writer" if format in ("hdf5", "slices", "tiff", "zarr") else format
    return importlib.import_module(f"{__name__}.{module}").Writer(name, options)
