"""The job of `volnet predict`, which takes one of two forms.

    whole       a task for each time point goes all the way, in memory if it can
    in blocks   the stage of `infer` and then those of `segment`, with the prediction in the job's folder

A stack goes in blocks if it does not fit in memory, takes long, is shared among processes, or if
its fragments are given or kept.
"""

import logging
from typing import Any

from volnet.inference.labels.blocks import block_stages, plan_blocks
from volnet.inference.labels.opened import Labelling
from volnet.inference.labels.whole import whole_stage
from volnet.inference.plan import block_work
from volnet.jobs.stages import Stage
from volnet.kernels.graph.running import using_threads
from volnet.segmentation.compiling import compiling_ahead

_MOST_WORK_TO_LOSE = 2e13  # multiplications: a few minutes on two cores

log = logging.getLogger(__name__)


def stages_of(work: Labelling) -> list[Stage]:
    work.job.enter(using_threads(work.options.runtime.threads))
    plan = work.job.plan(lambda: _plan(work))
    if work.stack.resampling:
        work.stack.resampling.announce()
    if levels := ", ".join(f"{threshold:g}" for threshold in work.labels if threshold != "fragments"):
        log.info("Segmenting by %s at threshold %s.", work.stack.method.name, levels)
    if plan:
        return block_stages(work, plan)
    if work.segments and work.stack.method.merges and not work.job.dry_run:
        work.job.enter(compiling_ahead())
    return [whole_stage(work)]


def _plan(work: Labelling) -> dict[str, Any]:
    """That of the blocks, or nothing for a job that goes whole."""
    job, planner = work.job, work.planner
    if work.is_series:
        planner.blocks()  # to refuse now what does not fit
        return {}
    if work.options.about_fragments:
        return plan_blocks(work)
    if not (job.parallel or job.cluster.stage):
        plan = planner.blocks()
        passes = len(plan.tiling) * len(planner.layout.turns)
        is_resumable = len(plan.tiling) > 1 and (
            work.options.block or passes * block_work(planner.layout.graph, plan.patch) > _MOST_WORK_TO_LOSE
        )
        if work.fits(plan) and not is_resumable:
            return {}
    return {} if not job.dry_run and work.stack.is_blank() else plan_blocks(work)
