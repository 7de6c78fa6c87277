"""The three stages of `volnet segment`, and the files that each hands to the next.

    fragments   each block is labelled on its own      pieces-<level>/<index // 1000>/<index>.npz
    graph       one task joins and merges them all     starts-<level>.npy, ids-<output>.npy, graph.csv
    labels      each block of the outputs is painted

A volume of one block takes the same way, so there is one way to test.
"""

import contextlib
import functools
import logging
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.files.output_file import OutputFile
from volnet.geometry import Box
from volnet.jobs.job import Job
from volnet.jobs.stages import Cost, Stage
from volnet.jobs.tiling import Tiling
from volnet.segmentation import graph_file
from volnet.segmentation.blockwise import block_cuts, labellings, whole_graph
from volnet.segmentation.budget import Room, saved_graph_bytes
from volnet.segmentation.costs import estimate
from volnet.segmentation.joining import Joined, Records, join
from volnet.segmentation.pieces import Record, make_pieces, narrowed
from volnet.segmentation.regions import RegionGraph
from volnet.segmentation.source import Block, Source
from volnet.segmentation.voxels import FRAGMENTS
from volnet.volumes import Output

log = logging.getLogger(__name__)

_GRAPH = "graph.csv"


@dataclass(frozen=True)
class Wanted:
    """What is still to be written: the labels of each threshold, the fragments and the graph."""

    labels: dict[float, Output]
    fragments: Output | None = None
    graph: OutputFile | None = None
    graph_mark: str = ""


@dataclass(frozen=True)
class Segmentation:
    """A job whose blocks are planned. With `saved`, the merges are those of that graph file."""

    job: Job
    source: Source
    wanted: Wanted
    tiling: Tiling
    written: Tiling
    memory: int | None
    saved: Path | None

    def stages(self) -> list[Stage]:
        costs = functools.cache(self._costs)
        tiling, written = self.tiling, self.written
        return [
            Stage(
                "fragments",
                "Making fragments",
                len(tiling),
                read=lambda index: self.source.read(tiling[index]),
                compute=self._label,
                write=self._store,
                box=tiling.__getitem__,
                cost=lambda: costs()[0],
            ),
            Stage(
                "graph",
                "Merging",
                1,
                compute=lambda *_: self._merge(),
                cost=lambda: costs()[1],
                after=self._end,
            ),
            Stage(
                "labels",
                "Writing labels",
                len(written) if self._outputs else 0,
                compute=lambda index, _: self._paint(written[index]),
                box=written.__getitem__,
                cost=lambda: costs()[2],
            ),
        ]

    def _costs(self) -> tuple[Cost, Cost, Cost]:
        outputs = [output for _, _, output in self._outputs]
        rows = graph_file.count_rows(self.saved) if self.saved else None
        return estimate(
            self.source, self.tiling, self.written, self._levels, outputs, bool(self.wanted.graph), rows
        )

    @property
    def _levels(self) -> dict[float, list[float]]:
        return labellings(self.source.settings, list(self.wanted.labels))

    @property
    def _outputs(self) -> list[tuple[float, float | str, Output]]:
        """Each output, after the level of its pieces and the key of its ids."""
        kept = [(FRAGMENTS, "fragments", self.wanted.fragments)] if self.wanted.fragments else []
        cut = [
            (level, each, self.wanted.labels[each])
            for level, served in self._levels.items()
            for each in served
        ]
        return [*kept, *cut]

    def _records(self, level: float) -> Records:
        return Records(self.tiling, lambda index: self.job.folder / _pieces(level, index), self.job.progress)

    def _label(self, index: int, data: Block | None) -> dict[float, Record]:
        return {level: make_pieces(self.source, self.tiling, index, data, level) for level in self._levels}

    def _store(self, index: int, records: dict[float, Record]) -> None:
        for level, record in records.items():
            with self.job.saving(_pieces(level, index)) as file:
                np.savez(file, **record)  # type: ignore[arg-type]

    def _save(self, name: str, array: np.ndarray) -> None:
        with self.job.saving(f"{name}.npy") as file:
            np.save(file, array)

    def _load(self, name: str) -> np.ndarray:
        return np.load(self.job.folder / f"{name}.npy", mmap_mode="r")

    @contextlib.contextmanager
    def _hopeless(self) -> Iterator[None]:
        """Keep nothing after a refusal whose remedy makes it another job, which this one would only block."""
        try:
            yield
        except InputError:
            for output in self.job.pending:
                output.abandon()
            raise

    def _merge(self) -> None:
        settings, wanted = self.source.settings, self.wanted
        room = Room(self.memory, "The finished blocks are kept.")
        for level, served in self._levels.items():
            fragments = join(self.source, self._records(level), room)
            self._save(f"starts-{level}", fragments.starts)
            if wanted.fragments:
                self._keep("fragments", wanted.fragments, fragments, None)
            graph = self._read_graph(self.saved, fragments) if self.saved else None
            if wanted.graph:
                graph = whole_graph(fragments, settings)
                with self.job.saving(_GRAPH) as file:
                    graph_file.write_graph(file, graph, fragments, wanted.graph_mark)
            for cut in block_cuts(fragments, served, settings, graph):
                self._keep(cut.threshold, wanted.labels[cut.threshold], fragments, cut.ids)

    def _read_graph(self, path: Path, fragments: Joined) -> RegionGraph:
        with self._hopeless():
            rows = graph_file.count_rows(path)
        fragments.room.require(  # more memory makes no other job, so this refusal keeps the blocks
            saved_graph_bytes(fragments.count, len(fragments.ids), rows),
            f"graph of {fragments.count} fragments and {rows} contacts in {path}",
        )
        with self._hopeless():
            return graph_file.read_graph(path, fragments)

    def _keep(self, key: float | str, output: Output, fragments: Joined, segments: np.ndarray | None) -> None:
        """Store the id that each piece gets in an output."""
        ids = narrowed(fragments.ids if segments is None else segments[fragments.ids])
        with self._hopeless():
            _check_numbers(output, int(ids.max()), _noun(key))
        self._save(f"ids-{key}", ids)

    def _paint(self, box: Box) -> None:
        for level, key, output in self._outputs:
            starts, ids = self._load(f"starts-{level}"), self._load(f"ids-{key}")
            output.write(box, self._records(level).read(box, starts, ids, output.info.dtype))

    def _end(self) -> None:
        if self.wanted.graph:
            with (self.job.folder / _GRAPH).open("rb") as graph, self.wanted.graph.saving() as file:
                shutil.copyfileobj(graph, file)
        for _, key, output in self._outputs:
            count = int(self._load(f"ids-{key}").max())
            log.info("%s has %d %s%s.", output.name, count, _noun(key), "s" * (count != 1))


def _pieces(level: float, index: int) -> str:
    return f"pieces-{level}/{index // 1000}/{index}.npz"


def _check_numbers(output: Output, count: int, noun: str) -> None:
    dtype = output.info.dtype
    if count > (2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.iinfo(dtype).max):
        raise InputError(
            f"{output.name} would have {count} {noun}s, more than {dtype} can number. Give a wider --dtype."
        )


def _noun(key: float | str) -> str:
    return "fragment" if key == "fragments" else "segment"
