"""A volume's description, with how far each stage of an unfinished one is."""

from typing import Any

from volnet.jobs.ledger import Ledger
from volnet.progress import Progress, silent
from volnet.volumes import Name, ReadOptions, parse_name
from volnet.volumes.partial import find_job_folder
from volnet.volumes.summary import summarize


def volume_status(name: Name, options: ReadOptions, progress: Progress = silent) -> dict[str, Any]:
    """What `summarize` gives, and `next_stage`, which is None once no task is left."""
    summary = {**summarize(name, options, progress), "next_stage": None}
    if not summary["finished"] and (folder := find_job_folder(parse_name(name))):
        ledger = Ledger(folder / "state").read_done()
        if ledger.counts:
            summary |= {"done": ledger.share_done, **ledger.summary()}
    return summary
