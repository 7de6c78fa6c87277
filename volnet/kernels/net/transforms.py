"""The transforms of `algorithms`, as routines over vectors of channels."""

from typing import Any

import numpy as np

from volnet.kernels.net.algorithms import Algorithm
from volnet.kernels.net.jobs import routine
from volnet.kernels.net.vectors import LANES, Code, Int, Pointer, Vector

_AHEAD = 64  # floats to prefetch in the ring of a Fourier transform, which outgrows the nearer caches


def multiply_by(matrix: np.ndarray, values: list[Any]) -> list[Any]:
    """`matrix @ values` in few operations. A row of zeros gives None.

    Two columns, or two rows, that differ only in signs share their work through a sum and a difference.
    Repeating that butterfly on the halves that it leaves factors a Fourier matrix into an FFT, and pairs
    the points p and -p of a Winograd one.
    """
    matrix = matrix.round(12)
    if pairs := _twin_rows(matrix.T):
        values = list(values)
        for i, j in pairs:
            values[i], values[j] = values[i] + values[j], values[i] - values[j]
        return multiply_by(_split_twins(matrix.T, pairs).T, values)
    if pairs := _twin_rows(matrix):
        results = multiply_by(_split_twins(matrix, pairs), values)
        for i, j in pairs:
            parts = [results[i], results[j]]
            results[i], results[j] = (_weighted_sum(np.array([1, sign]), parts) for sign in (1, -1))
        return results
    return [_weighted_sum(row, values) for row in matrix]


def _twin_rows(matrix: np.ndarray) -> list[tuple[int, int]]:
    """Disjoint pairs of rows that are equal but for signs, and long enough for a butterfly to pay."""
    waiting: dict[bytes, int] = {}
    pairs = []
    for index, row in enumerate(np.abs(matrix)):
        if np.count_nonzero(row) > 2:
            if (key := row.round(9).tobytes()) in waiting:
                pairs.append((waiting.pop(key), index))
            else:
                waiting[key] = index
    return pairs


def _split_twins(matrix: np.ndarray, pairs: list[tuple[int, int]]) -> np.ndarray:
    """Replace each pair of rows by the part on which they agree and the part on which they differ."""
    split = matrix.copy()
    for i, j in pairs:
        agree = matrix[i] * matrix[j] > 0
        split[i], split[j] = matrix[i] * agree, matrix[i] * ~agree
    return split


def _weighted_sum(weights: np.ndarray, values: list[Any]) -> Any:
    terms = [(float(w), value) for w, value in zip(weights, values, strict=True) if w and value is not None]
    total = None
    for weight, value in sorted(terms, key=lambda term: (term[0] != 1, term[0] != -1)):
        term = value * weight  # LLVM drops a factor of 1 or -1
        total = term if total is None else total + term
    return total


def transformed(code: Code, algorithm: Algorithm, role: str, values: list[Vector]) -> list[Vector]:
    for stage in algorithm.stages(role):
        values = [code.zero() if value is None else value for value in multiply_by(stage, values)]
    return values


@routine
def transform(
    code: Code,
    algorithm: Algorithm,
    role: str,
    values: Pointer,
    value_step: Int,
    part_step: Int,
    first: Int,
    points: Pointer,
    point_step: Int,
    floats: Int,
) -> None:
    """Transform values to points or, for "output" and "filter_adjoint", back. Each has `floats` floats.

    The values lie in a ring of `algorithm.inputs` places, from place `first` on.
    Their imaginary parts lie `part_step` behind the real ones.
    """
    places = [first + i for i in range(algorithm.values(role))]
    ring = [code.choose(place < algorithm.inputs, place, place - algorithm.inputs) for place in places]
    sources = [
        values + (place * value_step + part_step * j) for j in range(algorithm.parts) for place in ring
    ]
    targets = [points + point_step * i for i in range(algorithm.points)]
    if role in ("output", "filter_adjoint"):
        sources, targets = targets, sources
    with code.range(floats, step=LANES) as lane:
        for place in (targets if role == "output" else sources) if algorithm.family == "fourier" else ():
            (place + (lane + _AHEAD)).prefetch()
        results = transformed(code, algorithm, role, [source[lane] for source in sources])
        for target, result in zip(targets, results, strict=True):
            target[lane] = result
