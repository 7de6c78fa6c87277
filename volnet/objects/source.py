"""Labels as objects: which id each voxel has, and the blocks in which to read them."""

from collections.abc import Callable

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Triple, format_shape, triple
from volnet.jobs.job import Job
from volnet.objects.options import ObjectOptions
from volnet.segmentation.budget import MemoryLimit, fit_block
from volnet.volumes import Name, View, Volume, as_labels, crop, open_volume, resolve_region
from volnet.volumes.labels import LabelOptions, read_labels
from volnet.volumes.labels.values import zeroed

DEFAULT_MEMORY = 1 << 30
_MASK_VALUES = (1, 255, 65535)
_IDS_PER_SECTION = 1_000_000


def open_objects(name: Name, options: ObjectOptions, job: Job) -> Volume:
    """The ids in the region that the options choose. The job holds the file open."""
    return objects_in(job.enter(open_volume(name, options.reading)), options)


def objects_in(stored: Volume, options: ObjectOptions) -> Volume:
    """As `open_objects`, for a volume that is open."""
    box = resolve_region(stored, options.region, options.region_of, options.reading)
    return crop(read_objects(stored, options.labels), box)


def read_objects(stored: Volume, options: LabelOptions) -> Volume:
    """An integer id for each object, and 0 for none. Ids stay as they are stored, but a mask becomes pieces.

    Integers of 32 bits or more are ids, as in `read_segments`. Anything else may be an image or a mask.
    """
    ids, dtype = as_labels(stored), stored.info.dtype
    if not options.foreground and (options.trust_labels or (dtype.kind != "f" and dtype.itemsize >= 4)):
        unknown = (*options.ignore_ids, *[-1] * (dtype.kind == "i" and not options.trust_labels))
        ids = zeroed(ids, unknown) if unknown else ids
    else:
        labels = read_labels(stored, options)
        if options.foreground or set(labels.foreground) & {0, *_MASK_VALUES}:
            return labels.ids
        ids = zeroed(ids, options.ignore_ids) if labels.foreground else labels.ids
        if labels.per_section and not (labels.foreground or options.per_section):
            raise InputError(
                f"The ids of {stored.name} seem to start anew in each section. Give --per-section for "
                "objects that are one section thick, or --trust-labels if each id is one object."
            )
    return _by_section(ids) if options.per_section else ids


def _by_section(ids: Volume) -> Volume:
    def read(box: Box) -> np.ndarray:
        values = ids.read(box)
        if values.max() >= _IDS_PER_SECTION or values.min() < 0:
            raise InputError(f"--per-section takes ids from 0 to {_IDS_PER_SECTION - 1}. Leave it out.")
        firsts = np.arange(box.start[0], box.stop[0])[:, None, None] * _IDS_PER_SECTION
        return np.where(values != 0, values.astype(np.int64) + firsts, 0)

    return View(ids, ids.info.replace(dtype=np.int64), read, "by section")


def plan_block(
    labels: Volume,
    options: ObjectOptions,
    job: Job,
    needs: Callable[[Triple], int],
    proportions: Triple | None = None,
) -> Triple:
    """The --block given, or else blocks of whole chunks that are about as long in nm on every axis.

    `needs` gives the bytes that a block takes, with its context, while the next is read. With `proportions`,
    blocks are shaped like those.
    """
    info = labels.info
    if options.block:
        block = Box.of(options.block).intersect(info.box).shape
        limit = MemoryLimit(job.memory_limit(options.memory), "Or give a smaller --block.")
        limit.require(needs(block), f"blocks of {format_shape(block)} voxels")
        return block
    size = np.array(info.voxel_size or (1, 1, 1))
    proportions = proportions or triple(np.rint(16 * size.max() / size).astype(int))
    memory = job.memory(options.memory, DEFAULT_MEMORY)
    return fit_block(info.shape, info.chunks or (8, 8, 64), proportions, needs, memory, job.workers)
