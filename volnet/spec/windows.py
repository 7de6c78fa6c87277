"""How an edge maps voxels to voxels along one axis. All of a net's geometry is built from these."""

from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple


class Length(NamedTuple):
    """A node's length along an axis, `slope * n + extra`, where the first input's length is `n`."""

    slope: Fraction
    extra: Fraction

    def at(self, n: Fraction | int) -> Fraction:
        return self.slope * n + self.extra


FIRST, SINGLE = Length(Fraction(1), Fraction(0)), Length(Fraction(0), Fraction(1))


@dataclass(frozen=True)
class Window:
    """Each output voxel reads `span` input voxels, and the next one starts `stride` further on.

    The input is first padded by `before` and `after`. A negative padding crops.

        before = 1, span = 3, stride = 2:      . a b c d e f
                                               |-0-|   |-2-|
                                                   |-1-|
    """

    span: int = 1
    stride: int = 1
    before: int = 0
    after: int = 0
    dropped: int = 0
    """Voxels left over after the last window at every size that the net takes."""

    @classmethod
    def same(cls, span: int, stride: int) -> "Window":
        """Padded so that `n` voxels give `n / stride`."""
        before = max(span - stride, 0) // 2
        return cls(span, stride, before, span - stride - before)

    @property
    def _lost(self) -> int:
        return self.span - self.stride - self.before - self.after

    def size(self, n: int) -> int:
        """The output's length. Voxels that do not fill a last window are dropped."""
        return (n - self._lost) // self.stride

    def forward(self, length: Length) -> Length:
        return Length(length.slope / self.stride, (length.extra - self._lost - self.dropped) / self.stride)

    def backward(self, length: Length) -> Length:
        return Length(length.slope * self.stride, length.extra * self.stride + self._lost + self.dropped)

    def reads(self, start: int, stop: int) -> tuple[int, int]:
        """The input voxels that a range of output voxels depends on."""
        return start * self.stride - self.before, (stop - 1) * self.stride - self.before + self.span

    def padded(self, first: int, last: int) -> tuple[int, int]:
        """How many voxels at each end of the output depend on padding, given how many of the input do."""
        reach = first + self.before, last + self.after - self.dropped
        return max(-(-reach[0] // self.stride), 0), max(-(-reach[1] // self.stride), 0)


class Spread(Window):
    """The transpose of a window: each input voxel reaches `span` outputs, and the ends are then trimmed."""

    def size(self, n: int) -> int:
        return n * self.stride + self._lost

    def forward(self, length: Length) -> Length:
        return super().backward(length)

    def backward(self, length: Length) -> Length:
        return super().forward(length)

    def reads(self, start: int, stop: int) -> tuple[int, int]:
        first, last = start + self.before, stop - 1 + self.before
        return (first - self.span) // self.stride + 1, last // self.stride + 1

    def padded(self, first: int, last: int) -> tuple[int, int]:
        overlap = self.span - self.stride
        reach = first * self.stride + overlap - self.before, last * self.stride + overlap - self.after
        return max(reach[0], 0), max(reach[1], 0)


class Collapse(Window):
    """The whole axis becomes one voxel."""

    def size(self, n: int) -> int:
        return 1

    def forward(self, length: Length) -> Length:
        return SINGLE
