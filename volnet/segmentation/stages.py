"""The three stages of `volnet segment`.

    fragments   each block is labelled on its own, and stores pieces-<level>/<index // 1000>/<index>.npz
    graph       their pieces are joined, merged and numbered: by one task, or in the steps of `sharded`
    labels      each block of the outputs is painted

A job of one block stores its record too, so that it can be done by stages like any other.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Triple, triple
from volnet.jobs.job import Job
from volnet.jobs.output import StagedOutput
from volnet.jobs.stages import Stage
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import VolumeOutput
from volnet.segmentation import budget
from volnet.segmentation.budget import MemoryLimit
from volnet.segmentation.compiling import compiling_ahead
from volnet.segmentation.costs import costs
from volnet.segmentation.cuts import labelling, labellings
from volnet.segmentation.dropping import KEEP_ALL, DropOptions, only
from volnet.segmentation.joining import Records
from volnet.segmentation.outputs import labels_info
from volnet.segmentation.regions import FRAGMENTS
from volnet.segmentation.source import Source
from volnet.segmentation.whole_graph import InOneTask
from volnet.volumes import View, Volume

if TYPE_CHECKING:
    from volnet.segmentation.sharded.pipeline import InCells

Key = float | str
"""That of an output: its threshold, or "fragments"."""

_PAINTING_SECONDS = 12e-9  # for each voxel

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Segmentation:
    """A job whose blocks are planned, with what is still to be written.

    With `saved`, the merges are those of that graph. `returned` puts labels on the grid of the outputs, which
    `written` tiles. `tree` is what `plan_graph` gave.
    """

    job: Job
    source: Source
    tiling: Tiling
    written: Tiling
    outputs: Mapping[Key, VolumeOutput]
    graph: StagedOutput | None
    saved: Path | None
    memory: int | None
    returned: Callable[[Volume], Volume] = lambda labels: labels
    dropping: DropOptions = KEEP_ALL
    tree: Mapping[str, Any] | None = None

    def stages(self) -> list[Stage]:
        count, box = len(self.written) if self.outputs else 0, self.written.__getitem__
        seconds = _PAINTING_SECONDS * self.written.box.size * len(self.outputs)
        stages = [
            labelling(self.job, self.source, self.tiling, list(self.levels)),
            *self._merged.stages,
            Stage(
                "labels", "Writing labels", count, self._paint, box=box, after=self._report, seconds=seconds
            ),
        ]
        if not self.job.dry_run:
            if self.source.method.merges and not self.saved:
                self.job.enter(compiling_ahead(in_stages=not self.tree))
            return stages
        costed = zip(stages, costs(self, self._merged.stages), strict=True)
        return [replace(stage, cost=lambda cost=cost: cost) for stage, cost in costed]  # type: ignore[misc]

    @functools.cached_property
    def _merged(self) -> "InOneTask | InCells":
        if not self.tree:
            return InOneTask(self)
        from volnet.segmentation.sharded.pipeline import InCells  # which a small job need not load

        return InCells(self, self.tree)

    @property
    def levels(self) -> dict[float, list[float]]:
        return labellings(self.source.method, [key for key in self.outputs if not isinstance(key, str)])

    def level_of(self, key: Key) -> float:
        return FRAGMENTS if self.source.method.merges else float(key)

    @property
    def limit(self) -> MemoryLimit:
        return MemoryLimit(self.memory, "The finished blocks are kept.")

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """Keep nothing after a refusal whose remedy makes it another job, which this one would only block."""
        try:
            yield
        except InputError:
            for output in () if self.job.is_worker else self.job.pending:
                output.abandon()
            raise

    def require_numbers(self, key: Key, count: int) -> None:
        with self.abandoning():
            require_numbers(self.outputs[key], count, key)

    def drops(self, key: Key) -> bool:
        return bool(self.dropping) and key != "fragments"

    def labels(self, key: Key) -> Volume:
        """Those of an output, before any objects are dropped."""
        records, dtype = Records(self.job, self.tiling, self.level_of(key)), self.outputs[key].info.dtype
        read = functools.partial(records.read, ids=functools.partial(self._merged.ids, key), dtype=dtype)
        return self.returned(View(self.source.first, labels_info(self.source.first.info, dtype), read))

    def _paint(self, index: int, _: None) -> None:
        for key, output in self.outputs.items():
            labels = self.labels(key).read(box := self.written[index])
            output.write(box, only(labels, self._merged.kept(key, index)) if self.drops(key) else labels)

    def _report(self) -> None:
        for key, output in self.outputs.items():
            report_count(output, self._merged.count(key), key)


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
