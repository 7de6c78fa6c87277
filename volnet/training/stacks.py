"""A spec's volumes, opened and aligned, and read as the net sees them: scaled images and coded labels."""

import contextlib
import dataclasses
import logging
import threading
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from volnet.affinities.targets import OTHER, UNKNOWN
from volnet.errors import InputError, did_you_mean
from volnet.geometry import Box, Spacing
from volnet.inference.normalize import Scaling, measure_scaling, read_normalized
from volnet.inference.statistics import section_statistics
from volnet.machine import format_bytes
from volnet.progress import Progress
from volnet.spec.load import Spec
from volnet.spec.normalization import Normalization
from volnet.spec.training import Names, OutputTarget, Source
from volnet.volumes import (
    ReadOptions,
    View,
    Volume,
    align,
    as_image,
    as_labels,
    as_mask,
    open_volume,
    resolve_region,
)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Stack:
    """One source, on the grid of its first image. Only labels within `box` are used."""

    source: Source
    images: Mapping[str, Volume]
    codes: Mapping[str, Volume]
    box: Box
    scalings: Mapping[str, Scaling] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return next(iter(self.codes.values())).name

    @property
    def voxel_size(self) -> Spacing | None:
        return next(iter(self.images.values())).info.voxel_size

    def read_image(self, node: str, box: Box) -> np.ndarray:
        """Normalised `(c, z, y, x)` values, mirrored beyond the volume as they are in inference."""
        return read_normalized(self.images[node], self.scalings[node], box)

    def read_codes(self, node: str, box: Box) -> np.ndarray:
        inside = box.intersect(self.box)
        if inside == box:
            return self.codes[node].read(box)
        codes = np.full(box.shape, UNKNOWN, np.int32)
        if inside.size:
            codes[inside.relative_to(box).slices] = self.codes[node].read(inside)
        return codes


def open_stacks(spec: Spec, outputs: Collection[str], closer: contextlib.ExitStack) -> list[Stack]:
    """Open and check the volumes of `data.train` and then of `data.validation`, without reading them."""
    return [
        _open_stack(spec, source, outputs, f"data.{group}[{index}]", closer)
        for group in ("train", "validation")
        for index, source in enumerate(getattr(spec.data, group))
    ]


def _open_stack(
    spec: Spec, source: Source, outputs: Collection[str], where: str, closer: contextlib.ExitStack
) -> Stack:
    options = ReadOptions(axes=source.axes, voxel_size=source.voxel_size, input_dtype=source.input_dtype)

    def opened(name: str, options: ReadOptions) -> Volume:
        return closer.enter_context(open_volume(name, options))

    graph = spec.graph
    if isinstance(source.raw, str) and graph.inputs[1:]:
        raise InputError(
            f"{where}: The net has the inputs {', '.join(graph.inputs)}. Name a volume for each, as in "
            f'"raw: {{{graph.inputs[0]}: VOLUME, ...}}" or --raw {graph.inputs[0]}=VOLUME.'
        )
    first, *others = (names := _by_node(source.raw, graph.inputs, graph.inputs, f"{where}: raw"))
    images = {first: (reference := as_image(opened(names[first], options)))}
    box = resolve_region(reference, source.region, None, options)

    def aligned(volume: Volume, resample: bool = False) -> Volume:
        nonlocal box
        volume, covered = align(reference, volume, resample=resample)
        box = box.intersect(covered)
        if not box.size:
            raise InputError(f"{volume.name} lies outside the region that is trained on. Check its offset.")
        return volume

    images |= {node: aligned(as_image(opened(names[node], options.secondary()))) for node in others}
    for node, image in images.items():
        if (channels := image.info.channels or 1) != graph.nodes[node].channels:
            raise InputError(
                f'{image.name} has {channels} channels, but input "{node}" takes '
                f"{graph.nodes[node].channels}. Pick channels with @c=, or change the net."
            )
    masks = _by_node(source.mask or {}, graph.outputs, (), f"{where}: mask")
    codes, views = {}, dict[tuple[object, ...], Volume]()
    for node, name in _by_node(source.labels, graph.outputs, outputs, f"{where}: labels").items():
        if node not in outputs:
            continue
        target, mask_name = spec.target.of(node), masks.get(node)
        if (key := (name, mask_name, target.classes)) not in views:
            labels = aligned(as_labels(opened(name, options.secondary())))
            mask = aligned(as_mask(opened(mask_name, options.secondary())), True) if mask_name else None
            views[key] = _coded(labels, mask, source, target)
        codes[node] = views[key]
    return Stack(source, images, codes, box)


def _by_node(names: Names, valid: Sequence[str], needed: Collection[str], what: str) -> dict[str, str]:
    if isinstance(names, str):
        return dict.fromkeys(valid, names)
    for node in names:
        if node not in valid:
            raise InputError(
                f'{what} names "{node}", which is not among the net\'s. {did_you_mean(node, valid)}'
            )
    for node in needed:
        if node not in names:
            raise InputError(f'{what} names no volume for "{node}". Add one.')
    return {node: names[node] for node in valid if node in names}


def _coded(labels: Volume, mask: Volume | None, source: Source, target: OutputTarget) -> Volume:
    def read(box: Box) -> np.ndarray:
        codes = encode(labels.read(box), source, target.classes)
        if mask is not None:
            codes[mask.read(box) == 0] = UNKNOWN
        return codes

    return View([labels, mask] if mask else labels, labels.info.replace(dtype=np.int32), read)


def encode(labels: np.ndarray, source: Source, classes: Sequence[int] = ()) -> np.ndarray:
    """Labels as the `int32` codes of `affinities.targets`. Those of large ids differ from call to call."""
    zero = labels == 0
    if classes:
        codes = np.zeros(labels.shape, np.int32)
        for code, label in enumerate(classes, 1):
            codes[labels == label] = code
    elif labels.min() >= 0 and labels.max() < 2**31:
        codes = labels.astype(np.int32, order="C")
    else:
        codes = np.searchsorted(np.unique(labels), labels).astype(np.int32) + 1
        codes[zero] = 0
    if source.zero == "unlabelled" or (source.zero == "other" and not classes):
        codes[zero] = UNKNOWN if source.zero == "unlabelled" else OTHER
    for label in source.ignore_ids:  # one at a time, since a list of ids might be rounded to floats
        codes[labels == label] = UNKNOWN
    return codes


def load_stacks(
    stacks: Sequence[Stack], normalizations: Mapping[str, Normalization], memory: int, progress: Progress
) -> list[Stack]:
    """Measure each image's scaling, and hold volumes in memory until `memory` bytes are spent."""
    lock, held = threading.Lock(), dict[int, Volume]()

    def hold(volume: Volume, box: Box) -> Volume:
        nonlocal memory
        if id(volume) not in held:
            size = volume.info.cropped(box).nbytes
            if size <= memory:
                memory -= size
                held[id(volume)] = _in_memory(volume, box)
            else:
                log.info("%s (%s) is read from disk patch by patch.", volume.name, format_bytes(size))
                held[id(volume)] = _locked(volume, lock)
        return held[id(volume)]

    loaded = []
    for stack in stacks:
        codes = {node: hold(volume, stack.box) for node, volume in stack.codes.items()}
        images = {node: hold(volume, volume.info.box) for node, volume in stack.images.items()}
        scalings = {}
        for node, image in images.items():
            normalization = normalizations[node]
            if not normalization.measured and image.info.dtype.kind == "f":
                section_statistics(image, range(image.info.shape[0]), None, progress)  # refuses NaN now
            scalings[node] = measure_scaling(image, normalization, progress=progress)
        loaded.append(dataclasses.replace(stack, images=images, codes=codes, scalings=scalings))
    return loaded


def _in_memory(volume: Volume, whole: Box) -> Volume:
    array = volume.read(whole)
    return View(volume, volume.info, lambda box: array[..., *box.relative_to(whole).slices].copy())


def _locked(volume: Volume, lock: threading.Lock) -> Volume:
    """Patches are prepared in other threads, and few readers are safe for that."""

    def read(box: Box) -> np.ndarray:
        with lock:
            return volume.read(box)

    return View(volume, volume.info, read)
