"""Run a job for each of many inputs, going on past those that fail. Workers and shards divide the inputs."""

import contextlib
import functools
import logging
import signal
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from volnet.errors import InputError, Interrupted, VolnetError, cause_of
from volnet.jobs.batch_names import Item
from volnet.jobs.batch_workers import on_workers
from volnet.jobs.cluster import Cluster
from volnet.jobs.job import Job
from volnet.jobs.runner import Report, begin_job
from volnet.jobs.stages import Stage
from volnet.progress import Progress, Update, silent

ItemOpener = Callable[[Item, Job], Sequence[Stage]]
"""A picklable function that opens the job of one item. Each worker gets it once."""

_FAILURES = VolnetError, OSError, MemoryError
_DIED = VolnetError("Its worker died, perhaps for lack of memory.")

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
    if cluster.steal:
        raise InputError("--steal is for one volume. In a batch, each shard has its own inputs.")
    shard, shards = cluster.share
    items = items[shard::shards]
    workers, reports = max(min(cluster.workers or 1, len(items)), 1), dict[int, Report]()
    begin = functools.partial(_begin_item, opener, replace(cluster, workers=None, shard=None), workers)

    shown = 0.0

    def show(done: float) -> None:
        nonlocal shown
        progress(Update("Predicting", shown := max(shown, done), len(items), "files"))

    def begin_here(index: int) -> Callable[[], Report]:
        def partway(update: Update) -> None:
            if update.task == "Predicting" and update.total:
                show(index + 0.9 * update.done / update.total)

        return begin(items[index], partway)

    results: Generator[tuple[int, Report | None]]
    if workers == 1 or cluster.dry_run:
        results = _in_turn(begin_here, len(items))
    else:
        results = on_workers(functools.partial(_run_item, begin), items, workers)
    try:
        with contextlib.closing(results), without_notices():
            show(0)
            for index, report in results:
                reports[index] = report or _failed(items[index], _DIED)
                show(len(reports))
    except KeyboardInterrupt as stop:
        raise Interrupted(
            stop.signal if isinstance(stop, Interrupted) else signal.SIGINT,
            "Interrupted. What is finished is kept; repeat the command for the rest. "
            "With --overwrite it would start again.",
        ) from None
    return _summed([reports[index] for index in sorted(reports)], workers, cluster)


def _in_turn(begin: Callable[[int], Callable[[], Report]], count: int) -> Generator[tuple[int, Report]]:
    """Each item's outputs are put in place while the next is computed."""
    with ThreadPoolExecutor(1, "volnet-commit") as committing:
        behind = None
        for index in range(count):
            ending = committing.submit(begin(index))
            if behind:
                yield index - 1, behind.result()
            behind = ending
        if behind:
            yield count - 1, behind.result()


def _run_item(begin: Callable[[Item], Callable[[], Report]], item: Item) -> Report:
    return begin(item)()


def _begin_item(
    opener: ItemOpener, cluster: Cluster, workers: int, item: Item, progress: Progress = silent
) -> Callable[[], Report]:
    try:
        end = begin_job(functools.partial(_open_share, opener, item, workers), cluster, progress)
    except _FAILURES as error:
        return functools.partial(_failed, item, error)
    return functools.partial(_end_item, item, end)


def _end_item(item: Item, end: Callable[[], Report]) -> Report:
    try:
        report = end()
    except _FAILURES as error:
        return _failed(item, error)
    status = "waiting" if not report["finished"] else "done" if report["stages"] else "skipped"
    return {"input": item.input, "status": status, **report}


def _open_share(opener: ItemOpener, item: Item, workers: int, job: Job) -> Sequence[Stage]:
    """The job has its output to itself, and a worker's share of the machine."""
    if workers > 1:
        job.cluster = replace(job.cluster, workers=workers)
    return opener(item, job)


def _failed(item: Item, error: Exception) -> Report:
    message = f"{cause_of(error)}." if isinstance(error, OSError) else str(error)
    if isinstance(error, MemoryError):
        message = "Out of memory. Give a smaller --memory, or fewer --workers."
    refused = isinstance(error, InputError)
    return {"input": item.input, "status": "failed", "outputs": [], "error": message, "refused": refused}


@contextlib.contextmanager
def without_notices() -> Iterator[None]:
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
        report |= {key: sum(each[key] for each in waiting) for key in ("disk", "scratch", "files")}
    else:
        log.info(
            "%d done, %d finished already, %d failed.",
            *map(len, (by_status["done"], by_status["skipped"], failed)),
        )
    if not failed:
        return report
    lines = "".join(f"\n  {_named(each)}" for each in failed)
    refused = all(each["refused"] for each in failed)
    kind = BatchInputError if refused else BatchError
    raise kind(f"{len(failed)} of {len(reports)} inputs failed:{lines}", report)


def _named(failure: Report) -> str:
    name, message = failure["input"], failure["error"]
    return message if message.startswith(name) else f"{name}: {message}"
