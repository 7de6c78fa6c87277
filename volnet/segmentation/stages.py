"""The three stages of `volnet segment`, and the files that each hands to the next.

    fragments   each block is labelled on its own      pieces-<level>/<index // 1000>/<index>.npz
    graph       one task joins and merges them all     starts-<level>.npy, ids-<output>.npy, graph.csv
    labels      each block of the outputs is painted

A job of one block stores its record too, so that it can be done by stages like any other.
"""

import contextlib
import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.jobs.file_output import FileOutput
from volnet.jobs.job import Job
from volnet.jobs.stages import Stage
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import VolumeOutput
from volnet.segmentation import graph_file
from volnet.segmentation.budget import MemoryLimit, saved_graph_bytes
from volnet.segmentation.cuts import FRAGMENTS, cut, labelling, labellings
from volnet.segmentation.joining import Joined, Records, join
from volnet.segmentation.pieces import narrowed
from volnet.segmentation.regions import RegionGraph
from volnet.segmentation.source import Source

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmentation:
    """A job whose blocks are planned, with what is still to be written.

    The key of each of the `outputs` is its threshold, or "fragments". With `saved`, the merges are those of
    that graph file.
    """

    job: Job
    source: Source
    tiling: Tiling
    written: Tiling
    outputs: Mapping[float | str, VolumeOutput]
    graph: FileOutput | None
    saved: Path | None
    memory: int | None

    def stages(self) -> list[Stage]:
        count, box = len(self.written) if self.outputs else 0, self.written.__getitem__
        return [
            labelling(self.job, self.source, self.tiling, list(self.levels)),
            Stage("graph", "Merging", 1, compute=lambda *_: self._merge(), after=self._report),
            Stage("labels", "Writing labels", count, lambda index, _: self._paint(box(index)), box=box),
        ]

    @property
    def levels(self) -> dict[float, list[float]]:
        return labellings(self.source.method, [key for key in self.outputs if not isinstance(key, str)])

    def _save(self, name: str, array: np.ndarray) -> None:
        with self.job.saving(f"{name}.npy") as file:
            np.save(file, array)

    def _load(self, name: str) -> np.ndarray:
        return np.load(self.job.folder / f"{name}.npy", mmap_mode="r")

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        """Keep nothing after a refusal whose remedy makes it another job, which this one would only block."""
        try:
            yield
        except InputError:
            for output in self.job.pending:
                output.abandon()
            raise

    def _merge(self) -> None:
        method, limit = self.source.method, MemoryLimit(self.memory, "The finished blocks are kept.")
        for level, served in self.levels.items():
            fragments = join(self.source, Records(self.job, self.tiling, level), limit)
            self._save(f"starts-{level}", fragments.starts)
            if "fragments" in self.outputs:
                self._save_ids("fragments", fragments.ids)
            graph = self._read_graph(self.saved, fragments) if self.saved else None
            if self.graph:
                graph = method.merge(fragments, None)
                with self.job.saving(graph_file.SAVED_AS) as file:
                    graph_file.write_graph(file, graph, fragments, self.graph.partial.stamp.fingerprint)
            for each in cut(fragments, served, method, graph):
                self._save_ids(each.threshold, fragments.ids if each.ids is None else each.ids[fragments.ids])

    def _read_graph(self, path: Path, fragments: Joined) -> RegionGraph:
        with self._abandoning():
            rows = graph_file.count_rows(path)
        fragments.limit.require(  # more memory makes no other job, so this refusal keeps the blocks
            saved_graph_bytes(fragments.count, len(fragments.ids), rows),
            f"graph of {fragments.count} fragments and {rows} contacts in {path}",
        )
        with self._abandoning():
            return graph_file.read_graph(path, fragments)

    def _save_ids(self, key: float | str, ids: np.ndarray) -> None:
        """Store the id that each piece gets in an output."""
        output, count = self.outputs[key], int(ids.max())
        dtype = output.info.dtype
        if count > (2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.iinfo(dtype).max):
            with self._abandoning():
                raise InputError(
                    f"{output.name} would have {_counted(count, key)}, more than {dtype} can number. "
                    "Give a wider --dtype."
                )
        self._save(f"ids-{key}", narrowed(ids))

    def _paint(self, box: Box) -> None:
        for key, output in self.outputs.items():
            level = FRAGMENTS if self.source.method.merges else float(key)
            starts, ids = self._load(f"starts-{level}"), self._load(f"ids-{key}")
            output.write(box, Records(self.job, self.tiling, level).read(box, starts, ids, output.info.dtype))

    def _report(self) -> None:
        for key, output in self.outputs.items():
            log.info("%s has %s.", output.name, _counted(int(self._load(f"ids-{key}").max()), key))


def _counted(count: int, key: float | str) -> str:
    return f"{count} {'fragment' if key == 'fragments' else 'segment'}{'s' * (count != 1)}"
