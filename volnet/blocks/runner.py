"""Run a job's stages: in this process, on Dask's workers, or as one shard of several."""

import contextlib
import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from volnet.blocks.cluster import ALONE, PLAN, Cluster
from volnet.blocks.forecast import DrySite
from volnet.blocks.run import run_tasks
from volnet.blocks.shard import ShardSite
from volnet.blocks.site import Opener, Site
from volnet.blocks.stages import Stage
from volnet.blocks.tally import Tally
from volnet.errors import InputError, did_you_mean, import_extra
from volnet.progress import Progress, silent

if TYPE_CHECKING:
    from volnet.blocks.pool import Pool

log = logging.getLogger(__name__)


def run_job(opener: Opener, cluster: Cluster = ALONE, progress: Progress = silent) -> dict[str, Any]:
    """Do the tasks that are missing, commit the outputs if none is left, and say how far the job is."""
    with contextlib.ExitStack() as stack:
        pool = None
        if cluster.on_dask:
            import_extra("distributed", "cluster", "--workers" if cluster.workers else "--scheduler")
            from volnet.blocks.pool import Pool

            pool = stack.enter_context(Pool(cluster, opener))
        kind = DrySite if cluster.dry_run else Site if cluster.shard is None else ShardSite
        site = stack.enter_context(kind(cluster, progress, pool.size if pool else cluster.share[1]))
        site.worker_memory = pool.memory if pool else None
        stages = opener(site)
        report: dict[str, Any] = {"next_stage": None, "stages": []}
        if not site.finished:
            _check_stage(cluster.stage, stages)
        if isinstance(site, DrySite):
            report = site.forecast(stages)
        elif not site.finished:
            site.adopt(stages)
            if cluster.stage == PLAN:
                site.bind()
            with pool.working(site) if pool else contextlib.nullcontext():
                for stage in _chosen(site, stages):
                    _run_stage(site, stage, pool)
            site.finish(stages)
            report = site.ledger.summary()
            _say_what_is_left(site)
        return {"outputs": [output.name for output in site.outputs], "finished": site.finished, **report}


def _check_stage(name: str | None, stages: Sequence[Stage]) -> None:
    if name is not None and name not in (names := [PLAN, *(stage.name for stage in stages)]):
        raise InputError(f'This job has no stage "{name}". {did_you_mean(name, names)}')


def _chosen(site: Site, stages: Sequence[Stage]) -> Sequence[Stage]:
    """The stages to run. A shard cannot wait for the others, so it takes one: the next, unless told."""
    cluster, names, first = site.cluster, [stage.name for stage in stages], site.ledger.next_stage
    left = [] if first is None else stages[names.index(first) :]
    if cluster.stage is None:
        return left if cluster.shard is None else left[:1]
    if cluster.stage in [stage.name for stage in left[1:]]:
        raise InputError(
            f'The stage "{cluster.stage}" cannot start, because {_lacking(site)}. '
            f"Run --stage {first} first{', with every shard' if cluster.shard is not None else ''}."
        )
    return [stage for stage in left if stage.name == cluster.stage]


def _run_stage(site: Site, stage: Stage, pool: "Pool | None") -> None:
    tally = Tally(stage, site.ledger, site.pending, site.progress, site.cluster.share)
    with tally.keeping():
        if pool and not stage.is_reduce:
            pool.run(stage, tally)
        else:
            run_tasks(stage, tally.todo, tally.show, tally.add)


def _lacking(site: Site) -> str:
    ledger, stage = site.ledger, site.ledger.next_stage
    assert stage
    count = ledger.counts[stage]
    return (
        f'the stage "{stage}" lacks {count - len(ledger.done[stage])} of its {count} task{"s" * (count > 1)}'
    )


def _say_what_is_left(site: Site) -> None:
    if site.finished:
        if site.cluster.shard is not None:
            log.info("Every share is done, and the output is finished.")
    elif site.ledger.next_stage:
        done = "The plan is stored" if site.cluster.stage == PLAN else "This part is done"
        log.info("%s. %s is unfinished: %s.", done, site.pending[0].name, _lacking(site))
    else:
        log.info("Every share is done. The last shard that is still running will finish the output.")
