"""The maximum over a window, pooled or sliding, and its gradient."""

from typing import Any, NamedTuple

from volnet.kernels.net.jobs import Driver, View, take, voxel
from volnet.kernels.net.routines import call, routine
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer, Register

_UNROLLED = 8  # windows of up to this many voxels get a routine of their own


def _window_loop(code: Code, fixed: int, offsets: Pointer, taps: Int) -> Any:
    """A generator of a window's offsets: unrolled where `fixed` gives their number, else in a loop."""
    known = [offsets.entry(taps * 0 + tap) for tap in range(fixed)]

    def each() -> Any:
        if fixed:
            yield from known
        else:
            with code.range(taps) as tap:
                yield offsets.entry(tap)

    return each


@routine
def _maximum_row(
    code: Code,
    fixed: int,
    *,
    source: Pointer,
    source_step: Int,
    result: Pointer,
    result_step: Int,
    offsets: Pointer,
    taps: Int,
    count: Int,
    floats: Int,
) -> None:
    """NaN wins, as in PyTorch."""
    window = _window_loop(code, fixed, offsets, taps)
    with code.range(count) as x, code.range(floats, step=LANES) as lane:
        first = source + (x * source_step + lane)
        best = Register(first[0])
        for offset in window():
            value = first[offset]
            best.value = ((value > best.value) | value.is_nan()).choose(value, best.value)
        result[x * result_step + lane] = best.value


@routine
def _gradient_row(
    code: Code,
    fixed: int,
    *,
    source: Pointer,
    source_step: Int,
    result: Pointer,
    result_step: Int,
    offsets: Pointer,
    taps: Int,
    count: Int,
    floats: Int,
    gradient: Pointer,
    gradient_step: Int,
    sums: Pointer,
) -> None:
    """The first voxel of a window that equals its maximum takes the gradient, as in PyTorch."""
    window = _window_loop(code, fixed, offsets, taps)
    with code.range(count) as x, code.range(floats, step=LANES) as lane:
        first, best = x * source_step + lane, result[x * result_step + lane]
        unclaimed = Register(gradient[x * gradient_step + lane])
        for offset in window():
            wins = source[first + offset].equals(best)
            sums[first + offset] += wins.choose(unclaimed.value, 0)
            unclaimed.value = wins.choose(0, unclaimed.value)


def row_routine(taps: int, *, gradient: bool) -> int:
    return (_gradient_row if gradient else _maximum_row)(taps if taps <= _UNROLLED else 0)


class Maximum(NamedTuple):
    """Rows `first + k * period` up to `band` further, for every k, in every slice."""

    routine: int
    source: View  # the first voxel of every window
    result: View
    offsets: int
    taps: int
    floats: int
    gradient: View  # these two serve the gradient alone
    sums: int  # laid out as the source is
    first: int
    band: int
    period: int


@Driver
def run_bands(job: Any, worker: Any) -> None:
    source, result, gradient = job.source, job.result, job.gradient
    bands = -((job.first - result.height) // job.period)
    while take(worker, bands * result.batch):
        n, top = worker.item // bands, job.first + worker.item % bands * job.period
        for z in range(result.depth):
            for y in range(top, min(top + job.band, result.height)):
                start = voxel(source, n, z, y, 0)
                forward = (start, source.x_step, voxel(result, n, z, y, 0), result.x_step)
                window = (job.offsets, job.taps, result.width, job.floats)
                backward = (voxel(gradient, n, z, y, 0), gradient.x_step, job.sums + start - source.address)
                call(job.routine, forward + window + backward)
