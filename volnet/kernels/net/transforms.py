"""The transforms of `algorithms`, as routines over vectors of channels."""

from typing import Any

import numpy as np

from volnet.kernels.net.algorithms import Algorithm
from volnet.kernels.net.jobs import routine
from volnet.kernels.net.vectors import LANES, Code, Extent, Grid, Int, Pointer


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


@routine
def transform(
    code: Code,
    algorithm: Algorithm,
    role: str,
    prefetch: str,
    source: Grid,
    target: Grid,
    lines: Int,
    floats: Int,
    part_step: Int,
    first: Int,
    ahead: Int,
) -> None:
    """Transform the first `lines` rows of `source`, whose elements have `floats` floats each.

    On the side that is not points, imaginary parts lie `part_step` behind the real ones.
    Each row of the source is a ring that starts at its element `first`.
    `prefetch` names the side, "source" or "target", that will soon be needed `ahead` floats further on.
    """
    stages = algorithm.stages(role)
    parts = (1, algorithm.parts) if role in ("output", "filter_adjoint") else (algorithm.parts, 1)
    before, after = stages[0].shape[1] // parts[0], len(stages[-1]) // parts[1]
    ring = [source.column * (first + i).wrapped(before) for i in range(before)]
    sources = [offset + part_step * j for j in range(parts[0]) for offset in ring]
    targets = [target.column * i + part_step * j for j in range(parts[1]) for i in range(after)]
    with code.range(lines) as line, code.range(floats, step=LANES) as lane:
        read, write = source.at(line, 0, lane), target.at(line, 0, lane)
        for offset in {"source": sources, "target": targets}.get(prefetch, []):
            ((read if prefetch == "source" else write) + ahead + offset).prefetch()
        values = [read[offset] for offset in sources]
        for stage in stages:
            values = [code.zero() if value is None else value for value in multiply_by(stage, values)]
        for offset, value in zip(targets, values, strict=True):
            write[offset] = value


@routine
def copy_rectangle(code: Code, source: Grid, target: Grid, size: Extent) -> None:
    with code.over(size) as place:
        target.at(*place)[0] = source.at(*place)[0]


@routine
def clear(code: Code, target: Pointer, floats: Int) -> None:
    with code.range(floats, step=LANES) as lane:
        target[lane] = 0.0
