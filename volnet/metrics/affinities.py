"""The scores that only affinities have: of their cuts at many thresholds, of single edges, and by ZALIS."""

import functools
import logging
from collections.abc import Iterator, Sequence

import numpy as np

from volnet.affinities.edges import Affinities, as_levels
from volnet.affinities.layouts import DEFAULT_OFFSETS, Layout
from volnet.affinities.stored import layout_of
from volnet.affinities.zalis import weigh
from volnet.errors import InputError
from volnet.files.recipe import Recipe, fingerprint
from volnet.geometry import Box
from volnet.jobs.job import Job, TemporaryJob
from volnet.jobs.sharing import Arrays
from volnet.jobs.volume_output import VolumeOutput
from volnet.machine import format_bytes
from volnet.metrics.options import AffinityOptions, ScoringOptions
from volnet.metrics.run_length import Runs
from volnet.metrics.scores import summed
from volnet.metrics.segments import score_table
from volnet.metrics.titles import Report
from volnet.metrics.tracings import Tracings
from volnet.metrics.truth import Reader, Truth
from volnet.progress import Progress, Update
from volnet.segmentation.budget import plan_block
from volnet.segmentation.cuts import cuts_of_volume
from volnet.segmentation.methods.base import Method
from volnet.segmentation.source import Source
from volnet.volumes import Name, Volume, WriteOptions, pieces

_ZALIS_CHANNELS = [f"{kind} {axis}" for kind in ("merger", "splitter") for axis in "zyx"]
_ZALIS_BYTES = 100  # what it adds to the affinities, for each voxel

log = logging.getLogger(__name__)


class Sweep:
    """The cuts of affinities at many thresholds. They can be read until the job ends."""

    def __init__(
        self, job: Job, volume: Volume, options: AffinityOptions, scoring: ScoringOptions, progress: Progress
    ) -> None:
        self.job, self.volume, self.options, self.scoring, self.progress = (
            job,
            volume,
            options,
            scoring,
            progress,
        )
        self.layout = layout_of(volume, options.layout, options.offsets)
        self.method = options.segmenting.method_for(volume, options.thresholds)
        self.thresholds, self.headline = _plan_sweep(self.method, volume, options.thresholds)

    @functools.cached_property
    def source(self) -> Source:
        return Source(self.volume, self.layout, self.method).surveyed()

    def score(self, truth: Truth | None, tracings: Tracings | None) -> tuple[Report, Reader | None]:
        """A row of scores for each threshold, and the segments at the `headline` one.

        The best has the lowest VOI, or on a background the highest panoptic quality, or without a truth the
        longest runs. Of equal ones it is the nearest to 0.5, which is the least likely to be on the edge of
        the range that works.
        """
        scoring, method = self.scoring, self.method
        job, block = self.job, scoring.block
        if not scoring.planned_for:
            job = job.enter_context(TemporaryJob(scoring.scratch, self.progress))
        elif method.exact:  # every process of the job must cut the same blocks
            (memory, workers), grain = scoring.planned_for, self.volume.info.chunks or (1, 1, 1)
            block = plan_block(self.source, block, memory, memory, grain, workers)
        rows: list[Report] = []
        fragments, segments = None, None
        for cut in cuts_of_volume(job, self.source, self.thresholds, block, scoring.memory):
            is_new, fragments = cut.fragments is not fragments, cut.fragments
            rows.append({"threshold": cut.threshold})
            if truth:
                if is_new:
                    overlap = summed(truth.overlaps(fragments.read))
                rows[-1] |= score_table(overlap if cut.ids is None else overlap.merged(cut.ids), truth)
            if tracings:
                if is_new:
                    ids = tracings.look_up(fragments.read, self.progress)
                rows[-1] |= Runs(tracings, ids if cut.ids is None else cut.ids[ids]).scores()
            if cut.threshold == self.headline:
                segments = cut.labels
            self.progress(Update("Sweeping", len(rows), len(self.thresholds), "thresholds"))
        key = "run_length_share" if not truth else "panoptic_quality" if truth.on_background else "voi"
        sign = 1 if key == "voi" else -1
        best = min(rows, key=lambda row: (round(sign * row[key], 12), abs(row["threshold"] - 0.5)))
        shaping = {"layout": self.options.layout, "offsets": self.layout.offsets}
        return {
            "method": method.name,
            "threshold": self.headline,
            "best_threshold": best["threshold"],
            "sweep": [
                row | {"best": row is best, "headline": row["threshold"] == self.headline} for row in rows
            ],
            "options": method.values() | shaping | {"block": not method.exact and scoring.block},
        }, segments


def score_affinities(
    sweep: Sweep, truth: Truth, tracings: Tracings | None, inputs: Sequence[Name]
) -> tuple[Report, Reader | None]:
    """As `Sweep.score`, with the scores of single edges and by ZALIS."""
    volume, layout, options = sweep.volume, sweep.layout, sweep.options
    with_zalis = _wants_zalis(volume, layout, truth, options)
    output = _weights_output(sweep.job, volume, layout, truth, options, inputs)
    truth.check_any()
    report, segments = sweep.score(truth, tracings)
    report["edges"] = [] if layout.has_foreground else _score_edges(sweep.source, truth)
    if with_zalis:
        report |= _score_zalis(sweep.source.affinities(truth.box), truth, output, options.zalis_form)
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
    channels = [c for c, offset in enumerate(offsets) if not (truth.per_section and offset[0])]

    def count(blocks: Iterator[tuple[int, Box]]) -> Arrays:
        histograms = np.zeros((len(offsets), 2, 256), np.int64)
        for _, block in blocks:
            around = block.grow(np.abs(offsets).max(axis=0)).intersect(truth.box)
            values, (labels, counted) = source.affinities(around).values, truth.read(around)
            for channel in channels:
                starts = block.intersect(around.shift(-step for step in offsets[channel]))
                if not starts.size:
                    continue
                near, far = (
                    box.relative_to(around).slices for box in (starts, starts.shift(offsets[channel]))
                )
                a, b, levels = labels[near], labels[far], as_levels(values[channel])[near]
                used = (a != 0) | (b != 0)
                if counted is not None:
                    used &= counted[near] & counted[far]
                histograms[channel] += [
                    np.bincount(levels[used & kind], minlength=256) for kind in (a != b, a == b)
                ]
        return {"histograms": histograms}

    histograms = functools.reduce(
        np.add, (found["histograms"] for found in truth.in_parts("Scoring edges", count))
    )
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
