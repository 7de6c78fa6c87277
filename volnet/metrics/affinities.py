"""The scores that only affinities have: of their cuts at many thresholds, of single edges, and by ZALIS."""

import logging
from collections.abc import Iterable, Sequence

import numpy as np

from volnet.affinities.edges import Affinities, as_levels
from volnet.affinities.layouts import DEFAULT_OFFSETS, Layout
from volnet.affinities.stored import layout_of
from volnet.affinities.zalis import weigh
from volnet.errors import InputError
from volnet.files.recipe import Recipe, fingerprint
from volnet.geometry import Box
from volnet.jobs.job import Job, TemporaryJob
from volnet.jobs.volume_output import VolumeOutput
from volnet.machine import format_bytes
from volnet.metrics.options import AffinityOptions
from volnet.metrics.scores import summed
from volnet.metrics.segments import score_table
from volnet.metrics.titles import Report
from volnet.metrics.truth import Reader, Truth
from volnet.progress import Update
from volnet.segmentation.cuts import Cut, cuts_of_volume
from volnet.segmentation.methods.base import Method
from volnet.segmentation.source import Source
from volnet.volumes import Name, Volume, WriteOptions, pieces

_ZALIS_CHANNELS = [f"{kind} {axis}" for kind in ("merger", "splitter") for axis in "zyx"]
_ZALIS_BYTES = 100  # what it adds to the affinities, for each voxel

log = logging.getLogger(__name__)


def score_affinities(
    job: Job, volume: Volume, truth: Truth, options: AffinityOptions, inputs: Sequence[Name]
) -> tuple[Report, Reader | None]:
    """Their scores and "options", and what `segment` makes of them, which can be read until the job ends."""
    layout, scoring = layout_of(volume, options.layout, options.offsets), truth.options
    with_zalis = _wants_zalis(volume, layout, truth, options)
    output = _weights_output(job, volume, layout, truth, options, inputs)
    method = options.segmenting.method_for(volume, options.thresholds)
    thresholds, headline = _plan_sweep(method, volume, options.thresholds)
    source = Source(volume, layout, method).surveyed()
    temporary = job.enter_context(TemporaryJob(scoring.scratch, truth.progress))
    cuts = cuts_of_volume(temporary, source, thresholds, scoring.block, scoring.memory)
    sweep, segments = _score_sweep(cuts, len(thresholds), headline, truth)
    report = {
        "method": method.name,
        **sweep,
        "edges": [] if layout.has_foreground else _score_edges(source, truth),
    }
    if with_zalis:
        report |= _score_zalis(source.affinities(truth.box), truth, output, options.zalis_form)
    shaping = {"layout": options.layout, "offsets": layout.offsets}
    report["options"] = method.values() | shaping | {"block": not method.exact and scoring.block}
    return report, segments


def _plan_sweep(method: Method, volume: Volume, given: Sequence[float]) -> tuple[list[float], float | None]:
    """The thresholds to try, rising, and the one whose scores head the report.

    The truth has no say in that one. It is `segment`'s, or the nearest to it of those given. It is None where
    `segment` would ask for one.
    """
    usual = method.usual_threshold(volume)
    if not given and usual is None:
        return sorted(method.sweep), None
    wanted = method.threshold if usual is None else usual
    thresholds = sorted(given or {*method.sweep, wanted})
    return thresholds, min(thresholds, key=lambda threshold: abs(threshold - wanted))


def _score_sweep(
    cuts: Iterable[Cut], count: int, headline: float | None, truth: Truth
) -> tuple[Report, Reader | None]:
    """A row of scores for each of `count` cuts, and the segments at the `headline` threshold.

    The best has the lowest VOI or, on a background, the highest panoptic quality. Of equal ones it is the
    nearest to 0.5, which is the least likely to be on the edge of the range that works.
    """
    truth.check_any()
    rows: list[Report] = []
    fragments, segments = None, None
    for cut in cuts:
        if cut.fragments is not fragments:
            fragments = cut.fragments
            overlap = summed(truth.overlaps(fragments.read))
        scores = score_table(overlap if cut.ids is None else overlap.merged(cut.ids), truth)
        rows.append({"threshold": cut.threshold, **scores})
        if cut.threshold == headline:
            segments = cut.labels
        truth.progress(Update("Sweeping", len(rows), count, "thresholds"))
    key, sign = ("panoptic_quality", -1) if truth.on_background else ("voi", 1)
    best = min(rows, key=lambda row: (round(sign * row[key], 12), abs(row["threshold"] - 0.5)))
    sweep = [row | {"best": row is best, "headline": row["threshold"] == headline} for row in rows]
    return {"threshold": headline, "best_threshold": best["threshold"], "sweep": sweep}, segments


def _ratio(part: float, whole: float) -> float | None:
    return float(part / whole) if whole else None


def _classify(apart: np.ndarray, together: np.ndarray) -> Report:
    """Scores from the histograms of levels on true boundaries and on true joins. 0.5 lies at level 127.5."""
    found, missed = apart[:128].sum(), apart[128:].sum()
    false, kept = together[:128].sum(), together[128:].sum()
    edges = int(found + missed + false + kept)
    ranked = (together * (np.cumsum(apart) - apart / 2)).sum()
    return {
        "edges": edges,
        "accuracy": _ratio(found + kept, edges),
        "boundary_precision": _ratio(found, found + false),
        "boundary_recall": _ratio(found, found + missed),
        "boundary_f1": _ratio(2 * found, 2 * found + missed + false),
        "auc": _ratio(ranked, float(found + missed) * float(false + kept)),
    }


def _score_edges(source: Source, truth: Truth) -> list[Report]:
    """For each channel, the scores of the edges that join two voxels that count, not both of label 0."""
    offsets = source.affinities(Box.of((1, 1, 1))).offsets
    histograms = np.zeros((len(offsets), 2, 256), np.int64)
    channels = [c for c, offset in enumerate(offsets) if not (truth.per_section and offset[0])]
    for block in truth.blocks("Scoring edges"):
        around = block.grow(np.abs(offsets).max(axis=0)).intersect(truth.box)
        values, (labels, counted) = source.affinities(around).values, truth.read(around)
        for channel in channels:
            starts = block.intersect(around.shift(-step for step in offsets[channel]))
            if not starts.size:
                continue
            near, far = (box.relative_to(around).slices for box in (starts, starts.shift(offsets[channel])))
            a, b, levels = labels[near], labels[far], as_levels(values[channel])[near]
            used = (a != 0) | (b != 0)
            if counted is not None:
                used &= counted[near] & counted[far]
            histograms[channel] += [
                np.bincount(levels[used & kind], minlength=256) for kind in (a != b, a == b)
            ]
    return [{"offset": list(offsets[channel]), **_classify(*histograms[channel])} for channel in channels]


def _wants_zalis(volume: Volume, layout: Layout, truth: Truth, options: AffinityOptions) -> bool:
    """Whether to find the ZALIS errors, which need the whole volume at once. Unasked, they must fit."""
    if layout.has_foreground:
        if options.zalis or options.save_zalis:
            raise InputError(
                f"{volume.name} holds a foreground and a depth, and ZALIS is for affinities. "
                "Leave out --zalis and --save-zalis."
            )
        return False
    needed = volume.info.nbytes + truth.box.size * _ZALIS_BYTES
    if options.zalis or options.save_zalis:
        truth.limit.require(needed, f"ZALIS errors of {volume.name}")
    elif options.zalis is None and not truth.limit.holds(needed):
        log.info("Leaving out the ZALIS errors, which would take %s of memory.", format_bytes(needed))
    return options.zalis is not False and truth.limit.holds(needed)


def _weights_output(
    job: Job, volume: Volume, layout: Layout, truth: Truth, options: AffinityOptions, inputs: Sequence[Name]
) -> VolumeOutput | None:
    if not options.save_zalis:
        return None
    values = {"--offsets": layout.offsets, "--layout": layout.inverted, "--zalis-form": options.zalis_form}
    values["--per-section"] = truth.per_section
    volumes = {"affinities": volume, "truth": truth.labels, "mask": truth.mask}
    recipe = Recipe("evaluate", 1, volumes, values, version_1=fingerprint("zalis", *values.values()))
    info = volume.info.replace(dtype=np.int64, channels=6, attrs={"channels": _ZALIS_CHANNELS}, colour=False)
    writing = WriteOptions(overwrite=options.overwrite)
    return job.output(options.save_zalis, info, recipe=recipe, options=writing, protected=inputs)


def _score_zalis(affinities: Affinities, truth: Truth, output: VolumeOutput | None, saved: str) -> Report:
    """For each form of ZALIS, its error with the counts of pairs. `output` gets the weights of `saved`."""
    if not affinities.axes().any():
        if output:
            raise InputError("The affinities link no neighbouring voxels, so they have no ZALIS weights.")
        return {}
    labels, mask = truth.labels.read(), truth.mask.read() if truth.mask else None
    sizes = np.count_nonzero(labels if mask is None else labels * mask, axis=(1, 2)).tolist()
    if truth.per_section:  # without the edges along z, no path and no counted pair leaves its section
        affinities = Affinities(affinities.nearest()[1:], DEFAULT_OFFSETS[1:])
    pairs = sum(size * (size - 1) // 2 for size in (sizes if truth.per_section else [sum(sizes)]))
    errors = {}
    for form in ("plain", "constrained"):
        found = weigh(affinities, labels, constrained=form == "constrained", mask=mask)
        counts = {"tp": found.tp, "tn": found.tn, "fp": found.fp, "fn": found.fn}
        errors[form] = {"rand_error": (found.fp + found.fn) / max(pairs, 1), **counts}
        if output and not output.finished and form == saved:
            for part in pieces(output.info, output.chunks):
                weights = [each[:, *part.slices] for each in (found.merger, found.splitter)]
                output.write(part, np.concatenate(weights))
            output.commit()
    return {"zalis": errors}
