"""Put a job's volumes on the net's grids, refusing those that the model cannot take."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from volnet.errors import InputError
from volnet.geometry import Box, Spacing, format_shape, spacing
from volnet.inference.layout import Layout, regrid, valid_shift
from volnet.inference.options import PredictionOptions
from volnet.inference.turns import all_turns, context_sizes
from volnet.network.model import Model
from volnet.spec.graph import Graph
from volnet.volumes import View, Volume, VolumeInfo, align, crop

# A net's kernels are learnt in voxels, so it fails without a sign on structures of another size.
LARGEST_VOXEL_RATIO = 1.25

log = logging.getLogger(__name__)


class Inputs(NamedTuple):
    """What a job was given: the images by node, the wanted voxels of the first, and any mask."""

    images: Mapping[str, Volume]
    region: Box
    mask: Volume | None


class Sources:
    """A job over `region` of the first input: each input's volume, and where it lies in `layout`.

    Any `mask` is boolean, on the first input's own grid. `as_stored` are the images before any resampling.
    """

    def __init__(
        self,
        model: Model,
        images: Mapping[str, Volume],
        region: Box,
        mask: Volume | None,
        options: PredictionOptions,
    ) -> None:
        self.model, self.options, graph = model, options, model.spec.graph
        name, self.as_stored = graph.inputs[0], list(images.values())
        first = images[name]
        for node, image in images.items():
            _check_channels(graph, node, image)
        if not options.ignore_voxel_size:
            _check_voxel_size(model, first)

        shift = valid_shift(graph) if options.edge == "valid" else (0, 0, 0)
        origin = Box.of((0, 0, 0), (-by for by in shift))
        self.volumes, boxes, covered = {}, {}, region
        for node in graph.inputs:
            aligned, own = align(_on_grid(graph, first, node), images[node])
            self.volumes[node] = crop(aligned, own)
            boxes[node] = own.shift(regrid(graph, origin, name, node).start)
            covered = covered.intersect(regrid(graph, own, node, name))
            if covered.size == 0 or (covered != region and (options.region or options.region_of)):
                raise InputError(
                    f"{images[node].name} covers only {regrid(graph, own, node, name)} of {first.name}. "
                    "Choose a --region that lies within every input."
                )
        self.first = self.volumes[name]
        if covered != region:
            log.info(f"Predicting the voxels {covered} of {first.name}, which every input covers.")

        layout = Layout(graph, boxes, regrid(graph, covered.shift(origin.start), name, graph.outputs[0]))
        if options.tta:
            voxel_size = model.voxel_size or first.info.voxel_size
            targets = {node: target for node in graph.outputs if (target := model.target(node))}
            layout = replace(layout, turns=all_turns(graph, boxes[name], voxel_size, targets))
        self.layout = _valid_only(layout, first) if options.edge == "valid" else layout
        self.mask = mask and align(first, mask, resample=True)[0]

    def mask_of(self, node: str) -> Volume | None:
        """The mask on the grid of an input's volume."""
        if (mask := self.mask) is None:
            return None
        lies = self.layout.volumes[node]
        info = VolumeInfo(lies.shape, np.dtype(bool))
        return View(mask, info, lambda box: self.layout.read_mask(mask, node, box.shift(lies.start)), node)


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


def needed_voxel_size(model: Model, image: Volume) -> Spacing | None:
    """The voxel size that an image must be resampled to, or None if the model takes it as it is."""
    trained, given = model.voxel_size, image.info.voxel_size
    if trained is None or given is None:
        return None
    # The spacing along an axis means nothing to a net that looks at one position of it at a time.
    seen = np.greater(context_sizes(model.spec.graph), 1) & np.greater(image.info.shape, 1)
    needed = np.where(seen, trained, given)
    return spacing(needed) if np.maximum(needed / given, given / needed).max() > LARGEST_VOXEL_RATIO else None


def describe_voxel_sizes(model: Model, image: Volume) -> str:
    given, trained = (format_shape(size or ()) for size in (image.info.voxel_size, model.voxel_size))
    return f"{image.name} has voxels of {given} nm, but the model was trained on {trained} nm."


def _check_voxel_size(model: Model, image: Volume) -> None:
    if needed := needed_voxel_size(model, image):
        raise InputError(
            f"{describe_voxel_sizes(model, image)} Use `volnet predict`, which resamples by itself, or first "
            f"`volnet convert --resample {','.join(f'{size:.10g}' for size in needed)}`. "
            "Give --voxel-size if the file is wrong, "
            "or --ignore-voxel-size to run it as it is."
        )
