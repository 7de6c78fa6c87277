"""Copies between arrays of any layout, on every thread.

NumPy would use one, and PyTorch would leave its own threads spinning on the cores that the kernels need.
"""

import functools
import math
from array import array
from typing import NamedTuple

from volnet.kernels.net.jobs import Rows, cut_rows, packed, parallel
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer


class Axis(NamedTuple):
    size: int = 1
    target_step: int = 0
    source_step: int = 0


class Outer(NamedTuple):
    """The axes that are cut into pieces, the fastest first."""

    first: Axis = Axis()
    second: Axis = Axis()
    third: Axis = Axis()


@parallel
def _copy(
    code: Code,
    vectors: bool,
    piece: Int,
    scratch: Pointer,
    rows: Rows,
    outer: Outer,
    middle: Axis,
    inner: Axis,
    target: Pointer,
    source: Pointer,
) -> None:
    with rows.of(code, piece) as row:
        for axis in outer:
            row, place = row // axis.size, row % axis.size
            target, source = target + place * axis.target_step, source + place * axis.source_step
        with code.range(middle.size) as i, code.range(inner.size, step=LANES if vectors else 1) as j:
            to = i * middle.target_step + j * inner.target_step
            start = i * middle.source_step + j * inner.source_step
            if vectors:
                target[to] = source[start]
            else:
                target.scatter([to], source.gather([start]))


@functools.lru_cache(maxsize=1024)
def _plan(shape: tuple[int, ...], *steps: tuple[int, ...]) -> tuple[bool, int, "array[int]"]:
    """The loops, from the inside: the target's and the source's densest axes, and then the others."""
    given = (axis for axis in map(Axis, shape, *steps) if axis.size != 1)
    inner, *axes = sorted(given, key=lambda axis: axis.target_step) or [Axis()]
    vectors = inner.size % LANES == 0 and inner.target_step == inner.source_step == 1
    middle = min(axes, key=lambda axis: axis.source_step, default=Axis())
    outer = Outer(*(axis for axis in axes if axis is not middle))
    if not vectors and inner.size < middle.size:
        inner, middle = middle, inner
    return vectors, math.prod(axis.size for axis in outer), packed(outer, middle, inner)


def copy(
    shape: tuple[int, ...],
    target: int,
    target_steps: tuple[int, ...],
    source: int,
    source_steps: tuple[int, ...],
) -> None:
    """For up to five axes."""
    vectors, count, loops = _plan(shape, target_steps, source_steps)
    rows = cut_rows(count, 4)
    _copy(vectors)(rows.pieces, rows, loops, target, source)
