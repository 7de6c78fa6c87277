"""Run a job for each of many inputs, going on past those that fail. Workers and shards divide the inputs."""

import contextlib
import functools
import logging
import signal
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from volnet.errors import InputError, Interrupted, VolnetError, cause_of
from volnet.jobs.batch_names import Item
from volnet.jobs.batch_workers import on_workers
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.jobs.runner import run_job
from volnet.jobs.stages import Stage
from volnet.progress import Progress, Update, silent

ItemOpener = Callable[[Item, Job], Sequence[Stage]]
"""A picklable function that opens the job of one item. Each worker gets it once."""
Report = dict[str, Any]

log = logging.getLogger(__name__)


class BatchError(VolnetError):
    """Some inputs failed. `report` says what became of each."""

    def __init__(self, message: str, report: Report) -> None:
        super().__init__(message)
        self.report = report


class BatchInputError(BatchError, InputError):
    """All that failed were refused."""


def run_batch(opener: ItemOpener, items: Sequence[Item], cluster: Cluster, progress: Progress) -> Report:
    """Say what became of each input. If any failed, raise an error that names them, with that `report`."""
    if cluster.stage:
        raise InputError("--stage is for one volume. In a batch, each input goes through all stages.")
    shard, shards = cluster.share
    items = items[shard::shards]
    workers, reports = max(min(cluster.workers or 1, len(items)), 1), dict[int, Report]()
    run = functools.partial(_run_item, opener, replace(cluster, workers=None, shard=None), workers)

    def show(share: float = 0) -> None:
        progress(Update("Predicting", len(reports) + share, len(items), "files"))

    def partway(update: Update) -> None:
        if update.task == "Predicting" and update.total:
            show(0.9 * update.done / update.total)

    here = ((index, run(item, partway)) for index, item in enumerate(items))
    results = here if workers == 1 or cluster.dry_run else on_workers(run, items, workers)
    try:
        with contextlib.closing(results), _without_notices():
            show()
            for index, report in results:
                reports[index] = report or _failed(
                    items[index], "Its worker died, perhaps for lack of memory."
                )
                show()
    except KeyboardInterrupt as stop:
        finished = sum(report["status"] != "failed" for report in reports.values())
        raise Interrupted(
            stop.signal if isinstance(stop, Interrupted) else signal.SIGINT,
            f"Interrupted. {finished} of {len(items)} inputs are finished; repeat the command for the rest. "
            "With --overwrite it would start again.",
        ) from None
    return _summed([reports[index] for index in sorted(reports)], workers, cluster)


def _run_item(
    opener: ItemOpener, cluster: Cluster, workers: int, item: Item, progress: Progress = silent
) -> Report:
    try:
        report = run_job(functools.partial(_open_share, opener, item, workers), cluster, progress)
    except VolnetError as error:
        return _failed(item, str(error), error.exit_code)
    except OSError as error:
        return _failed(item, f"{cause_of(error)}.")
    except MemoryError:
        return _failed(item, "Out of memory. Give a smaller --memory, or fewer --workers.")
    status = "waiting" if not report["finished"] else "done" if report["stages"] else "skipped"
    return {"input": item.input, "status": status, **report}


def _open_share(opener: ItemOpener, item: Item, workers: int, job: Job) -> Sequence[Stage]:
    """The job has its output to itself, and a worker's share of the machine."""
    if workers > 1:
        job.cluster = replace(job.cluster, workers=workers)
    return opener(item, job)


def _failed(item: Item, message: str, exit_code: int = 1) -> Report:
    return {"input": item.input, "status": "failed", "outputs": [], "error": message, "exit_code": exit_code}


@contextlib.contextmanager
def _without_notices() -> Iterator[None]:
    """Each job would give the same ones. --verbose shows them."""
    everything = logging.getLogger("volnet")
    level = everything.level
    if everything.getEffectiveLevel() == logging.INFO:
        everything.setLevel(logging.WARNING)
    try:
        yield
    finally:
        everything.setLevel(level)


def _summed(reports: list[Report], workers: int, cluster: Cluster) -> Report:
    by_status = {
        status: [each for each in reports if each["status"] == status]
        for status in ("done", "skipped", "waiting", "failed")
    }
    waiting, failed = by_status["waiting"], by_status["failed"]
    report = {
        "outputs": [name for each in reports for name in each["outputs"]],
        "finished": not (waiting or failed),
        "inputs": [
            {key: each.get(key) for key in ("input", "outputs", "status", "error")} for each in reports
        ],
    }
    if cluster.dry_run:
        hours, memory = (
            sum(each["hours"] for each in waiting),
            max([0, *(each["memory"] for each in waiting)]),
        )
        workers = max([workers, *(each["workers"] for each in waiting)])
        hours /= 1 if cluster.scheduler else workers
        stage = {"name": "files", "tasks": len(reports), "done": len(by_status["skipped"]), "block": None}
        report |= {"stages": [stage | {"memory": memory, "hours": hours}], "workers": workers}
        report |= {"memory": memory, "hours": hours, "hours_to_plan": 0}
        report |= {key: sum(each[key] for each in waiting) for key in ("disk", "files")}
    else:
        log.info(
            "%d done, %d finished already, %d failed.",
            *map(len, (by_status["done"], by_status["skipped"], failed)),
        )
    if not failed:
        return report
    lines = "".join(f"\n  {_named(each)}" for each in failed)
    refused = all(each["exit_code"] == InputError.exit_code for each in failed)
    kind = BatchInputError if refused else BatchError
    raise kind(f"{len(failed)} of {len(reports)} inputs failed:{lines}", report)


def _named(failure: Report) -> str:
    name, message = failure["input"], failure["error"]
    return message if message.startswith(name) else f"{name}: {message}"
