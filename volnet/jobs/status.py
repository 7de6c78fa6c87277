"""What `volnet describe` says about a volume, or about how far an unfinished one is."""

import dataclasses
import logging
from typing import Any

import numpy as np

from volnet.files.recipe import plain
from volnet.jobs.ledger import Ledger
from volnet.progress import Progress, Update, silent
from volnet.volumes import Name, ReadOptions, Volume, VolumeInfo, open_volume
from volnet.volumes.cutting import pieces, read_samples, samples
from volnet.volumes.kinds import likely_kind
from volnet.volumes.partial import UnfinishedError
from volnet.volumes.source import ChannelsLastError
from volnet.volumes.views import as_image, seems_grey

log = logging.getLogger(__name__)

SCANNED_BYTES = 512 << 20  # a larger volume's range comes from a sample


def volume_status(name: Name, options: ReadOptions, progress: Progress = silent) -> dict[str, Any]:
    """A volume's description as JSON.

    An unfinished output has `finished` false, `done` from 0 to 1, and a `next_stage` while a task is left.
    """
    try:
        volume = open_volume(name, options)
    except ChannelsLastError as doubt:
        log.warning(doubt)
        return volume_status(name, dataclasses.replace(options, axes="czyx"), progress)
    except UnfinishedError as unfinished:
        job = unfinished.job
        assert job.info
        ledger = Ledger(job.folder / "state").read_done()
        done = ledger.share_done() if ledger.counts else job.share_done
        return {"name": str(name), **_layout(job.info), "finished": False, "done": done, **ledger.summary()}
    with volume:
        image = as_image(volume) if seems_grey(volume) else volume
        return {
            "name": volume.name,
            "format": volume.format.name,
            **_layout(volume.info),
            "finished": True,
            "kind": likely_kind(image.info, read_samples(image)),
            **_values(volume, progress),
            "next_stage": None,
        }


def _layout(info: VolumeInfo) -> dict[str, Any]:
    keys = ("shape", "array_shape", "dtype", "colour", "voxel_size", "offset", "chunks", "attrs")
    fields = {key: getattr(info, key) for key in keys}
    return plain({**fields, "channels": info.channels or 1, "bytes": info.nbytes})


def _values(volume: Volume, progress: Progress) -> dict[str, Any]:
    sampled = volume.info.nbytes > SCANNED_BYTES
    boxes = samples(volume.info, 16) if sampled else pieces(volume.info)
    ends, not_finite = [], 0
    for done, box in enumerate(boxes, 1):
        block = volume.read(box)
        if block.dtype.kind == "f" and not (finite := np.isfinite(block)).all():
            not_finite, block = not_finite + int(block.size - finite.sum()), block[finite]
        if block.size:
            ends += [block.min().item() + 0, block.max().item() + 0]  # adding 0 makes a number of a boolean
        progress(Update("Reading", done, len(boxes), "blocks"))
    return {"range": [min(ends), max(ends)] if ends else None, "not_finite": not_finite, "sampled": sampled}
