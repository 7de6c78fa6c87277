"""Who does a job's tasks, as the user chose."""

import re
from dataclasses import dataclass

from volnet.errors import InputError

PLAN = "plan"
"""What `--stage` takes to store the plan and do no task."""


@dataclass(frozen=True)
class Cluster:
    """`workers` on this machine, those of a `scheduler`, one `shard`, or with none of them this process.

    `shard` is `"I/N"` or `(I, N)`, and `stage` limits the run to the stage of that name.
    """

    workers: int | None = None
    scheduler: str | None = None
    shard: str | tuple[int, int] | None = None
    stage: str | None = None
    dry_run: bool = False

    def __post_init__(self) -> None:
        given = [f"--{key}" for key in ("workers", "scheduler", "shard") if getattr(self, key) is not None]
        if len(given) > 1:
            raise InputError(f"{' and '.join(given)} each say who does the work. Give only one of them.")
        if self.workers is not None and self.workers < 1:
            raise InputError(f"--workers is {self.workers}. Give 1 or more.")
        if self.scheduler is not None and not self.scheduler.strip():
            raise InputError("--scheduler is empty. Give an address, like tls://head:8786.")
        if self.shard is not None:
            _parse_shard(self.shard)

    @property
    def share(self) -> tuple[int, int]:
        """Which of how many shares this process does."""
        return (0, 1) if self.shard is None else _parse_shard(self.shard)

    @property
    def on_dask(self) -> bool:
        return self.workers is not None or self.scheduler is not None

    @property
    def distant(self) -> bool:
        """Whether other machines may take part."""
        return self.scheduler is not None or self.shard is not None


def _parse_shard(shard: str | tuple[int, int]) -> tuple[int, int]:
    text = "/".join(map(str, shard)) if isinstance(shard, tuple | list) else str(shard)
    if not (match := re.fullmatch(r"\s*([0-9]{1,9})\s*/\s*0*([1-9][0-9]{0,8})\s*", text)):
        raise InputError(f'"{text}" is not a shard. Write I/N, like 0/4 for the first of four.')
    index, count = int(match[1]), int(match[2])
    if index >= count:
        raise InputError(
            f"There is no shard {index}/{count}. They count from 0, so the last is {count - 1}/{count}."
        )
    return index, count


ALONE = Cluster()
