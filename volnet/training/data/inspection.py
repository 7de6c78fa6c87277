"""What a plan depends on, from samples of an image and its labels."""

import itertools
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from volnet.errors import InputError
from volnet.geometry import Box, triple
from volnet.training.data.voxel_index import ASK_FOR_ZERO
from volnet.volumes import Volume
from volnet.volumes.labels import Labels, signs
from volnet.volumes.labels.values import among

_LIGHT = 150  # nm: no section for electron microscopy is this thick


@dataclass(frozen=True)
class Findings:
    per_section: bool
    """Whether the labels say nothing about which voxels of two sections belong together."""
    thickness: float
    """About how many voxels along y or x one section is worth, going by how fast the labels change."""
    light: bool
    """Whether this is light microscopy, by its voxel size or else by its bright things on a dark ground."""
    zero: str | None
    """What label 0 means, where there is so much of it that training would ask."""


def inspect_pair(image: Volume, labels: Labels, box: Box, zero: str | None) -> Findings:
    """`zero` is what the user says that label 0 means. It is asked for where the data leave it open."""
    blocks = [block for _, block in labels.sample]
    name, painted = labels.volume.name, [signs.painted_sections(block) for block in blocks]
    if not any(map(len, painted)):
        raise InputError(
            f"{name} has no object where it was sampled. Give --region around the labelled part."
        )
    apart = not any((np.diff(sections) == 1).any() for sections in painted)
    per_section = labels.per_section or apart
    thickness = 1.0 if per_section else signs.change(blocks, (0,)) / max(signs.change(blocks), 1e-6)

    grey = np.concatenate(
        [image.read(part).reshape(-1, part.size).mean(axis=0)[::7] for part, _ in labels.sample]
    )
    inside = np.concatenate([block.ravel()[::7] != 0 for block in blocks])
    low, middle, high = np.nanpercentile(grey, (2, 50, 98))
    # Fluorescence is sparse. Where objects fill more, they are all that is bright, unlike painted neurites.
    alone = 0 < inside.mean() < 0.6 and np.sum(grey[~inside] > np.median(grey[inside])) < 0.2 * inside.sum()
    size = image.info.voxel_size or labels.values.info.voxel_size
    light = bool(size[0] >= _LIGHT if size else alone or high - middle > 2.5 * (middle - low))

    if zero is None and (zeros := _zeros(labels, box)).mean() > 0.25:
        share = zeros[zeros < 1].mean() if (zeros < 1).any() else np.mean([np.mean(b == 0) for b in blocks])
        several = labels.foreground and sum(ndimage.label(block)[1] for block in blocks) >= 3
        if share > 0.6 and not (light or alone or several):
            raise InputError(ASK_FOR_ZERO.format(name, share))
        zero = "background"
    return Findings(per_section, float(thickness), light, zero)


def _zeros(labels: Labels, box: Box) -> np.ndarray:
    """In a few sections, the share of label 0 among the known voxels of tiles that are spread over it."""
    shape = np.minimum(box.shape, (1, 128, 128))
    spare = np.subtract(box.shape, shape)
    steps = [
        np.unique(np.linspace(0, most, count).astype(int))
        for most, count in zip(spare, (5, 3, 3), strict=True)
    ]
    counts = np.zeros((len(steps[0]), 2))
    for (row, z), y, x in itertools.product(enumerate(steps[0]), *steps[1:]):
        ids = labels.values.read(Box.of(shape, triple((z, y, x))).shift(box.start))
        counts[row] += np.sum(ids == 0), np.sum(~among(ids, labels.unknown))
    return counts[:, 0] / counts[:, 1].clip(1)
