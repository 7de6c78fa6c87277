"""Copies between arrays of any layout, on every thread.

NumPy would use one, and PyTorch would leave its own threads spinning on the cores that the kernels need.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from volnet.kernels.net.jobs import Rows, cut_rows, parallel
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer, Register

_SMALL = 2**13  # floats, which NumPy copies in less time than it takes to start a kernel


class Axis(NamedTuple):
    size: int = 1
    target_step: int = 0
    source_step: int = 0


class Outer(NamedTuple):
    """The axes that are cut into pieces, the fastest first."""

    first: Axis = Axis()
    second: Axis = Axis()
    third: Axis = Axis()
    fourth: Axis = Axis()


@parallel
def _copy(
    code: Code,
    vectors: bool,
    summed: bool,
    piece: Int,
    scratch: Pointer,
    rows: Rows,
    outer: Outer,
    middle: Axis,
    inner: Axis,
    terms: Axis,
    target: Pointer,
    source: Pointer,
) -> None:
    with rows.of(code, piece) as row:
        for axis in outer:
            row, place = row // axis.size, row % axis.size
            target, source = target + place * axis.target_step, source + place * axis.source_step
        with code.range(middle.size) as i, code.range(inner.size, step=LANES if vectors else 1) as j:
            start = source + (i * middle.source_step + j * inner.source_step)
            read = start.__getitem__ if vectors else start.broadcast
            total = Register(read(0))
            if summed:
                with code.range(terms.size, start=1) as term:
                    total.value += read(term * terms.source_step)
            write = target.__setitem__ if vectors else target.store_first
            write(i * middle.target_step + j * inner.target_step, total.value)


@functools.lru_cache(maxsize=1024)
def _plan(shape: tuple[int, ...], *strides: tuple[int, ...]) -> tuple[bool, int, Outer, Axis, Axis]:
    """The loops, from the inside: the target's and the source's densest axes, and then the others."""
    given = (
        Axis(size, to // 4, start // 4) for size, to, start in zip(shape, *strides, strict=True) if size > 1
    )
    inner, *axes = sorted(given, key=lambda axis: abs(axis.target_step)) or [Axis()]
    vectors = inner.size % LANES == 0 and inner.target_step == inner.source_step == 1
    middle = min(axes, key=lambda axis: abs(axis.source_step), default=Axis())
    outer = Outer(*(axis for axis in axes if axis is not middle))
    if not vectors and inner.size < middle.size:
        inner, middle = middle, inner
    return vectors, math.prod(axis.size for axis in outer), outer, middle, inner


def _run(target: np.ndarray, source: np.ndarray, strides: tuple[int, ...], terms: Axis) -> None:
    vectors, rows, *loops = _plan(target.shape, target.strides, strides)
    cut = cut_rows(rows, 4)
    _copy(vectors, terms.size > 1)(
        cut.pieces, cut, *loops, terms, target.ctypes.data // 4, source.ctypes.data // 4
    )


def copy(target: np.ndarray, source: np.ndarray) -> None:
    """`target[...] = source`, for float32 arrays of one shape with up to six axes."""
    if target.size < _SMALL:
        target[...] = source
    else:
        _run(target, source, source.strides, Axis())


def add_up(shares: np.ndarray) -> np.ndarray:
    """The sum over the first axis, in order. It takes the place of the first term."""
    if len(shares) > 1:
        _run(shares[0], shares, shares.strides[1:], Axis(len(shares), 0, shares.strides[0] // 4))
    return shares[0]
