"""A spec's volumes, opened and aligned, and read as the net sees them: scaled images and coded labels."""

import contextlib
import dataclasses
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from volnet.errors import InputError, did_you_mean
from volnet.geometry import Box, Spacing, Triple, format_shape, spacing
from volnet.inference.images.scaling import Scaling, read_normalized
from volnet.inference.layout import regrid
from volnet.spec.graph import Graph
from volnet.spec.load import Spec
from volnet.spec.training import Names, Source
from volnet.targets import Target
from volnet.targets.codes import OTHER, UNKNOWN
from volnet.training.data.project_labels import AS_CODED, checked_codes, masked, names_project
from volnet.training.data.unpainted import find_unpainted
from volnet.volumes import (
    ReadOptions,
    View,
    Volume,
    align,
    as_image,
    as_mask,
    open_volume,
    read_padded,
    resolve_region,
)
from volnet.volumes.labels import LabelOptions, Labels, read_labels
from volnet.volumes.labels.values import among


@dataclass(frozen=True)
class Grid:
    """A box of an output's own voxels, each of which is `scale` voxels of the input."""

    box: Box
    scale: Sequence[Fraction]

    @property
    def extent(self) -> Box:
        """The input's voxels that it touches."""
        return self.box.scaled(self.scale)

    def grow(self, margin: Triple) -> "Grid":
        return Grid(self.box.grow(margin), self.scale)

    def pick(self, labels: np.ndarray) -> np.ndarray:
        """The label in the middle of each voxel, from the labels of `extent`."""
        for axis, scale in enumerate(self.scale):
            if scale != 1:
                middles = (np.arange(self.box.start[axis], self.box.stop[axis]) + 0.5) * float(scale)
                labels = labels.take(np.floor(middles).astype(int) - self.extent.start[axis], axis)
        return labels


@dataclass(frozen=True)
class Stack:
    """One source, on the grid of its first image. Only labels within `box` are used."""

    source: Source
    images: Mapping[str, Volume]
    codes: Mapping[str, Volume]
    box: Box
    zeros: Mapping[str, int]
    """For each output, the code of label 0 as background."""
    scalings: Mapping[str, Scaling] = dataclasses.field(default_factory=dict)
    normalized: Mapping[str, Volume] = dataclasses.field(default_factory=dict)
    """Those images that are also held as the net sees them."""

    @property
    def name(self) -> str:
        return next(iter(self.codes.values())).name

    @property
    def voxel_size(self) -> Spacing | None:
        return next(iter(self.images.values())).info.voxel_size

    def read_image(self, node: str, box: Box) -> np.ndarray:
        """Normalised `(c, z, y, x)` values, mirrored beyond the volume as they are in inference."""
        if node in self.normalized:
            return read_padded(self.normalized[node], box)
        return read_normalized(self.images[node], self.scalings[node], box)

    def codes_on_grid(self, graph: Graph, node: str, region: Box) -> tuple[Grid, np.ndarray, Spacing | None]:
        """A region of the first input on an output's grid, its coded labels there, and their voxel size."""
        patch = regrid(graph, region, graph.inputs[0], graph.outputs[0])
        grid = Grid(graph.patches.on_grid(patch, node), graph.patches.scale(node))
        size = self.voxel_size and spacing(map(operator.mul, self.voxel_size, grid.scale))
        return grid, grid.pick(self.read_codes(node, grid.extent)), size

    def read_codes(self, node: str, box: Box) -> np.ndarray:
        inside = box.intersect(self.box)
        if inside == box:
            return self.codes[node].read(box)
        codes = np.full(box.shape, UNKNOWN, np.int32)
        if inside.size:
            codes[inside.relative_to(box).slices] = self.codes[node].read(inside)
        return codes

    def without(self, unknown: Callable[[Box], np.ndarray]) -> "Stack":
        """With no labels where a mask, which is given box by box, is true."""

        def masked(codes: Volume) -> Volume:
            return View(codes, codes.info, lambda box: np.where(unknown(box), UNKNOWN, codes.read(box)))

        return dataclasses.replace(self, codes={node: masked(codes) for node, codes in self.codes.items()})


def open_stacks(spec: Spec, outputs: Collection[str], closer: contextlib.ExitStack) -> list[Stack]:
    """Open the volumes of `data.train` and then of `data.validation`, and check samples of them."""
    stacks = [
        _open_stack(spec, source, outputs, f"data.{group}[{index}]", closer)
        for group in ("train", "validation")
        for index, source in enumerate(getattr(spec.data, group))
    ]
    sized = [(stack.name, stack.voxel_size) for stack in stacks if stack.voxel_size]
    for name, size in sized[1:]:
        if not spec.data.mixed_voxel_sizes and not np.allclose(size, sized[0][1], rtol=0.2):
            raise InputError(
                f"{sized[0][0]} has voxels of {format_shape(sized[0][1])} nm, but {name} of "
                f"{format_shape(size)} nm, and a net learns objects at one scale. Resample one, or to train "
                "on them as they are, add --set data.mixed_voxel_sizes=true."
            )
    return stacks


def _open_stack(
    spec: Spec, source: Source, outputs: Collection[str], where: str, closer: contextlib.ExitStack
) -> Stack:
    options = ReadOptions.of(dict(source))

    def opened(name: str, *, first: bool = False) -> Volume:
        return closer.enter_context(open_volume(name, options if first else options.secondary()))

    graph = spec.graph
    if isinstance(source.raw, str) and graph.inputs[1:]:
        raise InputError(
            f"{where}: The net has the inputs {', '.join(graph.inputs)}. Name a volume for each, as in "
            f'"raw: {{{graph.inputs[0]}: VOLUME, ...}}" or --raw {graph.inputs[0]}=VOLUME.'
        )
    first, *others = (names := _by_node(source.raw, graph.inputs, graph.inputs, f"{where}: raw"))
    images = {first: (reference := as_image(opened(names[first], first=True)))}
    box = resolve_region(reference, source.region, None, options)

    def aligned(volume: Volume, resample: bool = False) -> Volume:
        nonlocal box
        volume, covered = align(reference, volume, resample=resample)
        box = box.intersect(covered)
        if not box.size:
            raise InputError(f"{volume.name} lies outside the region that is trained on. Check its offset.")
        return volume

    images |= {node: aligned(as_image(opened(names[node]))) for node in others}
    for node, image in images.items():
        if (channels := image.info.channels or 1) != graph.nodes[node].channels:
            raise InputError(
                f'{image.name} has {channels} channels, but input "{node}" takes '
                f"{graph.nodes[node].channels}. Pick channels with @c=, or change the net."
            )
    masks = _by_node(source.mask or {}, graph.outputs, (), f"{where}: mask")
    codes, zeros, views = {}, {}, dict[tuple[object, ...], Volume]()
    for node, name in _by_node(source.labels, graph.outputs, outputs, f"{where}: labels").items():
        if node not in outputs:
            continue
        target, mask_name = spec.target.of(node), masks.get(node)
        if (key := (name, mask_name, target.classes, target.needs_ids, target.context[0] > 0)) not in views:
            mask = aligned(as_mask(opened(mask_name)), True) if mask_name else None
            if names_project(name):
                views[key] = masked(aligned(checked_codes(name, target, opened), True), mask)
                source = source.model_copy(update=AS_CODED)
            else:
                aligned(stored := opened(name))
                labels = _true_labels(stored, reference, box, source, target)
                views[key] = coded(labels, mask, source, box, target.classes)
        codes[node] = views[key]
        zeros[node] = target.classes.index(0) + 1 if 0 in target.classes else 0
    return Stack(source, images, codes, box, zeros)


def _true_labels(stored: Volume, image: Volume, box: Box, source: Source, target: Target) -> Labels:
    across, pieces = target.context[0] > 0, target.needs_ids
    options = LabelOptions(
        source.foreground, source.ignore_ids, source.sparse or not across, source.trust_labels
    )
    labels = read_labels(
        stored, options, grid=image, box=box, image=image, classes=target.classes, as_pieces=pieces
    )
    if across and labels.per_section and not source.sparse and (pieces or not labels.foreground):
        raise InputError(
            f"{stored.name} is 2D: it does not say which objects of two sections are the same. Add "
            "--sparse to learn 3D objects from it, or --per-section for 2D ones. If it does say so, add "
            f"{labels.insist}."
        )
    return labels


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


def coded(
    labels: Labels, mask: Volume | None, source: Source, within: Box, classes: Sequence[int] = ()
) -> Volume:
    """To be read `within` a box."""
    in_part = source.zero is None and not classes and 0 not in labels.foreground
    unpainted = find_unpainted(labels.stored, within, in_part=in_part) if source.sparse else None

    def read(box: Box) -> np.ndarray:
        codes = encode(labels.volume.read(box), source, classes, labels.unknown)
        if mask is not None:
            codes[mask.read(box) == 0] = UNKNOWN
        if unpainted:
            codes[unpainted(box)] = UNKNOWN
        return codes

    stored = labels.stored  # how it is read follows from it and from the source's keys
    return View([stored, mask] if mask else stored, stored.info.replace(dtype=np.int32), read)


def encode(
    labels: np.ndarray, source: Source, classes: Sequence[int] = (), unknown: Sequence[int] | None = None
) -> np.ndarray:
    """Labels as the `int32` codes of `targets.codes`. Those of large ids differ from call to call."""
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
    codes[among(labels, source.ignore_ids if unknown is None else unknown)] = UNKNOWN
    return codes
