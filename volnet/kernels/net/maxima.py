"""The maximum over a window, pooled or sliding, and its gradient."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from volnet.kernels.net.jobs import Driver, View, call, grid, routine, take
from volnet.kernels.net.vectors import Code, Extent, Grid, Int, Pointer, Register

UNROLLED = 8  # windows of up to this many voxels get a routine of their own


def _window(code: Code, known: list[Int], offsets: Pointer, taps: Int) -> Iterator[Int]:
    """A window's offsets: unrolled where they are `known`, and otherwise in a loop."""
    yield from known
    if not known:
        with code.range(taps) as tap:
            yield offsets.entry(tap)


@routine
def maximum(
    code: Code, unrolled: int, size: Extent, offsets: Pointer, taps: Int, source: Grid, result: Grid
) -> None:
    """NaN wins, as in PyTorch."""
    known = [offsets.entry(tap) for tap in range(unrolled)]
    with code.over(size) as place:
        first = source.at(*place)
        best = Register(first[0])
        for offset in _window(code, known, offsets, taps):
            value = first[offset]
            best.value = ((value > best.value) | value.is_nan()).choose(value, best.value)
        result.at(*place)[0] = best.value


@routine
def maximum_gradient(
    code: Code, unrolled: int, size: Extent, offsets: Pointer, taps: Int, x: Grid, y: Grid, dy: Grid, dx: Grid
) -> None:
    """The first voxel of `x` that equals its window's maximum `y` takes the gradient, as in PyTorch."""
    known = [offsets.entry(tap) for tap in range(unrolled)]
    with code.over(size) as place:
        first, sums, best = x.at(*place), dx.at(*place), y.at(*place)[0]
        unclaimed = Register(dy.at(*place)[0])
        for offset in _window(code, known, offsets, taps):
            wins = first[offset].equals(best)
            sums[offset] += wins.choose(unclaimed.value, 0)
            unclaimed.value = wins.choose(0, unclaimed.value)


class Maximum(NamedTuple):
    """Rows `first + k * period` up to `band` further, for every k, in every slice."""

    routine: int
    offsets: int
    taps: int
    floats: int
    source: View  # the first voxel of every window
    result: View
    gradient: View = View()  # these two serve the gradient alone
    sums: View = View()  # laid out as the source is
    first: int = 0
    band: int = 4
    period: int = 4


@Driver
def run_bands(job: Any, worker: Any) -> None:
    result = job.result
    bands = -((job.first - result.height) // job.period)
    while take(worker, bands * result.batch):
        n, top = worker.item // bands, job.first + worker.item % bands * job.period
        size = min(job.band, result.height - top), result.width, job.floats
        for z in range(result.depth):
            place = n, z, top, 0
            forward = grid(job.source, place) + grid(result, place)
            backward = grid(job.gradient, place) + grid(job.sums, place)
            call(job.routine, (*size, job.offsets, job.taps, *forward, *backward))
