"""Kernels on the graph of voxels and on the graph of regions. They check nothing: their callers do.

A module is imported when it is first named, as in `graph.sets.new_sets`. So a file that declares options
for `--help` can use kernels without loading numba.
"""

import importlib
from typing import TYPE_CHECKING

__all__ = [
    "ascent",
    "components",
    "height",
    "indices",
    "levels",
    "merging",
    "mutex",
    "pairs",
    "relabelling",
    "running",
    "sets",
    "sort",
    "squares",
]

if TYPE_CHECKING:
    from volnet.kernels.graph import (
        ascent,
        components,
        height,
        indices,
        levels,
        merging,
        mutex,
        pairs,
        relabelling,
        running,
        sets,
        sort,
        squares,
    )
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(name)
        return importlib.import_module(f"{__name__}.{name}")
