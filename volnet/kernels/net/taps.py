"""Convolution as one matrix product over every tap and channel, row by row, and its weight gradient.

It serves where tiles cannot save enough: one input channel, 1x1x1 kernels, strides, and transposed
convolutions, which are a 1x1x1 convolution for each phase of their output.
"""

import functools
import operator
from typing import NamedTuple

from volnet.kernels.net.finish import Finish, Finisher, Form
from volnet.kernels.net.jobs import Rows, View, parallel
from volnet.kernels.net.products import Block, Panels, blocks
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer

SPAN = 96  # voxels of a row that stay in the cache for all panels
_AHEAD = 24  # voxels
_MOST_ROWS = 8  # of a block, since each takes a register for its address


class Phases(NamedTuple):
    z: int = 1
    y: int = 1
    x: int = 1


class Windows(NamedTuple):
    firsts: View  # the first voxel of every window
    offsets: int  # a table: from there to each tap and channel
    depth: int  # the table's length


@parallel
def convolve(
    code: Code,
    panels: Panels,
    form: Form,
    piece: Int,
    scratch: Pointer,
    rows: Rows,
    windows: Windows,
    filters: Pointer,
    phases: Phases,
    finish: Finish,
) -> None:
    """`filters` are packed panel after panel, for one phase after the other."""
    source, offsets, finish = windows.firsts, code.pointer(windows.offsets), finish.begin(code, piece)
    with rows.of(code, piece) as row, code.range(source.width, step=SPAN) as x:
        n, z, y, _ = source.row_start(row)
        first, count = code.pointer(source.at((n, z, y, x))), code.min(SPAN, source.width - x)
        with code.range(phases.z) as dz, code.range(phases.y) as dy, code.range(phases.x) as dx:
            place = n, z * phases.z + dz, y * phases.y + dy, x * phases.x + dx
            finisher = Finisher(code, form, finish, place, (phases.y, phases.x))
            matrix = filters + ((dz * phases.y + dy) * phases.x + dx) * windows.depth * finish.floats
            for column, vectors in panels.over(code, finish.floats):
                panel = matrix + column * windows.depth
                for voxels in blocks(code, vectors, count, _MOST_ROWS):
                    for voxel in voxels:
                        finisher.prefetch(0, voxel + _AHEAD, column, vectors)
                    block = Block(code, [first + voxel * source.x_step for voxel in voxels], vectors)
                    with code.range(windows.depth) as k:
                        block.add_term(offsets.entry(k), panel + k * (vectors * LANES))
                    for lane in block.sums[0]:
                        stored = [
                            finisher.store(0, voxel, column + lane, sums[lane].value)
                            for voxel, sums in zip(voxels, block.sums, strict=True)
                        ]
                        finisher.count(column + lane, functools.reduce(operator.add, stored))


@parallel
def weight_gradient(
    code: Code,
    panels: Panels,
    piece: Int,
    scratch: Pointer,
    rows: Rows,
    windows: Windows,
    gradient: View,
    floats: Int,
    shares: Pointer,
) -> None:
    """Each piece sums its own share, so the result repeats bit for bit."""
    source, offsets = windows.firsts, code.pointer(windows.offsets)
    share = shares + piece * windows.depth * floats
    with code.range(windows.depth * floats, step=LANES) as lane:
        share[lane] = 0.0
    with rows.of(code, piece) as row, code.range(source.width, step=SPAN) as x:
        place, count = (*source.row_start(row)[:3], x), code.min(SPAN, source.width - x)
        first, gradients = code.pointer(source.at(place)), code.pointer(gradient.at(place))
        for column, vectors in panels.over(code, floats):
            for taps in blocks(code, vectors, windows.depth, _MOST_ROWS):
                starts = [first + offsets.entry(tap) for tap in taps]
                block = Block(code, starts, vectors)
                with code.range(count) as k:
                    voxel, line = k * source.x_step, gradients + (k * gradient.x_step + column)
                    (starts[0] + (voxel + source.y_step)).prefetch()  # the next row
                    (line + gradient.y_step).prefetch()
                    block.add_term(voxel, line)
                block.store([share + (tap * floats + column) for tap in taps], add=True)
