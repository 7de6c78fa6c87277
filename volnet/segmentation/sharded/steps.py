"""The steps of the stage "graph", and the files of named arrays that their tasks leave for later ones."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save

from volnet.jobs.job import Job
from volnet.jobs.stages import Stage
from volnet.machine import release_memory
from volnet.segmentation.budget import MemoryLimit
from volnet.segmentation.pieces import narrowed
from volnet.segmentation.sharded.tree import Tree

Table = dict[str, np.ndarray]

_FEW_COLUMNS = 16  # are stored apart, so that each takes only the bytes that it needs


def _narrow(values: np.ndarray) -> np.ndarray:
    is_natural = values.dtype.kind in "iu" and values.min(initial=0) >= 0
    return np.ascontiguousarray(narrowed(values) if is_natural else values)


def _encoded(table: Table) -> bytes:
    """The table is emptied, so that its arrays are freed one by one."""
    stored, forms = Table(), dict[str, str]()
    while table:
        name, array = table.popitem()
        apart = array.ndim == 2 and array.shape[1] <= _FEW_COLUMNS
        forms[name] = " ".join(map(str, (array.dtype, int(apart), *array.shape)))
        stored |= {f"{name} {i}": _narrow(each) for i, each in enumerate(array.T if apart else [array])}
        del array
    return save(stored, forms)


class Stored:
    """The table of one task. An array is read when it is asked for, in the type that it had."""

    def __init__(self, file: Any) -> None:
        self._file, self._forms = file, file.metadata()

    def __contains__(self, name: str) -> bool:
        return name in self._forms

    def names(self, prefix: str) -> list[str]:
        return [name.removeprefix(prefix) for name in self._forms if name.startswith(prefix)]

    def __getitem__(self, name: str) -> np.ndarray:
        return self.rows(name)

    def rows(self, name: str, start: int = 0, stop: int | None = None) -> np.ndarray:
        dtype, apart, length, *rest = self._forms[name].split()
        start, stop = int(start), int(length if stop is None else stop)
        array = np.empty((stop - start, *map(int, rest)), dtype)
        for i, each in enumerate((array.T if int(apart) else [array]) if len(array) else ()):
            each[:] = self._file.get_slice(f"{name} {i}")[start:stop]
        return array


@dataclass(frozen=True)
class Files:
    """Those of one step: a table for each task."""

    job: Job
    step: str

    def _name(self, task: int) -> str:
        return f"{self.step}/{task // 1000}/{task}"

    def save(self, task: int, table: Table) -> None:
        with self.job.saving(self._name(task)) as file:
            file.write(_encoded(table))

    def __getitem__(self, task: int) -> Stored:
        return Stored(safe_open(self.job.folder / self._name(task), "numpy"))


@dataclass(frozen=True)
class Steps:
    """A task plans for `memory` bytes of graph, and is refused beyond the `limit`.

    A phase of merging may take `sweeps` passes up the tree. The steps' names end in a `tag` for the outputs
    that they serve, since a job that is resumed for fewer has other steps.
    """

    job: Job
    tree: Tree
    memory: int
    limit: MemoryLimit
    sweeps: int
    tag: str
    stages: list[Stage] = field(default_factory=list)

    def add(self, title: str, count: int, task: Callable[[int], Table | None], weight: float = 0.1) -> Files:
        """Another step. Its `weight` is about the nanoseconds that it takes for each voxel."""
        files = Files(self.job, f"graph-{len(self.stages) + 1}-{self.tag}")

        def compute(index: int, _: None) -> None:  # which also writes, so that one table is held at a time
            release_memory()
            if (table := task(index)) is not None:
                files.save(index, table)

        seconds = weight * 1e-9 * self.tree.tiling.box.size
        self.stages.append(
            Stage(files.step, title, count, compute, unit="part", part_of="graph", seconds=seconds)
        )
        return files
