"""What a large store needs after its last block, as further steps of its job's last stage.

    gather      blocks that wait in files of their own are put into whole files of the store
    pyramid-N   a coarser level is made from the one before
    clear       one task ends the store, and deletes what its address held
    upload      its files go there

An output's `commit` does whatever has no step, so a small store has none.
"""

import bisect
import functools
import itertools
import json
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from volnet.geometry import Box, Triple
from volnet.jobs.cluster import PLAN
from volnet.jobs.job import Job, Opener
from volnet.jobs.stages import Stage
from volnet.jobs.tiling import Tiling
from volnet.jobs.trimming import trimming
from volnet.jobs.volume_output import BLOCK_FILES, VolumeOutput
from volnet.progress import silent
from volnet.volumes import VolumeInfo
from volnet.volumes.cutting import piece_shape
from volnet.volumes.formats.store_files import files_under, is_chunk_file
from volnet.volumes.formats.store_writer import StoreWriter

TASK_BYTES = 8 << 20
FILES_OF_A_LARGE_STORE = 1024
_FILES_PER_TASK, _MOST_TASKS = 32, 1024
_SECONDS_PER_BYTE = 2e-9
_SLACK_BYTES = 96 << 20


def with_finishing(opener: Opener, job: Job) -> Sequence[Stage]:
    """An opener that adds the steps for its stores."""
    stages = list(opener(job))
    if all(stage.is_reduce for stage in stages):  # what one task writes is small
        return stages
    last, blocks = stages[-1].group, [stage.box(0).shape for stage in stages if stage.box and stage.count]
    for number, output in enumerate(job.outputs):
        if isinstance(output, VolumeOutput) and not (output.finished or output.info.time_points):
            steps = _steps(job, output, output.store, number, blocks) if output.store else ()
            stages += [replace(step, name=f"{step.name}-of-{number}", part_of=last) for step in steps]
    return stages


def _steps(
    job: Job, output: VolumeOutput, store: StoreWriter, number: int, blocks: Sequence[Triple]
) -> list[Stage]:
    steps, files = list(_pyramid(output, store)), output.size(0)[1]
    if output.target.remote and files > _FILES_PER_TASK:
        steps += _upload(job, output, store, f"uploads-{number}.json", files)
    may_wait = job.cluster.distant or job.cluster.stage == PLAN
    will_wait = may_wait and not any(output.has_own_files(Box.of(block)) for block in blocks)
    # Any run may leave blocks waiting, and the other steps must find them in the store.
    return [_gather(output, store), *steps] if steps or (will_wait and files > FILES_OF_A_LARGE_STORE) else []


def _pieces(info: VolumeInfo, output: VolumeOutput) -> Tiling:
    return Tiling(info.box, piece_shape(info.shape, info.voxel_bytes, output.chunks, TASK_BYTES))


def _guarded(output: VolumeOutput, work: Callable[[int], object]) -> Callable[[int, None], None]:
    def compute(index: int, _: None) -> None:
        with output.guard():
            work(index)

    return trimming(compute, _SLACK_BYTES)


def _pyramid(output: VolumeOutput, store: StoreWriter) -> Iterator[Stage]:
    for level, info in enumerate(store.levels, 1):
        if len(tiling := _pieces(info, output)) == 1:
            return
        store.levels_written = level
        write = functools.partial(_write_level, store, level, tiling)
        name, seconds = f"pyramid-{level}", 8 * info.nbytes * _SECONDS_PER_BYTE
        yield Stage(
            name,
            f"Level {level}",
            len(tiling),
            _guarded(output, write),
            box=tiling.__getitem__,
            seconds=seconds,
        )


def _write_level(store: StoreWriter, level: int, tiling: Tiling, index: int) -> None:
    store.write_level(level, tiling[index])


def _gather(output: VolumeOutput, store: StoreWriter) -> Stage:
    """Most jobs leave it nothing, so a task has many pieces."""
    folder, tiling = store.scratch / BLOCK_FILES, _pieces(store.info, output)
    count = min(-(-len(tiling) // _FILES_PER_TASK), _MOST_TASKS)

    @functools.cache
    def corners() -> list[list[int]]:
        """Where blocks start along each axis. They lie on one grid."""
        starts = {(path.parent.name, *path.stem.split("_")) for path in folder.glob("*/[0-9]*.npy")}
        return [sorted({int(start[axis]) for start in starts}) for axis in range(3)]

    def waiting(box: Box) -> Iterator[tuple[Box, np.ndarray]]:
        near = (
            starts[max(bisect.bisect(starts, first) - 1, 0) : bisect.bisect_left(starts, stop)]
            for starts, first, stop in zip(corners(), box.start, box.stop, strict=True)
        )
        for z, y, x in itertools.product(*near):
            if (path := Path(folder, str(z), f"{y}_{x}.npy")).exists():
                values = np.load(path, mmap_mode="r")
                yield Box.of(values.shape[-3:], (z, y, x)), values

    def gather(index: int) -> None:
        for box in map(tiling.__getitem__, range(index, len(tiling), count)):
            array = None
            for block, values in waiting(box):
                if (shared := block.intersect(box)).size:
                    array = store.read(box) if array is None else array
                    array[..., *shared.relative_to(box).slices] = values[
                        ..., *shared.relative_to(block).slices
                    ]
            if array is not None:
                store.write(box, array)

    forget = functools.partial(shutil.rmtree, folder, ignore_errors=True)
    return Stage("gather", "Gathering", count, _guarded(output, gather), after=forget, unit="task")


def _upload(job: Job, output: VolumeOutput, store: StoreWriter, listing: str, files: int) -> list[Stage]:
    count = min(-(-files // (1 if store.is_sharded else _FILES_PER_TASK)), _MOST_TASKS)

    def clear(index: int, _: None) -> None:
        with output.guard():
            store.finish(silent)
            output.require_replaceable(output.partial, "It appeared while this job ran. Move it away.")
            store.upload.begin()
        with job.saving(listing) as file:
            file.write(json.dumps(sorted(filter(is_chunk_file, files_under(store.staged)))).encode())

    keys = functools.cache(lambda: json.loads((job.folder / listing).read_bytes()))
    send = _guarded(output, lambda index: sum(store.upload.send(store.staged, keys()[index::count])))
    seconds = store.info.nbytes * _SECONDS_PER_BYTE
    return [
        Stage("clear", "Clearing the address", 1, clear),
        Stage("upload", "Uploading", count, send, unit="task", seconds=seconds),
    ]
