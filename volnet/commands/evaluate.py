"""`volnet evaluate`: score labels or affinities against true labels."""

import contextlib
from dataclasses import dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np

from volnet.affinities.layouts import LAYOUT, OFFSETS, Offsets
from volnet.errors import InputError
from volnet.files.recipe import plain
from volnet.metrics.options import ScoringOptions, ZalisOptions
from volnet.options import MASK, OVERWRITE, REGION, REGION_OF, THREADS, Options, number, option, takes, text
from volnet.progress import Progress, silent
from volnet.segmentation.options import THRESHOLDS, SegmentingOptions
from volnet.volumes import Name, ReadOptions, Volume, align, crop, resolve_region
from volnet.volumes.labels import LabelOptions, as_mask, read_labels

if TYPE_CHECKING:
    from volnet.metrics.truth import Reader, Truth

Report = dict[str, Any]


@dataclass(frozen=True)
class EvaluateOptions(Options):
    mask: Name | np.ndarray | None = MASK.field(help="Score only where this is not 0. It may be coarser.")
    labels: LabelOptions = LabelOptions()
    scoring: ScoringOptions = ScoringOptions()
    worst: int | None = option(
        None,
        "List the N worst splits and merges.  [default: 5, but none for an array without a report]",
        number(int),
        "N",
    )
    segmenting: SegmentingOptions = SegmentingOptions()
    thresholds: tuple[float, ...] = THRESHOLDS.field()
    layout: str | None = LAYOUT.field()
    offsets: Offsets | None = OFFSETS.field()
    weights: ZalisOptions = ZalisOptions()
    report: str | None = option(
        None, "Write a page with the scores, the sweep and pictures of the worst errors.", text, "FILE.html"
    )
    raw: Name | np.ndarray | None = option(None, "The image under the report's pictures.", text, "VOLUME")
    overwrite: bool = OVERWRITE.field()
    region: str | None = REGION.field()
    region_of: Name | None = REGION_OF.field()
    reading: ReadOptions = ReadOptions()
    threads: int | None = THREADS.field()

    def check(self) -> None:
        if self.raw is not None and not self.report:
            raise InputError(
                "--raw is the image for the pictures of --report. Give that too, or leave it out."
            )


@takes(EvaluateOptions)
def evaluate(
    prediction: Name | np.ndarray,
    truth: Name | np.ndarray,
    *,
    options: EvaluateOptions,
    progress: Progress = silent,
) -> Report:
    """Score `(z, y, x)` labels against true ones, as arrays or names. Returns what `--json` prints.

    Voxels where the truth or `mask` is 0 are ignored, and a predicted 0 is an id like any other.
    "voi_split" is H(prediction | truth) and "voi_merge" is H(truth | prediction), in bits.
    "adapted_rand_error" is 1 minus the F-score on pairs of distinct voxels (Arganda-Carreras et al., 2015).
    All three equal scikit-image's.

    A `(channel, z, y, x)` prediction, or one with a `layout`, is affinities. They are segmented at each of
    `thresholds` for the "sweep". The scores are those of what `segment` gives, at its default threshold or
    the nearest given, beside "edges" and "zalis".
    """
    from volnet.kernels.graph.running import using_threads
    from volnet.metrics import inputs
    from volnet.metrics.sweep import score_segments
    from volnet.metrics.truth import Truth, reader
    from volnet.metrics.worst import place_errors

    given = {"prediction": prediction, "truth": truth, "mask": options.mask, "image": options.raw}
    names = [each for each in (*given.values(), options.region_of) if isinstance(each, str | PathLike)]
    with using_threads(options.threads), contextlib.ExitStack() as stack:
        opened = inputs.open_inputs(given, options.reading, options.layout, options.weights.save_zalis, stack)
        whole, mask = opened["prediction"], as_mask(opened["mask"]) if "mask" in opened else None
        if options.report:
            from volnet.report.scores import ScorePage

            page = ScorePage(options.report, whole, opened.get("image"), options.overwrite, names)
        region = resolve_region(whole, options.region, options.region_of, options.reading)
        box = inputs.scored_box(whole, opened["truth"], region)
        if not (partial := options.region or options.region_of):
            inputs.check_cover(whole, opened["truth"], mask, options.labels.ignore_ids)
        labels = read_labels(opened["truth"], options.labels, grid=whole, box=box)
        part, inside = crop(whole, box), mask and crop(align(whole, mask, resample=True)[0], box)
        ids = crop(inputs.true_ids(labels), box)
        true = Truth(part.info, ids, inside, labels.per_section, options.scoring, progress)

        sweep: Report = {}
        if options.layout or options.offsets or inputs.holds_affinities(whole):
            segments, sweep = _sweep(part, true, options, names, stack)
        elif options.segmenting.given() or options.thresholds or options.weights.save_zalis:
            raise InputError(
                f"{whole.name} holds labels, and the options for segmenting are for affinities. "
                "Leave them out or, for a probability map, give --layout."
            )
        else:
            segments = reader(crop(inputs.predicted_ids(whole, labels, options.labels), box))
        usual = 5 if options.report or isinstance(prediction, str | PathLike) else 0
        worst = usual if options.worst is None else options.worst
        report = score_segments(segments, true, worst, options.labels.trust_labels) | sweep
        if not sweep and report["unlabelled"] == 1 and report["voi"] == 0:
            raise InputError(
                "The prediction is 0 all over the truth's one object, which would count as a perfect match. "
                "Check that it is the right volume, and that it covers the truth."
            )
        masked = mask and (mask.name if isinstance(options.mask, str | PathLike) else True)
        others = sweep.get("options", {}) | {"mask": masked, "region": partial and str(box)}
        report["options"] = _recorded(true, options.labels, others)
        place_errors(report, box, whole.info)
        if options.report:
            page.write(report, segments, true, box)
        return report


def _sweep(
    volume: Volume, truth: "Truth", options: EvaluateOptions, names: list[Name], stack: contextlib.ExitStack
) -> tuple["Reader | None", Report]:
    """What `segment` makes of affinities, and the scores and "options" that only they have."""
    from volnet.affinities.stored import layout_of, surveyed
    from volnet.jobs.job import Job
    from volnet.metrics.edges import edge_scores
    from volnet.metrics.sweep import plan_sweep, score_sweep
    from volnet.metrics.zalis import score_zalis, wants_zalis, weights_output
    from volnet.segmentation.cuts import open_cuts
    from volnet.segmentation.source import Source

    layout, scoring = layout_of(volume, options.layout, options.offsets), options.scoring
    with_zalis = wants_zalis(volume, truth, options.weights)
    output = weights_output(stack.enter_context(Job()), volume, layout, truth, options.weights, names)
    method = options.segmenting.method_for(volume, options.thresholds)
    thresholds, headline = plan_sweep(method, volume, options.thresholds)
    source = Source(volume, surveyed(volume, layout), method)
    cuts = open_cuts(source, thresholds, scoring.block, scoring.memory, scoring.scratch, truth.progress)
    sweep, segments = score_sweep(stack.enter_context(cuts), len(thresholds), headline, truth)
    report = {"method": method.name, **sweep, "edges": edge_scores(source.affinities, truth)}
    if with_zalis:
        report |= score_zalis(source.affinities(truth.box), truth, output, options.weights.zalis_form)
    shaping = {
        "layout": options.layout,
        "offsets": layout.offsets,
        "block": not method.exact and scoring.block,
    }
    return segments, report | {"options": method.values() | shaping}


def _recorded(truth: "Truth", labels: LabelOptions, others: Report) -> Report:
    """The options that shape the scores, as JSON holds them. Of all but the first two, only those in use."""
    first = {"tolerance": truth.options.tolerance, "per_section": truth.per_section}
    rest = {"voxel_size": truth.voxel_size if truth.options.tolerance else None} | labels.given() | others
    return plain(
        first | {key: value for key, value in rest.items() if value is not None and value is not False}
    )
