"""Score the volumes in two files."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from volnet.affinities.stored import check_fits, layout_of, read_affinities, without_colour
from volnet.errors import InputError
from volnet.geometry import Box
from volnet.kernels.graph.running import using_threads
from volnet.metrics.evaluate import Report, score_affinities, score_labels, score_zalis
from volnet.metrics.scoring import Scoring
from volnet.progress import Progress, silent
from volnet.segmentation.settings import Settings, stated_method
from volnet.volumes import (
    AS_STATED,
    Name,
    ReadOptions,
    Volume,
    VolumeInfo,
    WriteOptions,
    align,
    as_labels,
    as_mask,
    crop,
    fingerprint,
    open_output,
    open_volume,
    pieces,
    resolve_region,
)

log = logging.getLogger(__name__)

ZALIS_CHANNELS = [f"{kind} {axis}" for kind in ("merger", "splitter") for axis in "zyx"]
# The least memory that scoring adds for each voxel of labels, of affinities, and of affinities with ZALIS.
_LABELS_BYTES, _SWEEP_BYTES, _ZALIS_BYTES = 1, 10, 100


def _holds_affinities(info: VolumeInfo) -> bool:
    return ((info.channels or 1) > 1 and not info.colour) or bool({"offsets", "layout"} & set(info.attrs))


def _scored_box(prediction: Volume, truth: Volume, covered: Box, region: Box) -> Box:
    box = covered.intersect(region)
    if box.size == 0:
        raise InputError(
            f"{truth.name} covers the voxels {covered} of {prediction.name}, and none of {region}. "
            "Choose a region that it covers."
        )
    if covered.size < truth.info.box.size:
        share = 100 * covered.size / truth.info.box.size
        log.warning("%s covers %.3g%% of %s. Only that part is scored.", prediction.name, share, truth.name)
    elif box != region:
        log.info("Scoring the voxels %s, which the truth covers.", box)
    return box


def _place_errors(report: Report, box: Box, info: VolumeInfo) -> Report:
    """Count positions from the prediction's first voxel, and give them in nm too where that is known."""
    for error in (*report.get("worst_splits", ()), *report.get("worst_merges", ())):
        at = np.add(error["position"], box.start)
        error["position"] = at.tolist()
        error["position_nm"] = info.voxel_size and (at * info.voxel_size + (info.offset or 0)).tolist()
    return report


def evaluate_files(
    prediction: Name,
    truth: Name,
    *,
    mask: Name | None = None,
    per_section: bool = False,
    tolerance: float = 0.0,
    worst: int = 0,
    method: str | None = None,
    thresholds: Sequence[float] = (),
    layout: str | None = None,
    offsets: Any = None,
    zalis: bool = True,
    save_zalis: Name | None = None,
    zalis_form: str = "plain",
    overwrite: bool = False,
    region: str | Box | None = None,
    region_of: Name | None = None,
    read_options: ReadOptions = AS_STATED,
    threads: int | None = None,
    progress: Progress = silent,
    **choices: Any,
) -> Report:
    """What `volnet evaluate` reports. `choices` are fields of `Settings`, for segmenting affinities."""
    if save_zalis and not zalis:
        raise InputError("--save-zalis needs the ZALIS weights that --no-zalis skips. Leave one out.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(using_threads(threads))
        whole = without_colour(
            stack.enter_context(open_volume(prediction, read_options, output=save_zalis)), layout
        )
        others = read_options.secondary()
        labelled = as_labels(stack.enter_context(open_volume(truth, others, output=save_zalis)))
        aligned, covered = align(whole, labelled)
        box = _scored_box(whole, labelled, covered, resolve_region(whole, region, region_of, read_options))
        inputs = [crop(whole, box), crop(aligned, box)]
        if mask:
            opened = as_mask(stack.enter_context(open_volume(mask, others, output=save_zalis)))
            inputs.append(crop(align(whole, opened, resample=True)[0], box))
        first, true = inputs[:2]
        scoring = Scoring(per_section, tolerance, whole.info.voxel_size or labelled.info.voxel_size, worst)
        settings = Settings(
            method or stated_method(whole.info.attrs, whole.name), whole.info.voxel_size, **choices
        )

        if not (layout or offsets or _holds_affinities(whole.info)):
            if (
                method
                or thresholds
                or save_zalis
                or settings != Settings(settings.method, settings.voxel_size)
            ):
                raise InputError(
                    f"{whole.name} holds labels, and the options for segmenting are for affinities. "
                    "Leave them out or, for a probability map, give --layout."
                )
            check_fits(first, _LABELS_BYTES)
            report = score_labels(
                as_labels(first).read(), true.read(), inputs[2].read() if mask else None, scoring
            )
            return _place_errors(report, box, whole.info)

        reading = layout_of(first, layout, offsets)
        check_fits(first, _ZALIS_BYTES if zalis else _SWEEP_BYTES, " or skip ZALIS with --no-zalis" * zalis)
        output = None
        if save_zalis:
            info = first.info.replace(
                dtype=np.int64, channels=6, attrs={"channels": ZALIS_CHANNELS}, colour=False
            )
            mark = fingerprint("zalis", reading.offsets, reading.inverted, zalis_form, per_section)
            options = WriteOptions(overwrite=overwrite)
            output = stack.enter_context(
                open_output(save_zalis, info, fingerprint=mark, inputs=inputs, options=options)
            )
        data = read_affinities(first, reading), true.read(), inputs[2].read() if mask else None
        report = score_affinities(*data, scoring, settings, thresholds, progress)
        for form, errors, weights in score_zalis(*data, scoring) if zalis else ():
            report.setdefault("zalis", {})[form] = errors
            if output and not output.finished and form == zalis_form:
                for part in pieces(output.info, output.chunks):
                    counts = weights.merger[:, *part.slices], weights.splitter[:, *part.slices]
                    output.write(part, np.concatenate(counts))
                output.commit()
        if output and not output.finished:
            raise InputError(f"{whole.name} links no neighbouring voxels, so it has no ZALIS weights.")
        return _place_errors(report, box, whole.info)
