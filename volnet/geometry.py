"""Sizes and half-open boxes of voxels, always in z, y, x order."""

import contextlib
import math
import operator
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction

from volnet.errors import InputError

Triple = tuple[int, int, int]
Spacing = tuple[float, float, float]


def triple(values: int | Iterable[int]) -> Triple:
    """Three Python integers, from three or from one that stands for all."""
    z, y, x = values if hasattr(values, "__iter__") else (values,) * 3  # thrice as quick as `isinstance`
    return operator.index(z), operator.index(y), operator.index(x)


def spacing(values: float | Iterable[float]) -> Spacing:
    """Three Python floats, from three numbers or from one that stands for all."""
    z, y, x = values if isinstance(values, Iterable) else (values,) * 3
    return float(z), float(y), float(x)


def split_numbers(given: object) -> list[str]:
    """The parts of text such as `40,4,4`, `[40, 4, 4]` or `40x4x4`, of a sequence, or of one number."""
    if isinstance(given, Iterable) and not isinstance(given, str):
        return [part for each in given for part in split_numbers(each)]
    return re.split(r"\s*,\s*|(?<=[0-9.])\s*[xX]\s*(?=[-+.0-9])|\s+", str(given).strip(" \t\n[]()"))


def parse_triple(given: object, *, minimum: int = 1) -> Triple:
    """Read whole numbers as `z,y,x`, or one for all three."""
    parts = split_numbers(given)
    if len(parts) not in (1, 3) or not all(re.fullmatch(r"[-+]?[0-9]{1,18}", part) for part in parts):
        raise InputError(f'"{given}" is not a size. Give whole numbers as z,y,x, or one for all three.')
    values = triple(int(part) for part in parts * (3 // len(parts)))
    if min(values) < minimum:
        raise InputError(f'"{given}" is too small. Each of z,y,x must be at least {minimum}.')
    return values


def parse_voxel_size(given: object) -> Spacing:
    """Read `z,y,x` in nm, or one number for all three."""
    parts = split_numbers(given.strip().removesuffix("nm") if isinstance(given, str) else given)
    with contextlib.suppress(ValueError):
        z, y, x = map(float, parts * 3 if len(parts) == 1 else parts)
        if all(0 < size < math.inf for size in (z, y, x)):
            return z, y, x
    raise InputError(f'"{given}" is not a voxel size. Give positive numbers in nm as z,y,x, like 40,4,4.')


def format_shape(shape: Iterable[float]) -> str:
    """A shape as messages show it: `18 x 40 x 40`."""
    return " x ".join(f"{size:g}" if isinstance(size, float) else str(size) for size in shape)


def format_position(voxel: Iterable[int]) -> str:
    """A voxel as messages show it: `z,y,x = 3,40,12`."""
    return "z,y,x = " + ",".join(map(str, voxel))


@dataclass(frozen=True)
class Box:
    """The voxels from `start` up to, and not including, `stop`. It may reach outside a volume."""

    start: Triple
    stop: Triple

    @classmethod
    def of(cls, shape: Iterable[int], start: int | Iterable[int] = 0) -> "Box":
        """The box of a shape, with its first voxel at `start`."""
        return cls((0, 0, 0), triple(shape)).shift(start)

    @property
    def shape(self) -> Triple:
        z, y, x = map(operator.sub, self.stop, self.start)
        return triple((max(z, 0), max(y, 0), max(x, 0)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def shift(self, by: int | Iterable[int]) -> "Box":
        by = triple(by)
        return Box(triple(map(operator.add, self.start, by)), triple(map(operator.add, self.stop, by)))

    def grow(self, before: int | Iterable[int], after: int | Iterable[int] | None = None) -> "Box":
        before = triple(before)
        after = before if after is None else triple(after)
        return Box(triple(map(operator.sub, self.start, before)), triple(map(operator.add, self.stop, after)))

    def intersect(self, other: "Box") -> "Box":
        """The voxels in both. Its `size` is 0 where there are none."""
        start = triple(map(max, self.start, other.start))
        return Box(start, triple(map(max, start, map(min, self.stop, other.stop))))

    def union(self, other: "Box") -> "Box":
        """The least box that holds both."""
        return Box(triple(map(min, self.start, other.start)), triple(map(max, self.stop, other.stop)))

    def part_around(self, middle: "Box", shape: Iterable[int]) -> "Box":
        """A box of `shape` that is centred on `middle`, but moved and cut to lie within this one."""
        size = triple(map(min, shape, self.shape))
        centred = ((a + b - n) // 2 for a, b, n in zip(middle.start, middle.stop, size, strict=True))
        last = map(operator.sub, self.stop, size)
        return Box.of(size, map(min, map(max, centred, self.start), last))

    def scaled(self, ratios: Sequence[Fraction | int]) -> "Box":
        """The voxels that it touches on a grid with `ratios` times as many."""
        start, stop = (map(operator.mul, corner, ratios) for corner in (self.start, self.stop))
        return Box(triple(map(math.floor, start)), triple(map(math.ceil, stop)))

    def contains(self, other: "Box") -> bool:
        return self.intersect(other) == other

    def relative_to(self, outer: "Box") -> "Box":
        """This box, counted from the first voxel of `outer`."""
        return self.shift(map(operator.neg, outer.start))

    @property
    def slices(self) -> tuple[slice, slice, slice]:
        """An index for the last three axes of an array: `array[..., *box.slices]`."""
        z, y, x = map(slice, self.start, self.stop)
        return z, y, x

    def __str__(self) -> str:
        return ",".join(f"{a}:{b}" for a, b in zip(self.start, self.stop, strict=True))


def parse_region(text: str, shape: Triple) -> Box:
    """Read `z0:z1,y0:y1,x0:x1` inside a volume of `shape`. A bound left out is the volume's own."""
    ranges = [re.fullmatch(r"\s*([0-9]{0,18})\s*:\s*([0-9]{0,18})\s*", part) for part in text.split(",")]
    bounds = [match.groups() for match in ranges if match]
    if len(ranges) != 3 or len(bounds) != 3:
        raise InputError(f'"{text}" is not a region. Write z0:z1,y0:y1,x0:x1, in voxels from 0.')
    box = Box(
        triple(int(low or 0) for low, _ in bounds),
        triple(int(high or size) for (_, high), size in zip(bounds, shape, strict=True)),
    )
    if box.size == 0:
        raise InputError(f"The region {box} is empty. Each range must end after it starts.")
    if not Box.of(shape).contains(box):
        raise InputError(f"The region {box} reaches outside the volume. Keep it within {Box.of(shape)}.")
    return box
