"""Rows of many tasks, brought together by key and answered, with one file for each task.

senders   each sorts its rows into buckets, and keeps what it will need with the answers
buckets   each reads its slice of every sender's file, and answers row by row
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from volnet.segmentation.sharded.steps import Files, Steps, Table


class Sent(NamedTuple):
    rows: Table
    buckets: np.ndarray
    kept: Table


def scattered(keys: np.ndarray, buckets: int) -> np.ndarray:
    """A bucket for each key, by its hash."""
    mixed = keys.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(32)
    return mixed.astype(np.int64) % buckets


def _gathered(prefix: str, files: Files, tasks: Iterable[int], slot: int) -> tuple[Table, list[int]]:
    """One slice of each task's file, end to end, and their lengths."""
    found: dict[str, list[np.ndarray]] = {}
    lengths = []
    for task in tasks:
        start, stop = (stored := files[task]).rows("starts", slot, slot + 2)
        for name in stored.names(prefix) if stop > start or not found else ():
            found.setdefault(name, []).append(stored.rows(prefix + name, start, stop))
        lengths.append(int(stop - start))
    return {name: np.concatenate(found.pop(name)) for name in list(found)}, lengths


class Exchange:
    """`answer` is given a bucket's rows and the sender of each. There are as many buckets as senders.

    Beside its columns it may give a "count" for the whole bucket.
    """

    def __init__(
        self,
        steps: Steps,
        title: str,
        send: Callable[[int], Sent],
        answer: Callable[[Table, np.ndarray], Table],
        *,
        count: int | None = None,
        weight: float = 0.1,
    ) -> None:
        self.count, self._send, self._answer = count or steps.tree.cells, send, answer
        self.kept = steps.add(title, self.count, self._sort, weight)
        self._replies = steps.add(title, self.count, self._reply)

    def _sort(self, sender: int) -> Table:
        rows, buckets, kept = self._send(sender)
        order = np.argsort(buckets, kind="stable")
        kept |= {"order": order, "starts": np.searchsorted(buckets[order], np.arange(self.count + 1))}
        return kept | {f"sent {name}": column[order] for name, column in rows.items()}

    def _reply(self, bucket: int) -> Table:
        rows, lengths = _gathered("sent ", self.kept, range(self.count), bucket)
        answers = self._answer(rows, np.repeat(np.arange(self.count), lengths))
        reply = {"count": np.array([answers.pop("count", 0)]), "starts": np.cumsum([0, *lengths])}
        return reply | {f"answer {name}": column for name, column in answers.items()}

    def counts(self) -> list[int]:
        return [int(self._replies[bucket]["count"][0]) for bucket in range(self.count)]

    def answers(self, sender: int) -> Table:
        """Those to its rows, in their order."""
        kept = self.kept[sender]
        used = np.flatnonzero(np.diff(kept["starts"])).tolist() or [0]
        answers, order = _gathered("answer ", self._replies, used, sender)[0], kept["order"]
        for column in answers.values():
            column[order] = column.copy()
        return answers
