"""Put a job's volumes on the net's grids, refusing those that the model cannot take."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, format_shape, triple
from volnet.inference.layout import Layout, hull, regrid, valid_shift
from volnet.inference.options import PredictionOptions
from volnet.inference.turns import all_turns, context_sizes
from volnet.jobs.tiling import Tiling
from volnet.network.model import Model
from volnet.spec.graph import Graph
from volnet.volumes import View, Volume, VolumeInfo, align, crop
from volnet.volumes.cutting import piece_shape
from volnet.volumes.views import gather

# A net's kernels are learnt in voxels, so it fails without a sign on structures of another size.
LARGEST_VOXEL_RATIO = 1.25

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Mask:
    """A mask as any input or output sees it. `volume` is boolean, on the first input's own grid."""

    layout: Layout
    volume: Volume

    def read(self, node: str, box: Box) -> np.ndarray:
        """The mask at the centre of each voxel of a box. Beyond the volume, it is as at the edge."""
        graph = self.layout.graph
        first = self.layout.volumes[graph.inputs[0]]
        axes = zip(box.start, box.stop, graph.patches.scale(node), first.start, first.shape, strict=True)
        centres = [
            ((2 * np.arange(a, b) + 1) * scale.numerator // (2 * scale.denominator) - at).clip(0, size - 1)
            for a, b, scale, at, size in axes
        ]
        return gather(self.volume, centres)

    def of_input(self, node: str) -> Volume:
        """The mask on the grid of an input's volume."""
        lies = self.layout.volumes[node]
        info = VolumeInfo(lies.shape, np.dtype(bool))
        return View(self.volume, info, lambda box: self.read(node, box.shift(lies.start)), node)

    def bounds(self) -> Box | None:
        """The least box of the first output that holds every wanted voxel of any output."""
        layout, found = self.layout, []
        graph = layout.graph
        for piece in Tiling(layout.region, piece_shape(layout.region.shape, 4, (1, 1, 1))):
            for node in graph.outputs:
                box = graph.patches.on_grid(piece, node)
                if (inside := self.read(node, box)).any():
                    hits = [np.flatnonzero(inside.any(axis=others)) for others in ((1, 2), (0, 2), (0, 1))]
                    marked = Box(triple(at[0] for at in hits), triple(at[-1] + 1 for at in hits))
                    found.append(regrid(graph, marked.shift(box.start), node, graph.outputs[0]))
        return hull(found).intersect(layout.region) if found else None


@dataclass(frozen=True)
class Sources:
    """Each input's volume, where it lies in `layout`, and the mask if there is one."""

    layout: Layout
    volumes: Mapping[str, Volume]
    mask: Mask | None

    @property
    def first(self) -> Volume:
        return self.volumes[self.layout.graph.inputs[0]]


def arrange(
    model: Model, images: Mapping[str, Volume], region: Box, mask: Volume | None, options: PredictionOptions
) -> Sources:
    """Lay out a job over `region` of the first input."""
    graph = model.spec.graph
    name = graph.inputs[0]
    first = images[name]
    for node, image in images.items():
        _check_channels(graph, node, image)
    if not options.ignore_voxel_size:
        _check_voxel_size(model, first)

    shift = valid_shift(graph) if options.edge == "valid" else (0, 0, 0)
    origin = Box.of((0, 0, 0), (-by for by in shift))
    volumes, boxes, covered = {}, {}, region
    for node in graph.inputs:
        aligned, own = align(_on_grid(graph, first, node), images[node])
        volumes[node], boxes[node] = crop(aligned, own), own.shift(regrid(graph, origin, name, node).start)
        covered = covered.intersect(regrid(graph, own, node, name))
        if covered.size == 0 or (covered != region and (options.region or options.region_of)):
            raise InputError(
                f"{images[node].name} covers only {regrid(graph, own, node, name)} of {first.name}. "
                "Choose a --region that lies within every input."
            )
    if covered != region:
        log.info(f"Predicting the voxels {covered} of {first.name}, which every input covers.")

    layout = Layout(graph, boxes, regrid(graph, covered.shift(origin.start), name, graph.outputs[0]))
    if options.tta:
        voxel_size = model.voxel_size or first.info.voxel_size
        targets = {node: target for node in graph.outputs if (target := model.target(node))}
        layout = replace(layout, turns=all_turns(graph, boxes[name], voxel_size, targets))
    if options.edge == "valid":
        layout = _valid_only(layout, first)
    return Sources(layout, volumes, Mask(layout, align(first, mask, resample=True)[0]) if mask else None)


def _on_grid(graph: Graph, first: Volume, node: str) -> Volume:
    """The first input as it would be described with the voxels of another input."""
    scale, info = np.array(graph.patches.scale(node), float), first.info
    if (scale == 1).all():
        return first
    size = info.voxel_size and scale * info.voxel_size
    offset = info.offset if info.voxel_size or not info.offset else info.offset / scale
    shape = regrid(graph, info.box, graph.inputs[0], node).shape
    view = View(first, info.replace(shape=shape, voxel_size=size, offset=offset), first.read)
    view.name = f'{first.name} at the resolution of input "{node}"'
    return view


def _valid_only(layout: Layout, first: Volume) -> Layout:
    region, patches = layout.valid_part(), layout.graph.patches
    if region.size == 0:
        needed = patches.input_sizes(layout.patch_size(Box.of((1, 1, 1))))[layout.graph.inputs[0]]
        raise InputError(
            f"--edge valid leaves nothing of {first.name}, which is {format_shape(first.info.shape)}: the "
            f"net needs {format_shape(needed)} around a voxel. Use --edge mirror, or a region further inside."
        )
    return replace(layout, region=region)


def _check_channels(graph: Graph, node: str, image: Volume) -> None:
    has, takes = image.info.channels or 1, graph.nodes[node].channels
    if has == takes:
        return
    remedy = "Check that it is the right volume, and give --axes if its channels are not the first axis."
    if has > takes:
        remedy = f"Pick channels by adding @c={0 if takes == 1 else f'0:{takes}'} to its name."
    raise InputError(
        f"{image.name} has {has} channel{'s' * (has > 1)} of {format_shape(image.info.shape)}, and the net's "
        f'input "{node}" takes {takes}. {remedy}'
    )


def _check_voxel_size(model: Model, image: Volume) -> None:
    trained, given = model.voxel_size, image.info.voxel_size
    if trained is None or given is None:
        return
    # The spacing along an axis means nothing to a net that looks at one position of it at a time.
    seen = [size > 1 for size in context_sizes(model.spec.graph)]
    ratios = [max(a / b, b / a) for a, b, counts in zip(trained, given, seen, strict=True) if counts]
    if max(ratios, default=1) > LARGEST_VOXEL_RATIO:
        raise InputError(
            f"{image.name} has voxels of {format_shape(given)} nm, but the model was trained on "
            f"{format_shape(trained)} nm. Resample the volume, or give --voxel-size if the file is wrong, "
            "or --ignore-voxel-size to run it as it is."
        )
