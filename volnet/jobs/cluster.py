"""Who does a job's tasks, as the user chose."""

import re
from dataclasses import dataclass

from volnet.errors import InputError
from volnet.options import Options, number, option, text

PLAN = "plan"
"""What `--stage` takes to store the plan and do no task."""


def _parse_shard(shard: object) -> tuple[int, int]:
    given = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*0*([1-9][0-9]{0,8})\s*", given)):
        raise InputError(f'"{given}" is not a shard. Write I/N, like 0/4 for the first of four.')
    index, count = int(match[1]), int(match[2])
    if index >= count:
        raise InputError(
            f"There is no shard {index}/{count}. They count from 0, so the last is {count - 1}/{count}."
        )
    return index, count


@dataclass(frozen=True)
class Cluster(Options):
    """`workers` on this machine, those of a `scheduler`, one `shard`, or with none of them this process."""

    workers: int | None = option(
        None, "Share the blocks among N processes on this machine.", number(int, 1), "N"
    )
    scheduler: str | None = option(
        None, "Run the blocks on the workers of a Dask scheduler.", text, "ADDRESS"
    )
    shard: tuple[int, int] | None = option(
        None,
        "Do share I of N, counted from 0, with no scheduler. The last to end finishes the output.",
        _parse_shard,
        "I/N",
    )
    stage: str | None = option(
        None,
        'Run only this stage. "plan" only stores the plan.  [default: all, or for a shard the next]',
        text,
        "NAME",
    )
    steal: bool = option(
        False,
        "With --shard: take any task that no other shard has, and stay until the job or --stage is done.",
    )
    dry_run: bool = option(False, "Show the blocks, disk, memory and hours, and write nothing.")

    def check(self) -> None:
        given = [f"--{key}" for key in ("workers", "scheduler", "shard") if getattr(self, key) is not None]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} each say who does the work. Give only one of them.")
        if self.steal and self.shard is None:
            raise InputError("--steal is for shards. Give --shard too, or leave it out.")

    @property
    def share(self) -> tuple[int, int]:
        """Which of how many shares this process does."""
        return self.shard or (0, 1)

    @property
    def parallel(self) -> bool:
        return self.workers is not None or self.distant

    @property
    def distant(self) -> bool:
        """Whether other machines may take part."""
        return self.scheduler is not None or self.shard is not None


ALONE = Cluster()
