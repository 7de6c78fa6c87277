"""What the stages of `volnet segment` will take, for a dry run."""

import math
import time
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from volnet.geometry import Box
from volnet.jobs.copying import write_volume
from volnet.jobs.executors.local import run_stage
from volnet.jobs.job import TemporaryJob
from volnet.jobs.stages import Cost, Stage
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import VolumeOutput
from volnet.segmentation import budget, graph_file
from volnet.segmentation.budget import LIBRARY_BYTES, MemoryLimit
from volnet.segmentation.cuts import cut, labelling
from volnet.segmentation.joining import Joined, Records
from volnet.segmentation.sharded.planning import Density, Estimate

if TYPE_CHECKING:
    from volnet.segmentation.stages import Segmentation

_SAMPLE = (64, 128, 128)
_IN_CELLS = 1.7  # the time of the graph, against that of one task
_STORED_CONTACT_BYTES = 80  # in the files of all steps, or in a saved graph


def _sampled(planned: "Segmentation", box: Box) -> np.ndarray:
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


def costs(planned: "Segmentation", steps: list[Stage]) -> list[Cost]:
    """Those of "fragments", of the `steps` of "graph" and of "labels", scaled up from a few small samples."""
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
    estimate = Estimate(source, tiling, Density(fragments / whole.size, contacts / whole.size))
    levels, outputs = len(planned.levels), len(planned.outputs)
    disk = int(4 * pieces * outputs + _STORED_CONTACT_BYTES * contacts * saves)
    if tree := planned.tree:
        memory = max(estimate.at_least(tree["levels"]), min(tree["memory"], estimate.in_cell((1, 1, 1))))
        disk += int(contacts * (_STORED_CONTACT_BYTES + 512 * source.method.scoring.histograms))
        shares = np.array([step.seconds for step in steps]) / sum(step.seconds for step in steps)
        graph = [
            Cost(_IN_CELLS * merging * share, LIBRARY_BYTES + memory, int(disk * share), step.count)
            for step, share in zip(steps, shares, strict=True)
        ]
    else:
        memory = estimate.in_one_task(saved=saves)
        if planned.saved:
            memory = budget.saved_graph_bytes(fragments, pieces, graph_file.count_rows(planned.saved))
        graph = [Cost(merging, LIBRARY_BYTES + memory, disk, levels + outputs + saves)]
    labelling_bytes = LIBRARY_BYTES + budget.block_bytes(source, tiling.block)
    return [
        Cost(seconds * read, labelling_bytes, int(stored * pieces / fragments), len(tiling) * levels),
        *graph,
        Cost(painting, LIBRARY_BYTES + math.prod(planned.written.block) * budget.WRITTEN_BYTES),
    ]
