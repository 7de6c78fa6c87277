"""Which of a stage's tasks are done, in a byte for each, so that millions cost little."""

import itertools
from collections.abc import Collection, Iterable, Iterator, Set


class TaskSet(Set[int]):
    """Some of the numbers below `count`."""

    def __init__(self, count: int) -> None:
        self._absent, self._size = bytearray(b"\1") * count, 0

    def __len__(self) -> int:
        return self._size

    def __contains__(self, index: object) -> bool:
        return isinstance(index, int) and 0 <= index < len(self._absent) and not self._absent[index]

    def __iter__(self) -> Iterator[int]:
        return (index for index, absent in enumerate(self._absent) if not absent)

    def update(self, tasks: Iterable[int]) -> None:
        for index in tasks:
            self._size += self._absent[index]
            self._absent[index] = 0

    def covers(self, run: range) -> bool:
        """Whether it has all of these consecutive numbers."""
        return self._absent.find(1, run.start, run.stop) < 0

    def missing(self, among: range) -> Collection[int]:
        """Those of `among` that it lacks now, in order."""
        return _Selection(among, self._absent[among.start : among.stop : among.step])


class _Selection(Collection[int]):
    def __init__(self, numbers: range, chosen: bytearray) -> None:
        self._numbers, self._chosen, self._size = numbers, chosen, chosen.count(1)

    def __len__(self) -> int:
        return self._size

    def __contains__(self, index: object) -> bool:
        return any(index == each for each in self)

    def __iter__(self) -> Iterator[int]:
        return itertools.compress(self._numbers, self._chosen)
