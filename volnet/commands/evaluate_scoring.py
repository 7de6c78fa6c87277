"""The course of one scoring, from open volumes to the report."""

from collections.abc import Mapping
from os import PathLike
from typing import TYPE_CHECKING, Any

from volnet.commands.evaluate_options import EvaluateOptions
from volnet.errors import InputError
from volnet.files.recipe import plain
from volnet.geometry import Box, Spacing
from volnet.jobs.job import Job
from volnet.metrics.options import USUAL_IOU, USUAL_WORST
from volnet.metrics.titles import SCORE_TITLES, Report
from volnet.progress import Progress
from volnet.volumes import Name, Volume, align, crop, resolve_region
from volnet.volumes.labels import as_mask, read_labels

if TYPE_CHECKING:
    from volnet.metrics.affinities import Sweep
    from volnet.metrics.tracings import Tracings
    from volnet.metrics.truth import Reader


def names_of(given: Mapping[str, Any], region_of: Name | None) -> list[Name]:
    return [each for each in (*given.values(), region_of) if isinstance(each, str | PathLike)]


class Scoring:
    """`opened` has the volumes by their roles, and `given` their names or arrays."""

    def __init__(
        self,
        opened: dict[str, Volume],
        given: Mapping[str, Any],
        options: EvaluateOptions,
        job: Job,
        progress: Progress,
    ) -> None:
        names = names_of(given, options.region_of)
        self.is_named = isinstance(given["prediction"], str | PathLike)
        self.opened, self.names, self.options, self.job, self.progress = opened, names, options, job, progress
        self.whole, self.mask = opened["prediction"], as_mask(opened["mask"]) if "mask" in opened else None
        if options.report:
            from volnet.report.scores import ScorePage

            self.page = ScorePage(options.report, self.whole, opened.get("image"), options.overwrite, names)
        self.region = resolve_region(self.whole, options.region, options.region_of, options.reading)
        self.is_part = bool(options.region or options.region_of)

    def scores(self) -> Report:
        if "truth" not in self.opened:
            return self.by_skeletons()
        usual = USUAL_WORST if self.options.report or self.is_named else 0
        return self.by_truth(usual if self.options.worst is None else self.options.worst)

    def by_truth(self, worst: int) -> Report:
        from volnet.metrics import inputs
        from volnet.metrics.segments import place_errors, score_segments
        from volnet.metrics.truth import reader

        whole, options, stored = self.whole, self.options, self.opened["truth"]
        box = inputs.scored_box(whole, stored, self.region)
        if not self.is_part:
            inputs.check_cover(whole, stored, self.mask, options.labels.ignore_ids)
        labels = read_labels(stored, options.labels, grid=whole, box=box)
        true = inputs.truth_in(box, labels, whole, self.mask, options.scoring, self.progress)

        swept: Report = {}
        if sweep := self._sweep(box):
            from volnet.metrics.affinities import score_affinities

            tracings = self._tracings(box, true.voxel_size)
            swept, segments = score_affinities(sweep, true, tracings, self.names)
            traced = segments
        else:  # skeletons may reach where the truth does not
            tracings = self._tracings(self.region, true.voxel_size)
            ids = inputs.predicted_ids(whole, labels, options.labels)
            segments, traced = reader(crop(ids, box)), reader(crop(ids, self.region))
        if segments and not options.labels.trust_labels:
            inputs.check_orientation(segments, true)
        report = (score_segments(segments, true, worst) if segments else dict.fromkeys(SCORE_TITLES)) | swept
        if not swept and report["unlabelled"] == 1 and report["voi"] == 0 and not report.get("predicted"):
            raise InputError(
                "The prediction is 0 all over the truth's one object, which would count as a perfect match. "
                "Check that it is the right volume, and that it covers the truth."
            )
        place_errors(report, box, whole.info)
        report |= self._along(tracings, traced)

        tolerance, scoring = options.scoring.tolerance, true.options
        others: Report = {"voxel_size": true.voxel_size if tolerance else None} | options.labels.given()
        others |= {"zero": scoring.zero, "iou": scoring.iou or (true.on_background and USUAL_IOU)}
        shaping = self._in_use(others | swept.get("options", {}), box)
        report["options"] = plain({"tolerance": tolerance, "per_section": true.per_section}) | shaping
        if options.report:
            self.page.write(report, segments, true, box, self.page.traced(tracings, traced, options.worst))
        return report

    def by_skeletons(self) -> Report:
        from volnet.metrics.truth import reader
        from volnet.objects.source import read_objects

        options, box = self.options, self.region
        tracings = self._tracings(box, self.whole.info.voxel_size)
        if sweep := self._sweep(box):
            swept, segments = sweep.score(None, tracings)
        else:
            swept, segments = {}, reader(crop(read_objects(self.whole, options.labels), box))
        shaping = self._in_use(options.labels.given() | swept.pop("options", {}), box)
        report = self._along(tracings, segments) | swept | {"options": shaping}
        if options.report:
            self.page.write_run_lengths(report, box, self.page.traced(tracings, segments, options.worst))
        return report

    def _sweep(self, box: Box) -> "Sweep | None":
        """None for a prediction of labels."""
        from volnet.metrics.inputs import holds_affinities

        options = self.options.affinities
        if options.layout or options.offsets or holds_affinities(self.whole):
            from volnet.metrics.affinities import Sweep

            return Sweep(self.job, crop(self.whole, box), options, self.options.scoring, self.progress)
        if options.segmenting.given() or options.thresholds or options.save_zalis:
            raise InputError(
                f"{self.whole.name} holds labels, and the options for segmenting are for affinities. "
                "Leave them out or, for a probability map, give --layout."
            )
        return None

    def _tracings(self, box: Box, voxel_size: Spacing | None) -> "Tracings | None":
        if not self.options.tracing.skeletons:
            return None
        from volnet.metrics.tracings import read_tracings

        mask = self.mask and align(self.whole, self.mask, resample=True)[0]
        is_part = self.is_part or box != self.region
        return read_tracings(self.options.tracing, self.whole, voxel_size, box, mask, is_part=is_part)

    def _along(self, tracings: "Tracings | None", segments: "Reader | None") -> Report:
        if not (tracings and segments):
            return dict.fromkeys(("run_length_nm", "run_length_share") if tracings else ())
        from volnet.metrics.run_length import Runs

        runs = Runs(tracings, tracings.look_up(segments, self.progress))
        return runs.scores() | runs.errors(self.options.worst)

    def _in_use(self, shaping: Report, box: Box) -> Report:
        """The options that shape the scores, less those that are not set."""
        masked = self.mask and (self.mask.name if isinstance(self.options.mask, str | PathLike) else True)
        shaping |= {"mask": masked, "region": self.is_part and str(box)} | self.options.tracing.given()
        return plain(
            {key: value for key, value in shaping.items() if value is not None and value is not False}
        )
