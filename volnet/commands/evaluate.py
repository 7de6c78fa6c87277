"""`volnet evaluate`: score labels or affinities against true labels, or along traced skeletons."""

import functools
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from volnet.commands.evaluate_options import EvaluateOptions
from volnet.commands.evaluate_scoring import Scoring, names_of
from volnet.errors import InputError
from volnet.files.recipe import Recipe
from volnet.jobs.job import Job, TemporaryJob
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage
from volnet.metrics.titles import Report
from volnet.options import takes
from volnet.progress import Progress, silent
from volnet.volumes import Name, resolve_region
from volnet.volumes.source import file_stamps


@takes(EvaluateOptions)
def evaluate(
    prediction: Name | np.ndarray,
    truth: Name | np.ndarray | None = None,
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

    With `skeletons`, there are "run_length_nm" and "run_length_share" too, and `truth` may be left out.

    A run that leaves `out` unfinished, as a shard may, returns how far the job is, with "finished" false.
    `workers` are spawned, so a script that asks for them must do so under `if __name__ == "__main__":`.
    """
    from volnet.kernels.graph.running import using_threads
    from volnet.metrics.inputs import open_inputs
    from volnet.metrics.job import read_scores

    if truth is None:
        _require_no_truth(options)
    given = {"prediction": prediction, "truth": truth, "mask": options.mask, "image": options.raw}
    if not (options.out or options.cluster.workers):
        affinities = options.affinities
        with using_threads(options.threads), Job() as job:
            opened = open_inputs(given, options.reading, affinities.layout, affinities.save_zalis, job)
            return Scoring(opened, given, options, job, progress).scores()
    if len(names_of(given, None)) < sum(each is not None for each in given.values()):
        raise InputError("out and workers are for volumes in files. Give their names, and no arrays.")
    with TemporaryJob(options.scoring.scratch) as temporary:
        out = Path(options.out or temporary.folder / "scores.json")
        report = run_job(functools.partial(_open_job, given, out, options), options.cluster, progress)
        return read_scores(out) if report["finished"] else report


def _open_job(given: Mapping[str, Any], out: Path, options: EvaluateOptions, job: Job) -> list[Stage]:
    from volnet.kernels.graph.running import using_threads
    from volnet.metrics.inputs import open_inputs
    from volnet.metrics.job import add_scores, count_tasks, scoring_steps
    from volnet.segmentation.budget import default_memory

    opened = open_inputs(given, options.reading, options.affinities.layout, None, job.enter(ExitStack()))
    region = resolve_region(opened["prediction"], options.region, options.region_of, options.reading)
    unshaping = {"memory", "scratch", "threads", "overwrite", "out", *options.cluster.declared()}
    values = {f"--{key}": repr(value) for key, value in options.given().items() if key not in unshaping}
    if traced := options.tracing.skeletons and Path(options.tracing.skeletons):
        values["skeletons"] = file_stamps(filter(Path.is_file, [traced, *sorted(traced.rglob("*"))]))
    recipe, read = (
        Recipe("evaluate", 1, opened, {**values, "region": region}),
        names_of(given, options.region_of),
    )
    output = add_scores(job, out, recipe, [*read, *filter(None, [traced])], overwrite=options.overwrite)
    if output.finished:
        return []
    memory = job.memory(options.scoring.memory, default_memory())
    plan = job.plan(lambda: {"memory": memory, "workers": job.workers, "tasks": count_tasks(job)})
    options = replace(
        options, scoring=replace(options.scoring, planned_for=(plan["memory"], plan["workers"]))
    )
    whole = Scoring(opened, given, options, job, job.progress)
    for_blocks = replace(options, report=None, raw=None, affinities=replace(options.affinities, zalis=False))

    def score(is_kept: bool) -> Report:
        with using_threads(job.threads(options.threads)):
            return (whole if is_kept else Scoring(opened, given, for_blocks, job, job.progress)).scores()

    read_whole = [opened[role] for role in ("prediction", "truth") if role in opened]
    return scoring_steps(job, output, plan["tasks"], score, read_whole, plan["memory"])


def _require_no_truth(options: EvaluateOptions) -> None:
    if not options.tracing.skeletons:
        raise InputError("There is nothing to score against. Give the TRUTH, or --skeletons, or both.")
    if for_truth := sorted(options.given().keys() & {"tolerance", "iou", "zero", "save_zalis", "zalis_form"}):
        raise InputError(
            f"--{for_truth[0].replace('_', '-')} is for true labels. Give the TRUTH, or leave it out."
        )
