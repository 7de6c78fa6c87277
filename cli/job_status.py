"""What `describe` prints of an output that is unfinished."""

from collections.abc import Iterator
from typing import Any

from tqdm import tqdm

_FAILURES_SHOWN = 5
_REPEAT = "Repeat its command to finish it."
_STATES = {
    "waiting": f"Nothing is running. {_REPEAT}",
    "interrupted": f"It was interrupted. {_REPEAT}",
    "killed": f"It was killed. {_REPEAT}",
    "failed": f"It failed. Remove the cause. {_REPEAT}",
    "running": "It is running.",
}


def job_rows(facts: dict[str, Any], heading: str = "unfinished") -> Iterator[list[str]]:
    yield [heading, f"{int(100 * facts['done'])}% is done. {_STATES[facts['state']]}"]
    if running := facts["running"]:
        workers, left = sum(run["workers"] for run in running), facts["seconds_left"]
        who = _who(running[0]) if len(running) == 1 else f"{len(running)} shards"
        yield ["running", who + f", with {workers} workers" * (workers != len(running))]
        if len(running) == 1:
            yield ["doing", facts["activity"]]
        yield ["time left", "not known" if left is None else f"about {tqdm.format_interval(left + 0.999)}"]
    for stage in facts["stages"]:
        turn = ""
        if stage["name"] == facts["next_stage"]:
            step, steps = facts["step"]
            turn = (", under way" if running else ", next") + f", at step {step} of {steps}" * (steps > 1)
        yield [f"stage {stage['name']}", f"{stage['done']} of {stage['tasks']} done{turn}"]
    failures = sorted(facts["failures"], key=lambda failure: not failure["repeated"])
    if len(failures) > _FAILURES_SHOWN:
        yield ["failures", f"{len(failures)}, which --json lists"]
    for failure in failures[-_FAILURES_SHOWN:]:
        where = _who(failure) + f", in {failure['stage']}" * bool(failure["stage"])
        heading = "earlier failure" if failure["repeated"] else "failure"
        yield [heading, f"{failure['time'][:19].replace('T', ' ')}, {where}: {failure['message']}"]


def _who(run: dict[str, Any]) -> str:
    return f"shard {run['shard']}, " * bool(run["shard"]) + f"process {run['pid']} on {run['host']}"
