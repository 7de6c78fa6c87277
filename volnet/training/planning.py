"""`volnet init`: a commented spec, planned from the data and the machine's memory."""

import dataclasses
import json
import logging
import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy import ndimage

from volnet.errors import InputError
from volnet.geometry import Box, Spacing, Triple, format_shape, triple
from volnet.machine import usable_memory
from volnet.progress import silent
from volnet.spec.costs import training_memory
from volnet.spec.load import parse_spec
from volnet.spec.normalization import Normalization
from volnet.spec.training import Source
from volnet.training.data.loading import measure_images, resolve_normalizations
from volnet.training.data.stacks import Stack, encode
from volnet.training.data.voxel_index import ASK_FOR_ZERO, MOST_ZEROS, index_painted, part_around
from volnet.training.options import SourceOptions
from volnet.volumes import Volume, align, as_image, crop, open_volume, relative_name, resolve_region
from volnet.volumes.labels import Labels, read_labels, signs

_WIDTHS = (16, 32, 64, 96)
# Finer voxels than this get a fourth level, or the net would not see across a neurite. In nm.
_FINE = 7
_LIGHT = 150  # nm: no section for electron microscopy is this thick
_LONG_RANGE = 30
_PATCH_VOXELS = 64_000
_BATCH = 2
_CHECKED_VOXELS = 1 << 24

log = logging.getLogger(__name__)


class _Plan(NamedTuple):
    """A U-Net whose kernels and pooling are about as wide in nm along every axis."""

    size: Spacing
    kernels: list[Triple]
    pools: list[Triple]


def _plan_net(size: Spacing, shape: Triple) -> _Plan:
    spacing, extent = np.array(size), np.array(shape)
    kernels, pools = [], []
    for _ in _WIDTHS[: 4 if min(size) < _FINE or shape[0] == 1 else 3]:
        fine = (spacing < 2 * spacing[extent > 1].min(initial=spacing.max())) & (extent > 1)
        kernels.append(triple(np.where(fine, 3, 1)))
        pools.append(triple(np.where(fine & (extent >= 8), 2, 1)))
        spacing, extent = spacing * pools[-1], extent // pools[-1]
    return _Plan(size, kernels, pools[:-1])


def _plan_patch(plan: _Plan, shape: Triple, voxels: int) -> Triple:
    """About a cube in nm, but at least four sections deep and no larger than the volume."""
    step = np.prod(plan.pools, axis=0)
    depth = (voxels * plan.size[1] * plan.size[2] / plan.size[0] ** 2) ** (1 / 3)
    depth = min(max(depth, 4), shape[0])
    wanted = np.array([depth, *[math.sqrt(voxels / depth)] * 2])
    return triple(np.clip(np.round(wanted / step), 1, -(-np.array(shape) // step)).astype(int) * step)


def _plan_offsets(size: Spacing, per_section: bool) -> list[list[int]]:
    axes = np.eye(3, dtype=int)[int(per_section) :]
    reach = [min(round(_LONG_RANGE / side), 8) if side < _LONG_RANGE else 1 for side in size]
    reach = [
        max(steps, 3) if side < 2 * min(size) else steps for steps, side in zip(reach, size, strict=True)
    ]
    return [*(-axes).tolist(), *(row.tolist() for row in -axes * reach if row.min() < -1)]


def _spec_text(
    plan: _Plan, source: dict[str, Any], channels: int, patch: Triple, per_section: bool, serial: bool
) -> str:
    flow = json.JSONEncoder(ensure_ascii=False).encode
    entries = [f"{key}: {flow(value)}" for key, value in source.items()]
    if "zero" not in source:
        entries.append("# zero: background  # label 0 is no object; `other` if unpainted; or `unlabelled`")
    faults = (
        "\n    misalign: 0.1  # chances of the faults that sections have\n    missing: 0.05\n    blur: 0.05"
    )
    source_lines = "\n      ".join(entries)
    return f"""\
# Planned by `volnet init`. `volnet describe` shows the net, and `volnet train` trains it.
volnet: 1
network:
  unet:
    input_channels: {channels}
    widths: {flow(_WIDTHS[: len(plan.kernels)])}  # channels at each level; double them for hours on a GPU
    kernels: {flow(plan.kernels)}  # z, y, x, at each level
    pools: {flow(plan.pools)}
    padding: same
    norm: none  # `batch` needs more or larger patches to a step
    activation: {{type: leaky_relu, args: [0.1]}}
data:
  train:  # add an entry for each further volume; paths start from this file
    - {source_lines}
  holdout: 0.15  # this share chooses the weights and the threshold, unless `validation:` lists volumes
  normalize: {"section  # brightness differs between sections" if serial else "volume"}
target:
  type: affinities  # between neighbours, and further apart, which helps the net to learn shapes
  offsets: {flow(_plan_offsets(plan.size, per_section))}{"  # the labels are 2D" * per_section}
train:
  minutes: 15  # or `steps:`, with which a run repeats exactly
  patch: {flow(patch)}  # the output's size in each step
  batch: {_BATCH}
  loss: {{bce: 1.0}}
  optimizer: muon
  augment:
    intensity: 0.1{faults * (serial and patch[0] > 1)}
    rotate: 0.5  # the chance of a turn about z, besides flips and transposes
    elastic: 0.5  # the chance of a smooth warp
"""


def _assumed_size(name: str, labels: Labels, depth: int, per_section: bool) -> Spacing:
    """A section is worth as many voxels along y or x as the labels change faster across it."""
    thickness = 10 if depth > 1 else 1
    if not per_section:
        blocks = [block for _, block in labels.sample]
        thickness = max(round(signs.change(blocks, (0,)) / max(signs.change(blocks), 1e-6)), 1)
    log.info(
        "%s states no voxel size. From the labels, the plan assumes voxels in the ratio %s. "
        "Give --voxel-size for a better one.",
        name,
        format_shape((thickness, 1, 1)),
    )
    return 10.0 * thickness, 10.0, 10.0


def _check_image(image: Volume, part: Box) -> None:
    """Refuse what training would: in all of a small image, and in a part of a large one."""
    images = {"": image if image.info.box.size <= _CHECKED_VOXELS else crop(image, part)}
    measure_images(images, resolve_normalizations({"": Normalization()}, images, repair=True), silent)


def _is_per_section(labels: Labels) -> bool:
    """Whether the labels say nothing about which voxels of two sections belong together."""
    name, painted = labels.volume.name, [signs.painted_sections(block) for _, block in labels.sample]
    if not any(map(len, painted)):
        raise InputError(
            f"{name} has no object where it was sampled. Give --region around the labelled part."
        )
    return labels.per_section or not any((np.diff(sections) == 1).any() for sections in painted)


def _brightness(image: Volume, labels: Labels) -> tuple[bool, bool]:
    """Whether the objects are all that is bright, unlike painted neurites, and whether little is bright."""
    parts, blocks = zip(*labels.sample, strict=True)
    grey = np.concatenate([image.read(part).reshape(-1, part.size).mean(axis=0)[::7] for part in parts])
    inside = np.concatenate([block.ravel()[::7] != 0 for block in blocks])
    low, middle, high = np.nanpercentile(grey, (2, 50, 98))
    alone = 0 < inside.mean() < 0.6 and np.sum(grey[~inside] > np.median(grey[inside])) < 0.2 * inside.sum()
    return bool(alone), bool(high - middle > 2.5 * (middle - low))


def _meaning_of_zero(image: Volume, labels: Labels, box: Box, source: Source, apart: bool) -> str | None:
    """It is background if it is common and the objects stand `apart`. Otherwise, ask where training would."""
    sampled = labels.sample[0][0]
    part = part_around(np.add(sampled.start, sampled.stop) // 2, box)
    codes = labels.values.map(lambda ids: encode(ids, source, unknown=labels.unknown), dtype=np.int32)
    share = index_painted(Stack(source, {"": image}, {"": codes}, part, {"": 0})).zeros[""]
    if share <= 0.25:
        return None
    several = labels.foreground and sum(ndimage.label(block)[1] for _, block in labels.sample) >= 3
    if share > MOST_ZEROS and not (apart or several):
        raise InputError(ASK_FOR_ZERO.format(labels.volume.name, share))
    log.info("The spec takes label 0 for background. If it marks what was not painted, give --zero.")
    return "background"


def plan_spec(raw: str, labels: str, folder: Path, options: SourceOptions) -> str:
    """The text of a spec that is to lie in `folder`."""
    reading = options.reading
    with open_volume(raw, reading) as stored, open_volume(labels, reading.secondary()) as stored_labels:
        image = as_image(stored)
        ids, covered = align(image, stored_labels)
        box = covered.intersect(resolve_region(image, options.region))
        if not box.size:
            raise InputError(f"{labels} covers {covered}, which is outside --region. Choose another region.")
        true = read_labels(stored_labels, options.meaning, grid=image, box=box, image=image)
        _check_image(image, true.sample[0][0])
        per_section, stated = _is_per_section(true), image.info.voxel_size or ids.info.voxel_size
        # Light microscopy is known by its voxel size, or else by bright things on a dark ground.
        alone, sparse = _brightness(image, true)
        light = stated[0] >= _LIGHT if stated else alone or sparse
        given = Source(raw=raw, labels=labels, trust_labels=options.meaning.trust_labels)
        zero = options.zero or _meaning_of_zero(image, true, box, given, light or alone)
    plan = _plan_net(stated or _assumed_size(raw, true, box.shape[0], per_section), box.shape)
    serial = not light and plan.size[0] >= 2 * min(plan.size[1:])
    back = os.path.relpath(Path.cwd(), folder.resolve())
    if back != ".":
        raw, labels = relative_name(raw, back), relative_name(labels, back)
    source = {"raw": raw, "labels": labels} | dataclasses.replace(options, zero=zero).spec_keys()

    voxels = _PATCH_VOXELS
    while True:
        patch = _plan_patch(plan, box.shape, voxels)
        text = _spec_text(plan, source, image.info.channels or 1, patch, per_section, serial)
        graph = parse_spec(text).graph
        needed = training_memory(graph, graph.shapes(graph.patches.input_sizes(patch)), _BATCH)
        if needed <= usable_memory() / 4 or voxels < 1000:
            return text
        voxels //= 2
