"""Matrix products whose sums stay in registers: the inner loop of every convolution."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from volnet.kernels.net.jobs import routine
from volnet.kernels.net.vectors import LANES, LINE, REGISTERS, Code, Int, Pointer, Register, padded

# The rows summed at once, by the vectors in a row. They leave registers for one row of b and one value of a,
# or on AVX-512 for all of them, since LLVM loads those ahead.
_ROWS = {1: 12, 2: 6, 3: 4} if REGISTERS == 16 else {1: 12, 2: 12 if LANES == 4 else 8, 3: 8, 4: 6}
_AHEAD = 1024  # floats


class Panels(NamedTuple):
    """The columns of a product, cut into panels that fit the registers, and a narrower rest. In vectors."""

    width: int
    rest: int

    @property
    def rows(self) -> int:
        """The rows of a whole block of registers."""
        return _ROWS[self.width]

    def over(self, code: Code, columns: Int | int) -> Iterator[tuple[Int | int, int]]:
        """Each panel's first column, and its vectors."""
        whole = columns - self.rest * LANES
        with code.range(whole, step=self.width * LANES) as column:
            yield column, self.width
        if self.rest:
            yield whole, self.rest


@functools.cache
def plan_panels(columns: int) -> Panels:
    """The widest panels that leave no rest, or at least no rest of one vector, which is slow."""
    vectors = columns // LANES
    if vectors <= max(_ROWS):
        return Panels(vectors, 0)
    width = max((v for v in _ROWS if v > 1), key=lambda v: (vectors % v != 1, vectors % v == 0, v))
    return Panels(width, vectors % width)


def blocks(code: Code, vectors: int, rows: Int | int, most: int = REGISTERS) -> Iterator[list[Int]]:
    """The rows of a panel, as many at a time as the registers hold, and then fewer."""
    done: Int | int = 0
    most = min(most, _ROWS[vectors])
    for count in (most, *(fewer for fewer in (4, 2, 1) if fewer < most)):
        stop = rows - (rows - done) % count
        with code.range(stop, start=done, step=count) as first:
            yield [first + row for row in range(count)]
        done = stop


class Block:
    """Some rows of a panel of `a @ b`, in registers."""

    def __init__(self, code: Code, rows_of_a: list[Pointer], vectors: int) -> None:
        self._rows, self._lanes = rows_of_a, range(0, vectors * LANES, LANES)
        self.sums = [{lane: Register(code.zero()) for lane in self._lanes} for _ in rows_of_a]

    def add_term(self, column_of_a: Int, row_of_b: Pointer) -> None:
        right = [row_of_b[lane] for lane in self._lanes]
        for start, sums in zip(self._rows, self.sums, strict=True):
            left = start.broadcast(column_of_a)
            for total, value in zip(sums.values(), right, strict=True):
                total.value += left * value

    def store(self, rows: list[Pointer], *, add: bool = False) -> None:
        for start, sums in zip(rows, self.sums, strict=True):
            for lane, total in sums.items():
                start[lane] = total.value + start[lane] if add else total.value


class Stack(NamedTuple):
    """A matrix for each point along z. Its rows have whole vectors."""

    start: Pointer
    step: Int


@routine
def multiply_stacks(
    code: Code,
    depth: int,
    columns: int,
    a: Stack,
    filters: Stack,
    c: Stack,
    points: Int,
    rows: Int,
    pace: Int,
) -> None:
    """`c = a @ filters`, for filters that are stored panel after panel.

    The next panel is prefetched meanwhile, `pace` floats for each term.
    """
    unrolled = math.gcd(depth, 2)
    with code.range(points) as point:
        left, right, result = (each.start + point * each.step for each in (a, filters, c))
        for column, vectors in plan_panels(columns).over(code, columns):
            panel, width = right + column * depth, vectors * LANES
            coming = Register(panel + max(depth * width, _AHEAD))
            for rows_of_block in blocks(code, vectors, rows):
                block = Block(code, [left + row * padded(depth) for row in rows_of_block], vectors)
                with code.range(depth, step=unrolled) as first:
                    for k in (first + i for i in range(unrolled)):
                        coming.value.prefetch()
                        coming.value += pace
                        block.add_term(k, panel + k * width)
                block.store([result + (row * columns + column) for row in rows_of_block])


@routine
def accumulate_stacks(
    code: Code, rows: int, columns: int, a: Stack, b: Stack, c: Stack, points: Int, depth: Int, add: Int
) -> None:
    """`c = a.T @ b`, or with `add` `c += a.T @ b`."""
    with code.range(points) as point:
        left, right, result = (each.start + point * each.step for each in (a, b, c))
        for column, vectors in plan_panels(columns).over(code, columns):
            for rows_of_block in blocks(code, vectors, code.integer(rows)):
                block = Block(code, [left + row for row in rows_of_block], vectors)
                places = [result + (row * columns + column) for row in rows_of_block]
                for place, offset in itertools.product(places, range(0, vectors * LANES, LINE)):
                    (place + c.step + offset).prefetch()
                with code.range(depth) as k:
                    block.add_term(k * padded(rows), right + (k * columns + column))
                with code.either(add > 0) as (adding, first):
                    with adding:
                        block.store(places, add=True)
                    with first:
                        block.store(places)
