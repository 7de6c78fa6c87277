"""Run a job's stages: in this process, on Dask's workers, or as one shard of several, or as a dry run."""

import contextlib
import functools
import itertools
import logging
import signal
import time
from collections.abc import Callable, Sequence
from typing import Any

from volnet.errors import InputError, Interrupted, did_you_mean, import_extra
from volnet.jobs.cluster import ALONE, PLAN, Cluster
from volnet.jobs.executors.local import run_stage
from volnet.jobs.executors.shard import ShardJob
from volnet.jobs.finishing import with_finishing
from volnet.jobs.forecast import forecast
from volnet.jobs.job import Job, Opener
from volnet.jobs.stages import Stage
from volnet.progress import Progress, silent

# Making data durable can take longer than a small block does, and a kill loses only this much work.
SECONDS_BETWEEN_RECORDS = 2.0

Report = dict[str, Any]

log = logging.getLogger(__name__)


def run_job(opener: Opener, cluster: Cluster = ALONE, progress: Progress = silent) -> dict[str, Any]:
    """Do the tasks that are missing, commit the outputs if none is left, and say how far the job is."""
    return begin_job(opener, cluster, progress)()


def begin_job(opener: Opener, cluster: Cluster, progress: Progress) -> Callable[[], Report]:
    """As `run_job`, but for a last step that mostly waits for the disk. Any thread may call what it gives."""
    kind: type[Job] = Job if cluster.shard is None or cluster.dry_run else ShardJob
    if cluster.workers or cluster.scheduler is not None:
        import_extra("distributed", "cluster", "--workers" if cluster.workers else "--scheduler")
        from volnet.jobs.executors.dask import DaskJob

        kind = DaskJob
    with contextlib.ExitStack() as holding:
        job = holding.enter_context(kind(cluster, progress))
        stages = job.open(functools.partial(with_finishing, opener))
        names = [PLAN, *dict.fromkeys(stage.group for stage in stages)]
        if not job.finished and cluster.stage and cluster.stage not in names:
            raise InputError(f'This job has no stage "{cluster.stage}". {did_you_mean(cluster.stage, names)}')
        report: dict[str, Any] = {"next_stage": None, "stages": []}
        if job.dry_run:
            report = forecast(job, stages)
        elif _is_one_task(job, stages):
            stage = stages[0]
            job.note(activity=stage.title)
            run_stage(stage)
            report["stages"] = [{"name": stage.name, "tasks": 1, "done": 1}]
            job.close_inputs()
            if not any(output.target.dataset for output in job.pending):  # or the next job may open that file
                return functools.partial(_commit, job, holding.pop_all(), stages, report)
            job.commit(stages)
        elif not job.finished:
            job.adopt(stages)
            if cluster.stage == PLAN:
                job.record(stages[0].name, [])
            with job.working():
                for stage in _chosen(job, stages):
                    run_share(job, stage)
                    if job.ledger.left(stage.name):  # to other shards
                        break
            job.finish(stages)
            report = job.ledger.summary()
            _say_what_is_left(job)
    return functools.partial(_reported, job, report)


def _commit(job: Job, holding: contextlib.ExitStack, stages: Sequence[Stage], report: Report) -> Report:
    with holding:
        job.commit(stages)
    return _reported(job, report)


def _reported(job: Job, report: Report) -> Report:
    return {"outputs": [output.name for output in job.outputs], "finished": job.finished, **report}


def _is_one_task(job: Job, stages: Sequence[Stage]) -> bool:
    """Such a job has nothing to resume, and a ledger would take longer to sync than a small task to do."""
    is_single = len(stages) == 1 and stages[0].is_reduce
    return is_single and not (job.parallel or job.cluster.stage or job.finished) and job.ledger.plan is None


def run_share(job: Job, stage: Stage) -> None:
    """Do the missing tasks of this job's share. However that ends, those written are recorded."""
    ledger, own = job.ledger, job.share(stage)
    done = ledger.done[stage.name]
    skipped = len(own) - len(done.missing(own))
    written: list[int] = []
    recorded_at, here = -SECONDS_BETWEEN_RECORDS, 0

    def record() -> None:
        nonlocal written, recorded_at
        # A flush that failed may have dropped data that a second one would not miss, so never retry.
        tasks, written = written, []
        job.record(stage.name, tasks)
        recorded_at = time.monotonic()

    def add(index: int) -> None:
        written.append(index)
        if time.monotonic() - recorded_at >= SECONDS_BETWEEN_RECORDS:
            record()

    def show(before: int, computed: int) -> None:
        job.note(**job.pace.at(stage.name, ledger.weights[stage.name] * (here + computed)))
        stage.show(job.progress, before + computed, len(own))

    job.note(activity=stage.title, count="", **job.pace.at(stage.name, 0))
    if 0 < skipped < len(own):
        log.info("Resuming: %d of %d %ss are finished already.", skipped, len(own), stage.unit)
    try:
        with contextlib.closing(job.portions(stage)) as portions:
            for todo in portions:
                before = len(done) if len(own) == stage.count else skipped
                job.run_tasks(stage, todo, functools.partial(show, before), add)
                here += len(todo)
                # Even an empty share is recorded, since it would not be empty under every plan.
                if written or not ledger.begun:
                    with stage.naming("record", written[-1]) if written else contextlib.nullcontext():
                        record()
    except BaseException as error:
        with contextlib.suppress(Exception):  # the first failure is the one to report
            if written:
                record()
        if not isinstance(error, KeyboardInterrupt):
            raise
        kept = f"{len(done)} of {stage.count} {stage.unit}s are"
        raise Interrupted(
            error.signal if isinstance(error, Interrupted) else signal.SIGINT,
            f"Interrupted. {'The earlier stages are' if stage.is_reduce else kept} kept; "
            "repeat the command to finish. With --overwrite it would start again.",
        ) from None


def _chosen(job: Job, stages: Sequence[Stage]) -> Sequence[Stage]:
    """The steps to run. A shard that may not wait for the others takes one stage: the next, unless told."""
    cluster, ledger = job.cluster, job.ledger
    left = list(itertools.dropwhile(lambda stage: stage.name != ledger.next_step, stages))
    if cluster.stage is None and (cluster.shard is None or cluster.steal):
        return left
    if cluster.stage != ledger.next_stage and cluster.stage in [stage.group for stage in left]:
        raise InputError(
            f'The stage "{cluster.stage}" cannot start, because {ledger.lacking()}. '
            f"Run --stage {ledger.next_stage} first{', with every shard' if cluster.shard else ''}."
        )
    return [stage for stage in left if stage.group == (cluster.stage or ledger.next_stage)]


def _say_what_is_left(job: Job) -> None:
    if job.finished:
        if job.cluster.shard is not None:
            log.info("Every share is done, and the output is finished.")
    elif job.ledger.next_stage:
        done = "The plan is stored" if job.cluster.stage == PLAN else "This part is done"
        log.info("%s. %s is unfinished: %s.", done, job.pending[0].name, job.ledger.lacking())
    else:
        log.info("Every share is done. The last shard that is still running will finish the output.")
