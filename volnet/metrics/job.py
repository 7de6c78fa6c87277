"""Score the volumes in two files."""

import contextlib
import logging
import math
import shlex
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from volnet.affinities.stored import layout_of, settled, survey, without_colour
from volnet.errors import InputError
from volnet.geometry import Box, Triple
from volnet.jobs.tiling import Tiling
from volnet.kernels.graph.running import using_threads
from volnet.machine import format_bytes
from volnet.metrics.evaluate import (
    Report,
    plan_sweep,
    predicted_ids,
    recorded,
    score_affinities,
    score_labels,
    score_zalis,
)
from volnet.metrics.scoring import Scoring, Truth
from volnet.progress import Progress, silent
from volnet.segmentation.blockwise import stored_cuts
from volnet.segmentation.budget import Room, default_memory, fit_block
from volnet.segmentation.settings import Settings
from volnet.segmentation.source import Source
from volnet.volumes import (
    AS_STATED,
    Name,
    Output,
    ReadOptions,
    View,
    Volume,
    VolumeInfo,
    WriteOptions,
    align,
    crop,
    fingerprint,
    open_output,
    open_volume,
    pieces,
    resolve_region,
)
from volnet.volumes.labels import LabelOptions, as_labels, as_mask, read_labels

log = logging.getLogger(__name__)

_ZALIS_CHANNELS = [f"{kind} {axis}" for kind in ("merger", "splitter") for axis in "zyx"]
_SCORING_BYTES, _ZALIS_BYTES = 32, 100  # what each adds for a voxel
_COVER_BLOCK, _MOST_UNCOVERED = (32, 256, 256), 2**26  # voxels of the truth to search for a label


def _holds_affinities(info: VolumeInfo) -> bool:
    return ((info.channels or 1) > 1 and not info.colour) or bool({"offsets", "layout"} & set(info.attrs))


def _check_cover(prediction: Volume, truth: Volume, mask: Volume | None, unknown: Sequence[int]) -> None:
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


def _scored_box(prediction: Volume, truth: Volume, covered: Box, region: Box) -> Box:
    box = covered.intersect(region)
    if box.size == 0:
        raise InputError(
            f"{truth.name} covers the voxels {covered} of {prediction.name}, and none of {region}. "
            "Choose a region that it covers."
        )
    if box != region:
        log.info("Scoring the voxels %s, which the truth covers.", box)
    return box


def _place_errors(report: Report, box: Box, info: VolumeInfo) -> None:
    """Count positions from the prediction's first voxel, and give them in nm too where that is known."""
    for error in (*report.get("worst_splits", ()), *report.get("worst_merges", ())):
        at = np.add(error["position"], box.start)
        error["position"] = at.tolist()
        error["position_nm"] = info.voxel_size and (at * info.voxel_size + (info.offset or 0)).tolist()


def _scoring_block(inputs: Sequence[Volume], scoring: Scoring, memory: int | None) -> Triple:
    info = inputs[0].info
    each = 2 * sum(volume.info.voxel_bytes for volume in inputs) + _SCORING_BYTES

    def needs(block: Triple) -> int:
        held = math.prod(np.minimum(Box.of(block).grow(scoring.context).shape, info.shape).tolist()) * each
        return held + min(2 * held, 160 << 20)  # the rest is for the table, and for the pieces of a mask

    return fit_block(
        info.shape, info.chunks or (1, *info.shape[1:]), scoring.context, needs, memory or default_memory()
    )


def _wants_zalis(first: Volume, asked: bool | None, memory: int | None) -> bool:
    """Whether to find the ZALIS errors, which need the whole volume at once. Unasked, they must fit."""
    needed = first.info.nbytes + first.info.box.size * _ZALIS_BYTES
    room = Room(memory, "Or take a part with --region.")
    if asked:
        room.require(needed, f"ZALIS errors of {first.name}")
    elif asked is None and not room.holds(needed):
        log.info("Leaving out the ZALIS errors, which would take %s of memory.", format_bytes(needed))
    return asked is not False and room.holds(needed)


def _zalis_output(
    name: Name, inputs: Sequence[Volume], mark: str, overwrite: bool, protected: Sequence[Name | None]
) -> contextlib.AbstractContextManager[Output]:
    info = inputs[0].info.replace(
        dtype=np.int64, channels=6, attrs={"channels": _ZALIS_CHANNELS}, colour=False
    )
    return open_output(
        name,
        info,
        fingerprint=mark,
        inputs=inputs,
        options=WriteOptions(overwrite=overwrite),
        protected=protected,
    )


def _zalis(source: Source, truth: Truth, output: Output | None, saved_form: str) -> Report:
    report: Report = {}
    for form, errors, weights in score_zalis(source.affinities(source.box), truth):
        report.setdefault("zalis", {})[form] = errors
        if output and not output.finished and form == saved_form:
            for part in pieces(output.info, output.chunks):
                output.write(
                    part, np.concatenate([weights.merger[:, *part.slices], weights.splitter[:, *part.slices]])
                )
            output.commit()
    if output and not output.finished:
        raise InputError(f"{source.first.name} links no neighbouring voxels, so it has no ZALIS weights.")
    return report


def evaluate_files(
    prediction: Name,
    truth: Name,
    *,
    mask: Name | None = None,
    foreground: Sequence[int] = (),
    ignore_ids: Sequence[int] = (),
    per_section: bool = False,
    trust_labels: bool = False,
    tolerance: float = 0.0,
    worst: int = 0,
    method: str | None = None,
    thresholds: Sequence[float] = (),
    layout: str | None = None,
    offsets: Any = None,
    zalis: bool | None = None,
    save_zalis: Name | None = None,
    zalis_form: str = "plain",
    overwrite: bool = False,
    raw: Name | None = None,
    region: str | Box | None = None,
    region_of: Name | None = None,
    block: Triple | None = None,
    memory: int | None = None,
    scratch: Path | None = None,
    read_options: ReadOptions = AS_STATED,
    threads: int | None = None,
    progress: Progress = silent,
    inspect: Callable[[Report, Volume, Volume, Volume, Box], None] | None = None,
    **choices: Any,
) -> Report:
    """What `volnet evaluate` reports. `choices` are fields of `Settings`, for segmenting affinities.

    `inspect` is called last, with the report, the whole prediction, the scored labels, the truth and the box
    of the prediction that those two cover. `raw` is an image that it reads.
    """
    if save_zalis and zalis is False:
        raise InputError("--save-zalis needs the ZALIS weights that --no-zalis skips. Leave one out.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(using_threads(threads))
        whole = without_colour(
            stack.enter_context(open_volume(prediction, read_options, output=save_zalis)), layout
        )
        others = read_options.secondary()
        labelled = stack.enter_context(open_volume(truth, others, output=save_zalis))
        if _holds_affinities(labelled.info) and not _holds_affinities(whole.info):
            raise InputError(
                f"{labelled.name} has {labelled.info.channels or 1} channels of a prediction, and the truth "
                "is labels. Name the prediction first, or add @c=0 to the name to pick a channel of labels."
            )
        covered = align(whole, labelled)[1]
        box = _scored_box(whole, labelled, covered, resolve_region(whole, region, region_of, read_options))
        meaning = LabelOptions(tuple(foreground), tuple(ignore_ids), per_section, trust_labels)
        opened = as_mask(stack.enter_context(open_volume(mask, others, output=save_zalis))) if mask else None
        if region is None and region_of is None:
            _check_cover(whole, labelled, opened, meaning.ignore_ids)
        labels = read_labels(labelled, meaning, grid=whole, box=box)
        inputs = [crop(whole, box), crop(labels.ids, box)]
        if opened:
            inputs.append(crop(align(whole, opened, resample=True)[0], box))
        first = inputs[0]
        size = whole.info.voxel_size or labelled.info.voxel_size
        scoring = Scoring(labels.per_section, tolerance, size, worst, trust_labels)
        tiling = Tiling(first.info.box, block or _scoring_block(inputs, scoring, memory))
        true = Truth(inputs[1].read, inputs[2].read if mask else None, tiling, scoring, progress, memory)
        shaping: Report = {
            "mask": opened and opened.name,
            "region": str(box) if region or region_of else None,
        }
        settings = None

        if layout or offsets or _holds_affinities(whole.info):
            reading = layout_of(first, layout, offsets)
            wanted = _wants_zalis(first, True if save_zalis else zalis, memory)
            output = None
            if save_zalis:
                mark = fingerprint("zalis", reading.offsets, reading.inverted, zalis_form, labels.per_section)
                output = stack.enter_context(
                    _zalis_output(save_zalis, inputs, mark, overwrite, [raw, region_of])
                )
            settings, levels, headline = plan_sweep(
                whole.info.attrs, whole.name, whole.info.voxel_size, thresholds, method=method, **choices
            )
            source = Source(first, settled(reading, survey(first, reading)), settings)
            made = stack.enter_context(stored_cuts(source, levels, block, memory, scratch, progress))
            report, cut = score_affinities(source.affinities, made, settings, levels, headline, true)
            shaping |= {"layout": layout, "offsets": reading.offsets}
            shaping["block"] = block if settings.method == "mutex" else None
            if wanted:
                report |= _zalis(source, true, output, zalis_form)
            info = VolumeInfo(box.shape, np.dtype(np.uint64), voxel_size=first.info.voxel_size)
            segments: Volume = View(first, info, cut.labels)
        elif method or thresholds or save_zalis or Settings(**choices) != Settings():
            raise InputError(
                f"{whole.name} holds labels, and the options for segmenting are for affinities. "
                "Leave them out or, for a probability map, give --layout."
            )
        else:
            segments = crop(predicted_ids(whole, labels, meaning), box)
            report = score_labels(segments.read, true)
        report["options"] = recorded(scoring, meaning, settings, **shaping)
        _place_errors(report, box, whole.info)
        if inspect:
            inspect(report, whole, segments, inputs[1], box)
        return report
