"""Fast correlation along one axis.

Each algorithm turns `inputs` values and a filter of `taps` into `points` numbers apiece, multiplies
those pairwise, and turns the products into `outputs` results:

    results = Output @ ((Filter @ filter) * (Input @ values))

Applied along z, y and x in turn, the saving multiplies, and so does the rounding error.

- winograd: Toom-Cook evaluation at a few real points (Lavin and Gray 2016). The fewest products, but
  the error grows quickly with the tile.
- fourier: a real discrete Fourier transform, with each complex product done as three real ones. Half
  as many products again, and accurate at any size.
- plain: one product per tap.
"""

import functools
from dataclasses import dataclass

import numpy as np

# Besides 0 and infinity, each is used with both signs. Values near 1 and their reciprocals round least.
_WINOGRAD_POINTS = {4: (1.0,), 6: (0.625, 1.5), 8: (1.0, 2.0, 0.5)}
_FOURIER_SIZES = (8, 12, 16, 24, 32, 48, 64)

Stages = tuple[np.ndarray, ...]  # matrices, applied first to last


@dataclass(frozen=True)
class Algorithm:
    family: str
    taps: int
    inputs: int

    def __str__(self) -> str:
        return f"{self.family}{self.taps}of{self.inputs}"

    @property
    def outputs(self) -> int:
        return self.inputs - self.taps + 1

    @property
    def points(self) -> int:
        return self.inputs // 2 * 3 - 1 if self.family == "fourier" else self.inputs

    def stages(self, role: str) -> Stages:
        """The matrices for "input", "filter" or "output", or for the adjoint of one: "output_adjoint"."""
        name, _, adjoint = role.partition("_")
        stages = _matrices(self)[name]
        return tuple(stage.T for stage in reversed(stages)) if adjoint else stages

    @functools.cached_property
    def growth(self) -> float:
        """The rounding error relative to that of a plain sum, for uncorrelated values."""
        values, filters, results = (
            functools.reduce(lambda done, stage: stage @ done, self.stages(role)) ** 2
            for role in ("input", "filter", "output")
        )
        return float(np.sqrt((results @ (values.sum(1) * filters.sum(1))).max() / self.taps))


@functools.cache
def algorithms(family: str, taps: int) -> tuple[Algorithm, ...]:
    """The family's algorithms for a filter length that need fewer products than the plain one."""
    if family == "plain":
        return (Algorithm("plain", taps, taps),)
    sizes = _WINOGRAD_POINTS if family == "winograd" else [n for n in _FOURIER_SIZES if n <= 4 * taps]
    found = (Algorithm(family, taps, size) for size in sizes if size > taps > 1)
    return tuple(a for a in found if a.points < a.outputs * taps)


@functools.cache
def _matrices(algorithm: Algorithm) -> dict[str, Stages]:
    if algorithm.family == "winograd":
        return _toom_cook(algorithm)
    if algorithm.family == "fourier":
        return _fourier(algorithm)
    identity = np.eye(algorithm.taps)
    return {"input": (identity,), "filter": (identity,), "output": (np.ones((1, algorithm.taps)),)}


def _toom_cook(algorithm: Algorithm) -> dict[str, Stages]:
    points = [0.0, *(sign * point for point in _WINOGRAD_POINTS[algorithm.inputs] for sign in (1, -1))]

    def evaluation(terms: int) -> np.ndarray:
        at_infinity = np.eye(terms)[-1]
        return np.vstack([np.vander(points, terms, increasing=True), at_infinity])

    interpolation = np.linalg.inv(evaluation(algorithm.inputs)).T
    interpolation[np.abs(interpolation) < 1e-12] = 0
    # Each row is scaled to end in 1, which saves a product; the filters take the factor instead.
    scale = np.array([[row[row != 0][-1]] for row in interpolation])
    return {
        "input": (interpolation / scale,),
        "filter": (evaluation(algorithm.taps) * scale,),
        "output": (evaluation(algorithm.outputs).T,),
    }


def _fourier(algorithm: Algorithm) -> dict[str, Stages]:
    size, pairs = algorithm.inputs, algorithm.inputs // 2 - 1
    angles = 2 * np.pi * np.outer(np.arange(1, pairs + 1), np.arange(size)) / size
    cosine_and_sine = np.stack([np.cos(angles), np.sin(angles)], axis=1).reshape(-1, size)
    spectrum = np.vstack([np.ones(size), (-1.0) ** np.arange(size), cosine_and_sine])

    def per_frequency(block: list[list[int]], scale: float = 1) -> np.ndarray:
        """`block` on each complex frequency. The first two rows are real ones, and count half as much."""
        matrix = np.zeros((algorithm.points, size))
        matrix[:2, :2] = np.eye(2) * (1 if scale == 1 else scale / 2)
        matrix[2:, 2:] = np.kron(np.eye(pairs), block) * scale
        return matrix

    # Correlation needs (a + bi)(c - di). With p = (a + b)c, q = b(c - d) and r = a(c + d),
    # that is (p - q) + (p - r)i.
    return {
        "input": (spectrum, per_frequency([[1, 1], [0, 1], [1, 0]])),
        "filter": (spectrum[:, : algorithm.taps], per_frequency([[1, 0], [1, -1], [1, 1]], 2 / size)),
        "output": (per_frequency([[1, 1], [-1, 0], [0, -1]]).T, spectrum[:, : algorithm.outputs].T),
    }
