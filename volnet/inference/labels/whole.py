"""The one stage of a job whose tasks each take a whole stack, or time point, from its image to its labels."""

import functools
import logging
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from volnet.affinities.edges import interpret
from volnet.geometry import Box
from volnet.inference.labels.blocks import block_stages, plan_blocks
from volnet.inference.labels.opened import Labelling
from volnet.inference.labels.stack import Stack
from volnet.inference.plan import Plan
from volnet.jobs.executors.local import run_stage
from volnet.jobs.forecast import peak
from volnet.jobs.job import Job, TemporaryJob
from volnet.jobs.stages import Cost, Stage
from volnet.jobs.stores import InMemory
from volnet.progress import Update
from volnet.segmentation import budget
from volnet.segmentation.cuts import Cut, cuts_of_one_block, cuts_of_volume
from volnet.segmentation.dropping import only
from volnet.segmentation.source import Source
from volnet.segmentation.stages import report_count, require_numbers
from volnet.volumes import View, Volume, pieces
from volnet.volumes.time_series import frame_box

_KEPT_BYTES = 1 << 30

log = logging.getLogger(__name__)


def whole_stage(work: Labelling) -> Stage:
    info = work.stack.info

    def box(time: int) -> Box:
        return frame_box(info, time, info.box)

    def cost() -> Cost:  # the stacks of a batch are mostly alike
        return work.loaded.once(("cost", info, len(work.frames), work.memory), lambda: _cost(work))

    def label(time: int, _: None) -> None:
        _label(work, time)

    if work.is_series:
        return Stage("predict", "Predicting", len(work.frames), label, box=box, cost=cost, unit="time point")
    return Stage("predict", "Predicting", 1, label, cost=cost)


def _label(work: Labelling, time: int) -> None:
    def partway(update: Update) -> None:
        if update.task == "Predicting":
            work.job.partway(0.9 * update.done / update.total)

    if (stack := work.stack_at(time)).is_blank():
        log.info("%s is blank, and has no objects.", stack.image.name)
        for result, output in work.saved.items():
            for box in pieces(result.info):
                output.write(box, result.empty(box))
        return
    with TemporaryJob(work.job.folder, partway if work.is_series else work.job.progress) as job:
        planner = stack.planner(work.job)
        plan = planner.blocks()
        store = InMemory(stack.name, stack.kept.info) if work.fits(plan) else stack.files(plan, job)
        predictor = planner.predictor(plan, planner.scalings(plan, job.progress))
        run_stage(work.predicting(stack, predictor, store, job), job.progress)
        # Segmenting can then use the same pages. A batch of small stacks would only ask for them again.
        if planner.needs(plan) > _KEPT_BYTES and (
            release := getattr(planner.network, "release_memory", None)
        ):
            release()
        if work.labels:
            _segment(work, stack, store, time, job)


def _segment(work: Labelling, stack: Stack, predicted: Volume, time: int, job: Job) -> None:
    for cut in _cuts(work, stack.surveyed(predicted), job):
        output = work.labels[cut.threshold]
        count = len(cut.fragments.sizes) - 1 if cut.ids is None else int(cut.ids.max())
        require_numbers(output, count, cut.threshold)
        labels = stack.returned(View(predicted, stack.segmented, cut.labels))
        if dropping := work.options.dropping:
            kept = dropping.kept(labels)
            labels, count = labels.map(functools.partial(only, kept=kept)), int((kept <= count).sum())
        for box in pieces(labels.info, output.chunks):
            output.write(frame_box(stack.info, time, box), labels.read(box))
        if not work.is_series:
            report_count(output, count, cut.threshold)


def _cuts(work: Labelling, source: Source, job: Job) -> Iterator[Cut]:
    options, thresholds = work.options, list(map(float, work.labels))
    if isinstance(store := source.first, InMemory) and not options.block:  # reading it would make a copy
        assert source.layout
        affinities = interpret(store.array, source.layout, store.name)
        return cuts_of_one_block(replace(source, in_memory=affinities), thresholds)
    block = budget.plan_block(source, options.block, options.memory, work.memory, (1, 1, 1))
    return cuts_of_volume(job, source, thresholds, block, options.memory)


def _cost(work: Labelling) -> Cost:
    """That of the same work in blocks, for each time point."""
    job, plan, count = work.job, plan_blocks(work), len(work.frames)
    costs = [stage.cost() for stage in block_stages(work, plan)]
    seconds = count * (job.seconds_to_plan + sum(each.seconds for each in costs))
    job.seconds_to_plan, memory = 0, max(each.memory for each in costs)
    if work.fits(Plan.from_json(plan["blocks"])):
        return Cost(seconds, memory + work.stack.kept.info.nbytes)
    disk, files = np.multiply(peak(costs), min(job.workers, count))
    return Cost(seconds, memory, disk, files)
