"""Copy a volume into an output, block by block, in little memory and resumably."""

import contextlib
import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.geometry import Box, Triple, triple
from volnet.jobs.job import Job
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage, block_stage
from volnet.jobs.tiling import Tiling
from volnet.jobs.volume_output import VolumeOutput
from volnet.progress import Progress, silent
from volnet.volumes import AS_USUAL, ArrayVolume, Name, ReadOptions, Volume, WriteOptions
from volnet.volumes.combine import UnfitValueError
from volnet.volumes.cutting import piece_shape
from volnet.volumes.writer import FlatWriter

BLOCK_BYTES = 16 << 20
LARGEST_BLOCK_BYTES = 64 << 20  # a few blocks are in memory at once


def copy_volume(
    volume: Volume,
    name: Name,
    options: WriteOptions = AS_USUAL,
    progress: Progress = silent,
    protected: Sequence[Name | None] = (),
    command: str = "convert",
) -> None:
    """Write `volume` under `name`, with its voxel size, offset and attributes."""

    def open_job(job: Job) -> list[Stage]:
        recipe = Recipe(command, 1, {"input": volume}, version_1=command)
        output = job.output(name, volume.info, recipe=recipe, protected=protected, options=options)
        return [] if output.finished else _stages(volume, output, job)

    run_job(open_job, progress=progress)


def _stages(volume: Volume, output: VolumeOutput, job: Job) -> list[Stage]:
    plan = job.plan(lambda: _plan(volume, output.chunks))

    def abandon_if_unfit(kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, UnfitValueError):  # its remedy makes another job, which this one would block
            output.abandon()

    job.push(abandon_if_unfit)
    blocks = Tiling(volume.info.box, triple(plan["block"]))
    if "unpacked" not in plan:
        return [block_stage("copy", "Converting", blocks, read=volume.read, write=output.write)]

    @functools.cache
    def flat() -> FlatWriter:
        writer = FlatWriter(output.target, AS_USUAL)
        writer.info, writer.scratch = volume.info, job.folder
        writer.open(fresh=not job.ledger.done["unpack"])
        return job.enter(contextlib.closing(writer))

    def unpack(box: Box, array: np.ndarray) -> None:
        flat().write(box, array)
        flat().flush()

    stored = Tiling(volume.info.box, triple(plan["unpacked"]))
    return [
        block_stage("unpack", "Unpacking", stored, read=volume.read, write=unpack),
        block_stage("copy", "Converting", blocks, read=lambda box: flat().read(box), write=output.write),
    ]


def _voxel_bytes(volume: Volume) -> int:
    """The most that a voxel takes on its way, which a narrower output type does not lessen.

    One that is resampled from many counts a share of them, so that a block stays a short task.
    """
    size, infos = volume.info.voxel_size or 1, [each.info for each in (volume, *volume.sources())]
    shrinkage = max(np.prod(np.divide(size, info.voxel_size or size)) for info in infos)
    return max(info.voxel_bytes for info in infos) * max(int(shrinkage) // 32, 1)


def _blocks_of(volume: Volume, grain: Triple | None) -> Triple:
    """Whole grains, and whole rows if they fit, because a flat file takes a call for each part of a row."""
    grain, voxel_bytes = grain or (1, 1, 1), _voxel_bytes(volume)
    rows = grain[0] * grain[1] * volume.info.shape[2] * voxel_bytes
    return piece_shape(
        volume.info.shape, voxel_bytes, grain, min(max(rows, BLOCK_BYTES), LARGEST_BLOCK_BYTES)
    )


def _plan(volume: Volume, chunks: Triple) -> dict[str, Triple]:
    """Blocks of whole output chunks that waste little of the input chunks they decode."""
    info = volume.info
    stored = np.minimum(info.chunks or 1, info.shape)
    block = _blocks_of(volume, triple(-(-stored // chunks) * chunks))
    if chunks == (1, 1, 1) or math.prod(block) * _voxel_bytes(volume) <= LARGEST_BLOCK_BYTES:
        return {"block": block}
    block = piece_shape(info.shape, _voxel_bytes(volume), chunks, LARGEST_BLOCK_BYTES)
    if np.prod(np.maximum(stored / block, 1)) <= 2:
        return {"block": block}
    # Whole sections in and deep cubes out, say: every block would decode the same sections again.
    return {"unpacked": _blocks_of(volume, info.chunks), "block": _blocks_of(volume, chunks)}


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
