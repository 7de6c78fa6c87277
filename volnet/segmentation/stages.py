"""The three stages of `volnet segment`, what they cost, and the files that each hands to the next.

    fragments   each block is labelled on its own      pieces-<level>/<index // 1000>/<index>.npz
    graph       one task joins and merges them all     starts-<level>.npy, ids-<output>.npy, graph.csv
    labels      each block of the outputs is painted

A job of one block stores its record too, so that it can be done by stages like any other.
"""

import contextlib
import functools
import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple, triple
from volnet.jobs.copying import write_volume
from volnet.jobs.executors.local import run_stage
from volnet.jobs.file_output import FileOutput
from volnet.jobs.job import Job, TemporaryJob
from volnet.jobs.stages import Cost, Stage
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import VolumeOutput
from volnet.segmentation import budget, graph_file
from volnet.segmentation.budget import LIBRARY_BYTES, MemoryLimit
from volnet.segmentation.compiling import compiling_ahead
from volnet.segmentation.cuts import cut, labelling, labellings
from volnet.segmentation.dropping import KEEP_ALL, DropOptions, only
from volnet.segmentation.joining import Joined, Records
from volnet.segmentation.outputs import labels_info
from volnet.segmentation.pieces import narrowed
from volnet.segmentation.regions import FRAGMENTS, RegionGraph
from volnet.segmentation.source import Source
from volnet.volumes import View, Volume

_SAMPLE = (64, 128, 128)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmentation:
    """A job whose blocks are planned, with what is still to be written.

    The key of each of the `outputs` is its threshold, or "fragments". With `saved`, the merges are those of
    that graph file. `returned` puts labels on the grid of the outputs, which `written` tiles.
    """

    job: Job
    source: Source
    tiling: Tiling
    written: Tiling
    outputs: Mapping[float | str, VolumeOutput]
    graph: FileOutput | None
    saved: Path | None
    memory: int | None
    returned: Callable[[Volume], Volume] = lambda labels: labels
    dropping: DropOptions = KEEP_ALL

    def stages(self) -> list[Stage]:
        count, box = len(self.written) if self.outputs else 0, self.written.__getitem__
        stages = [
            labelling(self.job, self.source, self.tiling, list(self.levels)),
            Stage("graph", "Merging", 1, compute=lambda *_: self._merge(), after=self._report),
            Stage("labels", "Writing labels", count, lambda index, _: self._paint(box(index)), box=box),
        ]
        if not self.job.dry_run:
            if self.source.method.merges and not self.saved:
                self.job.enter(compiling_ahead(in_stages=True))
            return stages
        costed = zip(stages, _costs(self), strict=True)
        return [replace(stage, cost=lambda cost=cost: cost) for stage, cost in costed]  # type: ignore[misc]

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
            fragments = Joined(self.source, Records(self.job, self.tiling, level), limit)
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
            budget.saved_graph_bytes(fragments.count, len(fragments.ids), rows),
            f"graph of {fragments.count} fragments and {rows} contacts in {path}",
        )
        with self._abandoning():
            return graph_file.read_graph(path, fragments)

    def _save_ids(self, key: float | str, ids: np.ndarray) -> None:
        """Store the id that each piece gets in an output."""
        with self._abandoning():
            require_numbers(self.outputs[key], int(ids.max()), key)
        self._save(f"ids-{key}", narrowed(ids))
        if self._drops(key):
            self._save(
                f"kept-{key}", self.dropping.kept(self._labels(key), self.written.block, self.job.progress)
            )

    def _drops(self, key: float | str) -> bool:
        return bool(self.dropping) and key != "fragments"

    def _labels(self, key: float | str) -> Volume:
        """Those of an output, before any objects are dropped."""
        level = FRAGMENTS if self.source.method.merges else float(key)
        starts, ids = self._load(f"starts-{level}"), self._load(f"ids-{key}")
        records, dtype = Records(self.job, self.tiling, level), self.outputs[key].info.dtype
        read = functools.partial(records.read, starts=starts, ids=ids, dtype=dtype)
        return self.returned(View(self.source.first, labels_info(self.source.first.info, dtype), read))

    def _paint(self, box: Box) -> None:
        for key, output in self.outputs.items():
            labels = self._labels(key).read(box)
            output.write(box, only(labels, self._load(f"kept-{key}")) if self._drops(key) else labels)

    def _report(self) -> None:
        for key, output in self.outputs.items():
            count = int(self._load(f"ids-{key}").max())
            report_count(
                output, int((self._load(f"kept-{key}") <= count).sum()) if self._drops(key) else count, key
            )


def written_block(block: Triple, grain: Triple, shape: Triple, memory: int) -> Triple:
    """Labels are written in whole chunks, if the memory allows."""
    rounded = triple(np.minimum(-(-np.array(block) // grain) * grain, shape))
    return rounded if math.prod(rounded) * budget.WRITTEN_BYTES <= budget.spare(memory) else block


def require_numbers(output: VolumeOutput, count: int, key: float | str) -> None:
    dtype = output.info.dtype
    if count > (2 ** (np.finfo(dtype).nmant + 1) if dtype.kind == "f" else np.iinfo(dtype).max):
        raise InputError(
            f"{output.name} would have {_counted(count, key)}, more than {dtype} can number. "
            "Give a wider --dtype."
        )


def report_count(output: VolumeOutput, count: int, key: float | str) -> None:
    log.info("%s has %s.", output.name, _counted(count, key))


def _counted(count: int, key: float | str) -> str:
    return f"{count} {'fragment' if key == 'fragments' else 'segment'}{'s' * (count != 1)}"


def _sampled(planned: Segmentation, box: Box) -> np.ndarray:
    """For each voxel, unmasked: the seconds of each stage, and the stored bytes, fragments and contacts."""
    part, levels = replace(planned.source, mask=None).cropped(box), planned.levels
    tiling, method, times = Tiling(part.box, box.shape), part.method, [time.perf_counter()]
    with TemporaryJob() as job:
        run_stage(labelling(job, part, tiling, list(levels)))
        times.append(time.perf_counter())
        for level, served in levels.items():
            joined = Joined(part, Records(job, tiling, level), MemoryLimit(None))
            cuts = list(cut(joined, served, method, method.merge(joined, None) if planned.graph else None))
        times.append(time.perf_counter())
        painting = 0.0
        for index, output in enumerate(planned.outputs.values()):
            started = time.perf_counter()
            labels = (cuts[0].labels() if cuts else joined.read(part.box)).astype(output.info.dtype)
            painting += time.perf_counter() - started
            painting += _seconds_to_write(labels, output, job.folder / str(index))
        records = [dict(record) for level in levels for _, record in Records(job, tiling, level).each("")]
    stored = sum(array.nbytes for record in records for array in record.values())
    counts = (max(len(record.get(name, ())) for record in records) for name in ("sizes", "contacts_0"))
    return np.array([*np.diff(times), painting, stored, *counts]) / part.box.size


def _seconds_to_write(labels: np.ndarray, like: VolumeOutput, stem: Path) -> float:
    """In the format of an output, without the time that any file takes, however small."""
    seconds: list[float] = []
    for array in (labels[:1, :1, :1], labels):
        started = time.perf_counter()
        write_volume(f"{stem}-{len(seconds)}{(like.format.suffixes or ('.tif',))[0]}", array)
        seconds.append(time.perf_counter() - started)
    return max(seconds[1] - seconds[0], 0)


def _costs(planned: Segmentation) -> tuple[Cost, Cost, Cost]:
    """Those of its stages for a dry run, scaled up from a few small samples of the volume."""
    source, tiling, whole, saves = planned.source, planned.tiling, planned.source.box, bool(planned.graph)
    shape = np.minimum(_SAMPLE, whole.shape)
    boxes = [Box.of(shape, (np.subtract(whole.shape, shape) * at).astype(int)) for at in (0.5, 0.25, 0.75)]
    # The first loads or compiles the kernels, and does not count.
    samples = [_sampled(planned, box) for box in (boxes[0], *dict.fromkeys(boxes))]
    seconds, merging, painting, stored, fragments, contacts = np.mean(samples[1:], axis=0) * whole.size
    # Sorting and the queue of merges take n log n.
    merging *= math.log(contacts + 2) / math.log(contacts * boxes[0].size / whole.size + 2)

    cuts = np.subtract(tiling.counts, 1) / whole.shape  # the faces along each axis, for each voxel
    read = math.prod(1 + cuts * source.margin)
    pieces = fragments + 2 * cuts.sum() * whole.size * source.method.split_faces * (not source.fragments)
    narrow = whole.size < 2**32  # about where the edges of all contacts outgrow 32 bits
    each = budget.contact_bytes(source.method, narrow=narrow, saved=saves)
    graph = budget.graph_bytes(fragments, pieces, contacts, each)
    if planned.saved:
        contacts = graph_file.count_rows(planned.saved)
        graph = budget.saved_graph_bytes(fragments, pieces, contacts)
    levels, outputs = len(planned.levels), len(planned.outputs)
    labelling_bytes = LIBRARY_BYTES + budget.block_bytes(source, tiling.block)
    merging_bytes = LIBRARY_BYTES + int(max(pieces * budget.PIECE_BYTES, graph))
    ids_and_graph = int(4 * pieces * outputs + 80 * contacts * saves)
    return (
        Cost(seconds * read, labelling_bytes, int(stored * pieces / fragments), len(tiling) * levels),
        Cost(merging, merging_bytes, ids_and_graph, levels + outputs + saves),
        Cost(painting, LIBRARY_BYTES + math.prod(planned.written.block) * budget.WRITTEN_BYTES),
    )
