"""Copy a volume into an output, block by block, in little memory and resumably."""

import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.geometry import Box, Triple, triple
from volnet.jobs.job import Job
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Cost, Stage, block_stage
from volnet.jobs.stores import InFiles
from volnet.jobs.tiling import Tiling
from volnet.jobs.trimming import trimming
from volnet.jobs.volume_output import VolumeOutput, fit_files
from volnet.progress import Progress, silent
from volnet.volumes import AS_USUAL, ArrayVolume, Name, ReadOptions, Volume, WriteOptions
from volnet.volumes.combine import UnfitValueError
from volnet.volumes.cutting import piece_shape

BLOCK_BYTES = 16 << 20
LARGEST_BLOCK_BYTES = 64 << 20  # unless a file of the input or output is larger
USUAL_MEMORY = 2 << 30
_BLOCKS_HELD = 6  # read, waiting and written, each with a copy that is packed
_SECONDS_PER_BYTE = 4e-9


def copy_volume(
    volume: Volume,
    name: Name,
    options: WriteOptions = AS_USUAL,
    progress: Progress = silent,
    command: str = "convert",
) -> None:
    """Write `volume` under `name`, with its voxel size, offset and attributes, in this process."""
    run_job(lambda job: open_copy(job, volume, name, options, command=command), progress=progress)


def open_copy(
    job: Job,
    volume: Volume,
    name: Name,
    options: WriteOptions,
    memory: int = USUAL_MEMORY,
    protected: Sequence[Name | None] = (),
    command: str = "convert",
    sampled: Volume | None = None,
) -> list[Stage]:
    """The stages of a copy whose blocks take no more than `memory` together.

    Where the first read of `volume` takes a whole pass, `sampled` has its identity and is quick to read.
    """
    sampled = sampled or volume
    recipe = Recipe(command, 1, {"input": sampled}, version_1=command)
    output = job.output(name, volume.info, recipe=recipe, protected=protected, options=options)
    if output.finished:
        return []
    # Version 1 unpacked into one flat file, which several machines cannot write.
    plan = job.plan(lambda: _plan(volume, output, memory), lambda stored: "unpacked" not in stored)

    def abandon_if_unfit(kind: object, error: BaseException | None, trace: object) -> None:
        # Its remedy makes another job, which this one would block.
        if isinstance(error, UnfitValueError) and not job.parallel:
            output.abandon()

    job.push(abandon_if_unfit)
    blocks, write = Tiling(volume.info.box, triple(plan["block"])), trimming(output.write, memory // 2)
    if "decoded" not in plan:
        return [_stage("copy", "Converting", blocks, sampled, volume.read, write)]
    decoded = Tiling(volume.info.box, triple(plan["decoded"]))
    files = InFiles(
        volume.name, volume.info, job, lambda box: map(decoded.__getitem__, decoded.touching(box))
    )
    kept = Cost(disk=volume.info.nbytes, files=len(decoded))
    return [
        _stage("unpack", "Unpacking", decoded, sampled, volume.read, files.write, kept),
        _stage("copy", "Converting", blocks, sampled, files.read, write),
    ]


def _stage(
    name: str,
    title: str,
    tiling: Tiling,
    volume: Volume,
    read: Callable[[Box], np.ndarray],
    write: Callable[[Box, np.ndarray], None],
    kept: Cost | None = None,
) -> Stage:
    def cost() -> Cost:
        """Writing is taken to be as slow as reading, and a piece in the middle is timed."""
        info, started = volume.info, time.perf_counter()
        pieces = Tiling(info.box, piece_shape(info.shape, _voxel_bytes(volume), info.chunks or (1, 1, 1)))
        volume.read(piece := pieces[len(pieces) // 2])
        seconds = 2 * (time.perf_counter() - started) * info.box.size / piece.size
        memory = _BLOCKS_HELD * tiling[0].size * _voxel_bytes(volume)
        return replace(kept or Cost(), seconds=seconds, memory=memory)

    seconds = volume.info.nbytes * _SECONDS_PER_BYTE
    return block_stage(name, title, tiling, read=read, write=write, cost=cost, seconds=seconds)


def _voxel_bytes(volume: Volume) -> int:
    """The most that a voxel takes on its way, which a narrower output type does not lessen.

    One that is resampled from many counts a share of them, so that a block stays a short task.
    """
    size, infos = volume.info.voxel_size or 1, [each.info for each in (volume, *volume.sources())]
    shrinkage = max(np.prod(np.divide(size, info.voxel_size or size)) for info in infos)
    return max(info.voxel_bytes for info in infos) * max(int(shrinkage) // 32, 1)


def _blocks_of(volume: Volume, grain: Triple | None, largest: int) -> Triple:
    """Whole grains, and whole rows if they fit, because a flat file takes a call for each part of a row."""
    grain, voxel_bytes = grain or (1, 1, 1), _voxel_bytes(volume)
    rows = grain[0] * grain[1] * volume.info.shape[2] * voxel_bytes
    return piece_shape(volume.info.shape, voxel_bytes, grain, min(max(rows, BLOCK_BYTES), largest))


def _plan(volume: Volume, output: VolumeOutput, memory: int) -> dict[str, Triple]:
    """Blocks of whole output files that waste little of the input chunks they decode."""
    info, voxel_bytes = volume.info, _voxel_bytes(volume)
    fit_files([output], memory, _BLOCKS_HELD * voxel_bytes)
    chunks, largest = output.chunks, min(memory // _BLOCKS_HELD, LARGEST_BLOCK_BYTES)
    stored = np.minimum(info.chunks or 1, info.shape)
    block = _blocks_of(volume, triple(-(-stored // chunks) * chunks), largest)
    if chunks == (1, 1, 1) or math.prod(block) * voxel_bytes <= largest:
        return {"block": block}
    block = piece_shape(info.shape, voxel_bytes, chunks, largest)
    if np.prod(np.maximum(stored / block, 1)) <= 2:
        return {"block": block}
    # Whole sections in and deep cubes out, say: every block would decode the same sections again.
    return {"decoded": _blocks_of(volume, info.chunks, largest), "block": _blocks_of(volume, chunks, largest)}


def write_volume(
    name: Name,
    array: np.ndarray,
    *,
    voxel_size: float | Iterable[float] | None = None,
    offset: Iterable[float] | None = None,
    offsets: Iterable[Iterable[int]] | None = None,
    chunks: int | Iterable[int] | None = None,
    overwrite: bool = False,
) -> None:
    """Write `(y, x)`, `(z, y, x)` or `(channel, z, y, x)` in the format that the name's ending says.

    `voxel_size` and `offset` are z, y, x in nm. For affinities, `offsets` states each channel's z, y, x step.
    Something else under the name is replaced only with `overwrite`.
    """
    size = None if voxel_size is None else ReadOptions(voxel_size=voxel_size).voxel_size  # type: ignore[arg-type]
    attrs = {} if offsets is None else {"offsets": [triple(step) for step in offsets]}
    volume = ArrayVolume(array, voxel_size=size, offset=offset, attrs=attrs)
    if attrs and len(attrs["offsets"]) != (volume.info.channels or 1):
        raise InputError(
            f"There are {len(attrs['offsets'])} offsets for {volume.info.channels or 1} channels. "
            "Give one each."
        )
    options = WriteOptions(overwrite=overwrite, chunks=None if chunks is None else triple(chunks))
    copy_volume(volume, name, options, command="array")
