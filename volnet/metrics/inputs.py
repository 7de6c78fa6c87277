"""What a prediction and a truth hold, where the two can be compared, and whether they lie the same way."""

import logging
import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from os import PathLike
from typing import Any

import numpy as np

from volnet.affinities.ids import check_shape
from volnet.affinities.stored import without_colour
from volnet.errors import InputError
from volnet.geometry import Box, triple
from volnet.jobs.tiling import Tiling
from volnet.metrics.background import lie_on_background
from volnet.metrics.options import ScoringOptions
from volnet.metrics.scores import count_overlap, score, surprise
from volnet.metrics.truth import Reader, Truth
from volnet.progress import Progress
from volnet.volumes import ArrayVolume, Name, ReadOptions, Volume, align, crop, open_volume
from volnet.volumes.labels import LabelOptions, Labels, as_labels, read_segments
from volnet.volumes.labels.fit import turned
from volnet.volumes.labels.values import among

_COVER_BLOCK, _MOST_UNCOVERED = (32, 256, 256), 2**26  # voxels of the truth to search for a label
_ORIENTED_SHAPE = (12, 160, 160)
_FEWEST_VOXELS, _FEWEST_IDS = 4096, 6
_POOR, _FAR_BETTER = 0.4, 0.5
# Sections of this shape, at so many places, show what 0 is. They are fewer if their chunks hold more voxels.
_SAMPLED_SHAPE, _PLACES, _MOST_DECODED = (1, 128, 128), 32, 2**25

log = logging.getLogger(__name__)


def open_inputs(
    given: Mapping[str, Any], reading: ReadOptions, layout: str | None, output: Name | None, stack: ExitStack
) -> dict[str, Volume]:
    """Names or arrays by their roles, the "prediction" first. Other arrays must have its shape."""
    opened: dict[str, Volume] = {}
    for role, each in given.items():
        if isinstance(each, str | PathLike):
            options = reading.secondary() if opened else reading
            opened[role] = stack.enter_context(open_volume(each, options, output=output))
        elif each is not None:
            shape = opened["prediction"].info.shape if opened else None
            array = each if np.ndim(each) == 4 else check_shape(np.asarray(each), shape, f"the {role}")
            opened[role] = ArrayVolume(array, name=f"the {role}", voxel_size=reading.voxel_size)
    return opened | {"prediction": without_colour(opened["prediction"], layout)}


def holds_affinities(volume: Volume) -> bool:
    info = volume.info
    return ((info.channels or 1) > 1 and not info.colour) or bool({"offsets", "layout"} & set(info.attrs))


def check_cover(prediction: Volume, truth: Volume, mask: Volume | None, unknown: Sequence[int]) -> None:
    """Refuse a prediction that leaves out voxels of the truth that would be scored."""
    inside, whole = align(truth, prediction)[1], truth.info.box
    if inside == whole or (mask and mask.info.shape == prediction.info.shape and not mask.info.offset):
        return
    ids, counted = as_labels(truth), mask and align(truth, mask, resample=True)[0]

    def left_out(box: Box) -> bool:
        scored = ~np.isin(ids.read(box), [0, -1, *unknown]) & (counted.read(box) if counted else True)
        scored[inside.intersect(box).relative_to(box).slices] = False
        return bool(scored.any())

    boxes = (box for box in Tiling(whole, _COVER_BLOCK) if not inside.contains(box))
    if whole.size - inside.size > _MOST_UNCOVERED or any(map(left_out, boxes)):
        raise InputError(
            f"{prediction.name} covers only {100 * inside.size / whole.size:.3g}% of {truth.name}, so the "
            "scores would leave out the rest. Predict all of it or, to score that part, give "
            f"--region-of {shlex.quote(prediction.name)}"
        )


def scored_box(prediction: Volume, truth: Volume, region: Box) -> Box:
    """The voxels of the prediction, within `region`, that the truth covers."""
    if holds_affinities(truth) and not holds_affinities(prediction):
        raise InputError(
            f"{truth.name} has {truth.info.channels or 1} channels of a prediction, and the truth "
            "is labels. Name the prediction first, or add @c=0 to the name to pick a channel of labels."
        )
    covered = align(prediction, truth)[1]
    box = covered.intersect(region)
    if box.size == 0:
        raise InputError(
            f"{truth.name} covers the voxels {covered} of {prediction.name}, and none of {region}. "
            "Choose a region that it covers."
        )
    if box != region:
        log.info("Scoring the voxels %s, which the truth covers.", box)
    return box


def truth_in(
    box: Box,
    labels: Labels,
    prediction: Volume,
    mask: Volume | None,
    options: ScoringOptions,
    progress: Progress,
) -> Truth:
    """That of a box of the prediction."""
    mask = mask and crop(align(prediction, mask, resample=True)[0], box)
    if options.zero is None and lie_on_background(
        _coded_samples(crop(labels.values, box), labels.unknown, mask)
    ):
        options = replace(options, zero="background")
    # An array that has no unknown voxel stays itself, so that a `reader` need not copy it.
    plain = isinstance(labels.volume, ArrayVolume) and not among(labels.volume.array, labels.unknown).any()
    ids = crop(labels.volume if plain else labels.ids, box)
    marked = None if plain else (crop(labels.volume, box), labels.unknown)
    return Truth(crop(prediction, box).info, ids, mask, labels.per_section, options, progress, marked)


def _coded_samples(values: Volume, unknown: Sequence[int], mask: Volume | None) -> Iterator[np.ndarray]:
    """Parts from all over the labels, with 1 for an object, 0 for none, and -1 where nothing is scored."""
    whole = values.info.box
    shape = np.minimum(whole.shape, _SAMPLED_SHAPE)
    count = np.clip(_MOST_DECODED // math.prod(values.info.chunks or shape), 4, _PLACES)
    # Multiples of these three spread evenly over a cube.
    places = (0.5 + np.arange(count)[:, None] * [0.8192, 0.6710, 0.5497]) % 1
    for start in np.unique((places * (whole.shape - shape + 1)).astype(int), axis=0):
        ids = values.read(box := Box.of(shape, triple(start)))
        codes = (ids != 0).view(np.int8)
        codes[among(ids, unknown) | ~mask.read(box) if mask else among(ids, unknown)] = -1
        yield codes


def predicted_ids(prediction: Volume, truth: Labels, options: LabelOptions) -> Volume:
    """The prediction through the gate for labels. Against a truth that one object fills, any is taken."""
    filled = all(block.min() == block.max() != 0 for _, block in truth.sample)
    options = replace(options, per_section=truth.per_section, trust_labels=options.trust_labels or filled)
    try:
        return read_segments(prediction, options, truth)
    except InputError as error:
        if prediction.info.dtype.kind != "f" or "--layout" in str(error):
            raise
        raise InputError(f"{error} For a probability map, give --layout boundary or interior.") from None


def _distance(prediction: np.ndarray, truth: np.ndarray, per_section: bool) -> float:
    """VOI over the joint entropy: 0 for equal labels, 1 for unrelated ones, and NaN for too few objects."""
    overlap = count_overlap(prediction, np.ascontiguousarray(truth), per_section=per_section).labelled()
    if overlap.voxels.sum() < _FEWEST_VOXELS or len(np.unique(overlap.truth)) < _FEWEST_IDS:
        return np.nan
    return score(overlap)["voi"] / max(surprise(overlap, overlap.section).sum(), 1e-9)


def check_orientation(prediction: Reader, truth: Truth) -> None:
    """Refuse a truth of which a sample fits poorly as it is, and far better if flipped or transposed."""
    box, apart = truth.box, truth.per_section
    shape = np.minimum(box.shape, _ORIENTED_SHAPE)
    part = Box.of(shape, triple((box.shape - shape) // 3))  # in the middle, a flip changes least
    found = prediction(part)
    if not (here := _distance(found, truth.labels.read(part), apart)) > _POOR:
        return
    for how, ids in turned(truth.labels.read, box, part):
        if _distance(found, ids, apart) < _FAR_BETTER * here:
            raise InputError(
                f"The truth looks {how} against the prediction: it fits far better that way. Check how both "
                "were saved. To score them as they are, add --trust-labels."
            )
