"""Points as tuples, which stay in registers."""

import numpy as np

from volnet.kernels.graph.running import step

Point = tuple[float, float, float]


@step
def at(rows: np.ndarray, i: int) -> Point:
    return rows[i, 0], rows[i, 1], rows[i, 2]


@step
def put(rows: np.ndarray, i: int, a: Point) -> None:
    rows[i, 0], rows[i, 1], rows[i, 2] = a


@step
def plus(a: Point, b: Point) -> Point:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@step
def minus(a: Point, b: Point) -> Point:
    return a[0] - b[0], a[1] - b[1], a[2] - b[2]


@step
def times(a: Point, factor: float) -> Point:
    return a[0] * factor, a[1] * factor, a[2] * factor


@step
def dot(a: Point, b: Point) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@step
def cross(a: Point, b: Point) -> Point:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@step
def squared(a: Point) -> float:
    return dot(a, a)
