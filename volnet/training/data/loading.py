"""Load stacks: into memory where they fit, with images scaled and repaired as they will be in inference."""

import dataclasses
import functools
import logging
import math
import threading
from collections.abc import Mapping, Sequence

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.inference.images.contrast import polarity
from volnet.inference.images.repairable import can_repair
from volnet.inference.images.scaling import Scaling, measure_scaling, repaired_scaling
from volnet.inference.images.statistics import section_statistics
from volnet.jobs.tiling import Tiling
from volnet.machine import format_bytes
from volnet.network.manifest import Images
from volnet.progress import Progress
from volnet.spec.normalization import Normalization
from volnet.training.data.stacks import Stack
from volnet.volumes import ArrayVolume, View, Volume

_MOST_NORMALIZED_BYTES = 1 << 29
_NORMALIZED_TILE = (32, 256, 256)

log = logging.getLogger(__name__)


def resolve_normalizations(
    given: Mapping[str, Normalization], images: Mapping[str, Volume], *, repair: bool
) -> dict[str, Normalization]:
    """With the type of the first `images`, which is the unit of fixed grey values, and what is repaired."""
    return {
        node: each.model_copy(
            update={
                "dtype": each.dtype or images[node].info.dtype.name,
                "repair": repair and can_repair(images[node], each, first=index == 0),
            }
        )
        for index, (node, each) in enumerate(given.items())
    }


def measure_images(
    images: Mapping[str, Volume], normalizations: Mapping[str, Normalization], progress: Progress
) -> dict[str, Scaling]:
    scalings = {}
    for node, image in images.items():
        normalization = normalizations[node]
        if normalization.repair and normalization.method != "none":
            scalings[node] = scaling = repaired_scaling(image, normalization, progress=progress)
            if scaling.repairs and scaling.repairs.lost.all() and node == next(iter(images)):
                raise InputError(
                    f"{image.name} is blank in every section. Check that it is the right volume, or add "
                    "--set data.normalize.repair=false to train on it as it is."
                )
            continue
        if not normalization.measured and image.info.dtype.kind == "f":
            section_statistics(image, range(image.info.shape[0]), None, progress)  # refuses NaN now
        scalings[node] = measure_scaling(image, normalization, progress=progress)
    return scalings


def load_stacks(
    stacks: Sequence[Stack], normalizations: Mapping[str, Normalization], memory: int, progress: Progress
) -> list[Stack]:
    """Measure each image's scaling, and hold volumes in memory until `memory` bytes are spent."""
    lock = threading.Lock()  # patches are prepared in other threads, and few readers are safe for that

    def locked(volume: Volume, box: Box) -> np.ndarray:
        with lock:
            return volume.read(box)

    @functools.cache  # outputs may share their labels
    def hold(volume: Volume, whole: Box) -> Volume:
        nonlocal memory
        if (size := volume.info.cropped(whole).nbytes) > memory:
            log.info("%s (%s) is read from disk patch by patch.", volume.name, format_bytes(size))
            return View(volume, volume.info, functools.partial(locked, volume))
        memory -= size
        array = volume.read(whole)
        return View(volume, volume.info, lambda box: array[..., *box.relative_to(whole).slices].copy())

    loaded = []
    for stack in stacks:
        codes = {node: hold(volume, stack.box) for node, volume in stack.codes.items()}
        images = {node: hold(volume, volume.info.box) for node, volume in stack.images.items()}
        scalings = measure_images(images, normalizations, progress)
        loaded.append(dataclasses.replace(stack, images=images, codes=codes, scalings=scalings))
    # Repairing an image once costs less than repairing every patch, unless a run sees little of it.
    needed = 4 * sum(math.prod(each.info.array_shape) for stack in loaded for each in stack.images.values())
    if needed <= min(memory, _MOST_NORMALIZED_BYTES):
        loaded = [_with_normalized(stack) for stack in loaded]
    return [_without_blank(stack) for stack in loaded]


def _with_normalized(stack: Stack) -> Stack:
    normalized = {}
    for node, image in stack.images.items():
        values = np.empty((image.info.channels or 1, *image.info.shape), np.float32)
        for box in Tiling(image.info.box, _NORMALIZED_TILE):
            values[:, *box.slices] = stack.read_image(node, box)
        normalized[node] = ArrayVolume(values)
    return dataclasses.replace(stack, normalized=normalized)


def _without_blank(stack: Stack) -> Stack:
    """With labels that are unknown wherever the first image shows nothing."""
    node, image = next(iter(stack.images.items()))
    repairs = stack.scalings[node].repairs
    if repairs is None or not (repairs := dataclasses.replace(repairs, bridges=False)).any_blank:
        return stack
    return stack.without(functools.partial(repairs.outside, image))


def summarise_images(stacks: Sequence[Stack]) -> dict[str, Images]:
    """What a model keeps of each input that is repaired."""
    summaries = {}
    for node, scaling in stacks[0].scalings.items():
        if scaling.repairs:
            found = (polarity(stack.images[node], stack.scalings[node]) for stack in stacks)
            fades = any(stack.scalings[node].fades for stack in stacks)
            summaries[node] = Images(polarities=[each for each in found if each], fades=fades)
    return summaries
