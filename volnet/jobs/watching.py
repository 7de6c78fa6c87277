"""How far an unfinished output is, from its ledger and from what its runs say of themselves."""

from collections.abc import Sequence
from datetime import datetime
from typing import Any

from volnet.jobs.ledger import Ledger
from volnet.jobs.status import Run, read_runs
from volnet.volumes.partial import Partial


def job_facts(job: Partial) -> dict[str, Any]:
    """As `describe --json` gives them."""
    runs, ledger = read_runs(job.folder), Ledger(job.folder / "state").read_done()
    running, failures = [run for run in runs if run.state == "running"], _failures(runs, ledger)
    unmended = [failure["state"] for failure in failures if not failure["repeated"]]
    steps = [step for step, stage in ledger.groups.items() if stage == ledger.next_stage]
    latest = max(running, key=lambda run: run.updated, default=None)
    return {
        "finished": False,
        "state": "running" if running else unmended[-1] if unmended else "waiting",
        "done": ledger.share_done() if ledger.counts else job.share_done,
        **ledger.summary(),
        "step": [steps.index(ledger.next_step) + 1, len(steps)] if ledger.next_step else None,
        "activity": ", ".join(filter(None, [latest.activity, latest.count])) if latest else None,
        "running": [_who(run) | {"workers": run.workers} for run in running],
        "seconds_left": _seconds_left(running, ledger),
        "failures": failures,
    }


def _who(run: Run) -> dict[str, Any]:
    return {"host": run.host, "pid": run.pid, "shard": run.shard}


def _failures(runs: Sequence[Run], ledger: Ledger) -> list[dict[str, Any]]:
    """One is `repeated` once a later run answers for its tasks."""
    failures, later = [], set[str | None]()
    for run in reversed(runs):
        time = datetime.fromtimestamp(int(run.updated)).astimezone().isoformat()
        known = _who(run) | {"time": time, "stage": ledger.groups.get(run.step or "")}
        if run.state not in ("running", "ended"):
            repeated = bool(later & {None, run.shard})
            failures.append(known | {"state": run.state, "message": run.message, "repeated": repeated})
        if lost := run.lost_workers:
            message = f"{lost} worker{'s' * (lost > 1)} died or left, and others took over."
            failures.append(known | {"state": "lost workers", "message": message, "repeated": True})
        later.add(None if run.steals else run.shard)
    return failures[::-1]


def _seconds_left(running: Sequence[Run], ledger: Ledger) -> float | None:
    """Until the last task is done: this step at its own pace, and later ones at that of all steps so far."""
    step = ledger.next_step
    overall = _pace([(run.work, run.seconds) for run in running])
    if step is None or not overall:
        return None
    present = _pace([(run.step_work * (run.step == step), run.step_seconds) for run in running]) or overall
    paces = dict.fromkeys(ledger.counts, overall) | {step: present}
    return sum(ledger.left(each) * ledger.weights[each] / pace for each, pace in paces.items())


def _pace(runs: Sequence[tuple[float, float]]) -> float:
    """Their work in a second. Those that have yet to finish a task are taken to be like the others."""
    paces = [work / seconds for work, seconds in runs if work and seconds]
    return sum(paces) * len(runs) / max(len(paces), 1)
