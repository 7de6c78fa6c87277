"""Run a job's stages: in this process, on Dask's workers, or as one shard of several."""

import contextlib
import logging
from collections.abc import Sequence
from typing import Any

from volnet.errors import InputError, did_you_mean, import_extra
from volnet.jobs.cluster import ALONE, PLAN, Cluster
from volnet.jobs.dry_run import DryRun
from volnet.jobs.executors.local import run_tasks
from volnet.jobs.executors.shard import ShardJob
from volnet.jobs.job import Job, Opener
from volnet.jobs.recorder import Recorder
from volnet.jobs.stages import Stage
from volnet.progress import Progress, silent

log = logging.getLogger(__name__)


def run_job(opener: Opener, cluster: Cluster = ALONE, progress: Progress = silent) -> dict[str, Any]:
    """Do the tasks that are missing, commit the outputs if none is left, and say how far the job is."""
    with contextlib.ExitStack() as stack:
        pool = None
        if cluster.on_dask:
            import_extra("distributed", "cluster", "--workers" if cluster.workers else "--scheduler")
            from volnet.jobs.executors.dask import Pool

            pool = stack.enter_context(Pool(cluster, opener))
            pool.connect()
        kind = DryRun if cluster.dry_run else Job if cluster.shard is None else ShardJob
        job = stack.enter_context(kind(cluster, progress, pool.size if pool else cluster.share[1]))
        job.worker_memory = pool.memory if pool else None
        stages = opener(job)
        names = [PLAN, *(stage.name for stage in stages)]
        if not job.finished and cluster.stage and cluster.stage not in names:
            raise InputError(f'This job has no stage "{cluster.stage}". {did_you_mean(cluster.stage, names)}')
        report: dict[str, Any] = {"next_stage": None, "stages": []}
        if isinstance(job, DryRun):
            report = job.forecast(stages)
        elif not job.finished:
            job.adopt(stages)
            if cluster.stage == PLAN:
                job.bind()
            with pool.working(job) if pool else contextlib.nullcontext():
                for stage in _chosen(job, stages):
                    recorder = Recorder(stage, job)
                    with recorder.keeping():
                        if pool and not stage.is_reduce:
                            pool.run(stage, recorder)
                        else:
                            run_tasks(stage, recorder.todo, recorder.show, recorder.add)
            job.finish(stages)
            report = job.ledger.summary()
            _say_what_is_left(job)
        return {"outputs": [output.name for output in job.outputs], "finished": job.finished, **report}


def _chosen(job: Job, stages: Sequence[Stage]) -> Sequence[Stage]:
    """The stages to run. A shard cannot wait for the others, so it takes one: the next, unless told."""
    cluster, names, first = job.cluster, [stage.name for stage in stages], job.ledger.next_stage
    left = [] if first is None else stages[names.index(first) :]
    if cluster.stage is None:
        return left if cluster.shard is None else left[:1]
    if cluster.stage in [stage.name for stage in left[1:]]:
        raise InputError(
            f'The stage "{cluster.stage}" cannot start, because {_lacking(job)}. '
            f"Run --stage {first} first{', with every shard' if cluster.shard is not None else ''}."
        )
    return [stage for stage in left if stage.name == cluster.stage]


def _lacking(job: Job) -> str:
    ledger, stage = job.ledger, job.ledger.next_stage
    assert stage
    count = ledger.counts[stage]
    return (
        f'the stage "{stage}" lacks {count - len(ledger.done[stage])} of its {count} task{"s" * (count > 1)}'
    )


def _say_what_is_left(job: Job) -> None:
    if job.finished:
        if job.cluster.shard is not None:
            log.info("Every share is done, and the output is finished.")
    elif job.ledger.next_stage:
        done = "The plan is stored" if job.cluster.stage == PLAN else "This part is done"
        log.info("%s. %s is unfinished: %s.", done, job.pending[0].name, _lacking(job))
    else:
        log.info("Every share is done. The last shard that is still running will finish the output.")
