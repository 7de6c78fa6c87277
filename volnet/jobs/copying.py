"""Copy a volume into an output, block by block, in little memory and resumably."""

import math
from collections.abc import Sequence

import numpy as np

from volnet.geometry import Triple, triple
from volnet.jobs.executors.local import BlockJob, run_tasks
from volnet.jobs.ledger import Ledger
from volnet.jobs.recorder import Recorder
from volnet.jobs.tiling import Tiling
from volnet.progress import Progress, silent
from volnet.volumes import AS_STATED, AS_USUAL, Name, Output, Volume, WriteOptions, open_output, open_volume
from volnet.volumes.combine import UnfitValueError
from volnet.volumes.cutting import piece_shape

BLOCK_BYTES = 16 << 20
LARGEST_BLOCK_BYTES = 64 << 20  # a few blocks are in memory at once


def copy_volume(
    volume: Volume,
    name: Name,
    options: WriteOptions = AS_USUAL,
    progress: Progress = silent,
    protected: Sequence[Name | None] = (),
) -> None:
    """Write `volume` under `name`, with its voxel size, offset and attributes."""
    with open_output(
        name, volume.info, fingerprint="convert", inputs=[volume], protected=protected, options=options
    ) as output:
        if output.finished:
            return
        try:
            _fill(volume, output, progress)
        except UnfitValueError:
            output.abandon()
            raise
        output.commit(progress)


def _fill(volume: Volume, output: Output, progress: Progress) -> None:
    if block := _plan(volume, output.chunks):
        _stream(volume, output, block, "Converting", progress)
    else:
        # Whole sections in and deep cubes out, say: every block would decode the same sections again.
        flat = output.scratch_folder / "unpacked.npy"
        with open_output(flat, volume.info, fingerprint="unpack") as unpacked:
            if not unpacked.finished:
                _stream(volume, unpacked, _blocks_of(volume, volume.info.chunks), "Unpacking", progress)
                unpacked.commit()
        with open_volume(flat, AS_STATED.secondary()) as source:
            _stream(source, output, _blocks_of(source, output.chunks), "Converting", progress)


def _voxel_bytes(volume: Volume) -> int:
    """The most that a voxel takes on its way, which a narrower output type does not lessen."""
    return max(each.info.voxel_bytes for each in (volume, *volume.sources()))


def _blocks_of(volume: Volume, grain: Triple | None) -> Triple:
    """Whole grains, and whole rows if they fit, because a flat file takes a call for each part of a row."""
    grain, voxel_bytes = grain or (1, 1, 1), _voxel_bytes(volume)
    rows = grain[0] * grain[1] * volume.info.shape[2] * voxel_bytes
    return piece_shape(
        volume.info.shape, voxel_bytes, grain, min(max(rows, BLOCK_BYTES), LARGEST_BLOCK_BYTES)
    )


def _plan(volume: Volume, chunks: Triple) -> Triple | None:
    """A block of whole output chunks that wastes little of the input chunks it decodes, if one fits."""
    info = volume.info
    stored = np.minimum(info.chunks or 1, info.shape)
    block = _blocks_of(volume, triple(-(-stored // chunks) * chunks))
    if chunks == (1, 1, 1) or math.prod(block) * _voxel_bytes(volume) <= LARGEST_BLOCK_BYTES:
        return block
    block = piece_shape(info.shape, _voxel_bytes(volume), chunks, LARGEST_BLOCK_BYTES)
    decodes = np.prod(np.maximum(stored / block, 1))
    return block if decodes <= 2 else None


def _stream(volume: Volume, output: Output, block: Triple, task: str, progress: Progress) -> None:
    ledger = Ledger(output.state_folder).read_done()
    tiling = Tiling(volume.info.box, triple(ledger.plan["block"]) if ledger.plan and ledger.begun else block)
    stage = BlockJob(task, tiling, volume.read, output.write).as_stage("copy")
    if not ledger.begun:
        ledger.store({"block": block}, {stage.name: stage.count})
    recorder = Recorder(stage, ledger, [output], progress)
    with recorder.keeping():
        run_tasks(stage, recorder.todo, recorder.show, recorder.add)
