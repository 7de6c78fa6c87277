"""Filters between their taps and their points: three passes, over a chunk of the channels at a time."""

from typing import NamedTuple

from volnet.kernels.net.jobs import parallel
from volnet.kernels.net.packing import Packing, pack_chunk
from volnet.kernels.net.vectors import Code, Int, Pointer


class Pass(NamedTuple):
    """Between `outer` x `values` x `inner` elements and `outer` x `points` x `inner`."""

    routine: int = 0
    outer: int = 0
    values: int = 0  # real and imaginary ones
    parts: int = 0
    points: int = 0
    inner: int = 0


class Passes(NamedTuple):
    """From (y, x, z) taps to points, along one axis after the other. An element has `floats` floats."""

    y: Pass = Pass()
    x: Pass = Pass()
    z: Pass = Pass()
    floats: int = 0
    chunk: int = 0
    point_step: int = 0

    @property
    def scratch(self) -> int:
        return sum(each.outer * each.points * each.inner for each in (self.y, self.x)) * self.chunk


def transform_chunk(
    code: Code,
    passes: Passes,
    taps: tuple[Pointer, int],
    points: Pointer,
    scratch: Pointer,
    left: Int,
    *,
    back: bool,
) -> None:
    """`taps` come with their step. The chunk ends early if fewer floats are `left`."""
    twice = scratch + passes.y.outer * passes.y.points * passes.y.inner * passes.chunk
    stages = [taps, (scratch, passes.chunk), (twice, passes.chunk), (points, passes.point_step)]
    floats = code.min(passes.chunk, left)
    for axis in (2, 1, 0) if back else (0, 1, 2):
        how, (source, source_step), (target, target_step) = passes[:3][axis], *stages[axis : axis + 2]
        value_step, point_step = how.inner * source_step, how.inner * target_step
        part_step = how.values // how.parts * value_step
        with code.range(how.outer) as outer, code.range(how.inner) as inner:
            values = source + (outer * how.values * value_step + inner * source_step)
            results = target + (outer * how.points * point_step + inner * target_step)
            code.call(how.routine, values, value_step, part_step, 0, results, point_step, floats)


@parallel
def transform_filters(
    code: Code,
    piece: Int,
    scratch: Pointer,
    packing: Packing,
    passes: Passes,
    weights: Pointer,
    points: Pointer,
) -> None:
    start, taps = piece * passes.chunk, (scratch + passes.scratch, passes.chunk)
    pack_chunk(code, packing, weights, start, code.min(passes.chunk, passes.floats - start), *taps)
    transform_chunk(code, passes, taps, points + start, scratch, passes.floats - start, back=False)
