"""`volnet evaluate`: score labels or affinities against true labels."""

from dataclasses import dataclass
from os import PathLike

import numpy as np

from volnet.errors import InputError
from volnet.files.recipe import plain
from volnet.metrics.options import USUAL_IOU, AffinityOptions, ScoringOptions
from volnet.metrics.titles import SCORE_TITLES, Report
from volnet.options import MASK, OVERWRITE, REGION, REGION_OF, THREADS, Options, number, option, takes, text
from volnet.progress import Progress, silent
from volnet.volumes import Name, ReadOptions, crop, resolve_region
from volnet.volumes.labels import LabelOptions, as_mask, read_labels


@dataclass(frozen=True)
class EvaluateOptions(Options):
    mask: Name | np.ndarray | None = MASK.field(help="Score only where this is not 0. It may be coarser.")
    labels: LabelOptions = LabelOptions()
    scoring: ScoringOptions = ScoringOptions()
    worst: int | None = option(
        None,
        "List the N worst errors of each kind.  [default: 5, but none for an array without a report]",
        number(int),
        "N",
    )
    affinities: AffinityOptions = AffinityOptions()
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

    Voxels where `mask` is 0 are ignored. "f1", "precision", "recall", "panoptic_quality", "seg" and
    "foreground_iou" take 0 for the background on both sides, and 1 is perfect. They are the scores for
    nuclei, cells and organelles.

    The others are errors, for dense tissue. They ignore truth 0, and a predicted 0 is an id like any other.
    "voi_split" is H(prediction | truth) and "voi_merge" is H(truth | prediction), in bits.
    "adapted_rand_error" is 1 minus the F-score on pairs of distinct voxels (Arganda-Carreras et al., 2015).
    All three equal scikit-image's.

    A `(channel, z, y, x)` prediction, or one with a `layout`, is affinities. They are segmented at each of
    `thresholds` for the "sweep". The scores are those of what `segment` gives, at its default threshold or
    the nearest given, beside "edges" and "zalis".
    """
    from volnet.jobs.job import Job
    from volnet.kernels.graph.running import using_threads
    from volnet.metrics import inputs
    from volnet.metrics.segments import place_errors, score_segments
    from volnet.metrics.truth import reader

    given = {"prediction": prediction, "truth": truth, "mask": options.mask, "image": options.raw}
    names = [each for each in (*given.values(), options.region_of) if isinstance(each, str | PathLike)]
    affinities = options.affinities
    with using_threads(options.threads), Job() as job:
        opened = inputs.open_inputs(given, options.reading, affinities.layout, affinities.save_zalis, job)
        whole, mask = opened["prediction"], as_mask(opened["mask"]) if "mask" in opened else None
        if options.report:
            from volnet.report.scores import ScorePage

            page = ScorePage(options.report, whole, opened.get("image"), options.overwrite, names)
        region = resolve_region(whole, options.region, options.region_of, options.reading)
        box = inputs.scored_box(whole, opened["truth"], region)
        if not (partial := options.region or options.region_of):
            inputs.check_cover(whole, opened["truth"], mask, options.labels.ignore_ids)
        labels = read_labels(opened["truth"], options.labels, grid=whole, box=box)
        true = inputs.truth_in(box, labels, whole, mask, options.scoring, progress)

        sweep: Report = {}
        if affinities.layout or affinities.offsets or inputs.holds_affinities(whole):
            from volnet.metrics.affinities import score_affinities

            sweep, segments = score_affinities(job, crop(whole, box), true, affinities, names)
        elif affinities.segmenting.given() or affinities.thresholds or affinities.save_zalis:
            raise InputError(
                f"{whole.name} holds labels, and the options for segmenting are for affinities. "
                "Leave them out or, for a probability map, give --layout."
            )
        else:
            segments = reader(crop(inputs.predicted_ids(whole, labels, options.labels), box))
        if segments and not options.labels.trust_labels:
            inputs.check_orientation(segments, true)
        usual = 5 if options.report or isinstance(prediction, str | PathLike) else 0
        worst = usual if options.worst is None else options.worst
        report = (score_segments(segments, true, worst) if segments else dict.fromkeys(SCORE_TITLES)) | sweep
        if not sweep and report["unlabelled"] == 1 and report["voi"] == 0 and not report.get("predicted"):
            raise InputError(
                "The prediction is 0 all over the truth's one object, which would count as a perfect match. "
                "Check that it is the right volume, and that it covers the truth."
            )
        place_errors(report, box, whole.info)

        # The options that shape the scores. Of all but two, only those in use are listed.
        tolerance = options.scoring.tolerance
        masked = mask and (mask.name if isinstance(options.mask, str | PathLike) else True)
        others = {"voxel_size": true.voxel_size if tolerance else None} | options.labels.given()
        others |= {"zero": true.options.zero, "iou": true.options.iou or (true.on_background and USUAL_IOU)}
        others |= sweep.get("options", {}) | {"mask": masked, "region": partial and str(box)}
        in_use = {key: value for key, value in others.items() if value is not None and value is not False}
        report["options"] = plain({"tolerance": tolerance, "per_section": true.per_section} | in_use)
        if options.report:
            page.write(report, segments, true, box)
        return report
