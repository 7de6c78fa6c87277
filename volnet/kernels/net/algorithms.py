"""Fast correlation along one axis.

Each algorithm turns `inputs` values and a filter of `taps` into `points` numbers apiece, multiplies
those pairwise, and turns the products into `outputs` results:

    results = Output @ ((Filter @ filter) * (Input @ values))

Applied along y, x and z in turn, the saving multiplies, and so does the rounding error.

- winograd: Toom-Cook evaluation at a few real points (Lavin and Gray 2016). It needs few products, but
  its error grows quickly with the tile.
- plain: one product per tap.
- fourier: the discrete Fourier transform, accurate at any size. It serves all three axes together. Along
  y it makes real values complex, at frequencies shifted by a half so that none is real and half of them
  say everything. Along x and z it takes complex values, as two `parts`. After z, each complex product
  becomes three real ones.
"""

import functools
from dataclasses import dataclass

import numpy as np

# Each is used with both signs, beside infinity and, for an even size, 0. Values near 1 and their reciprocals
# round least.
_WINOGRAD_POINTS = {4: (1.0,), 6: (0.625, 1.5), 7: (0.875, 1.625, 0.375), 8: (1.0, 2.0, 0.5)}
_FOURIER_SIZES = (8, 12, 16, 20, 24, 32, 48, 64)

Stages = tuple[np.ndarray, ...]  # matrices, applied first to last


@dataclass(frozen=True)
class Algorithm:
    family: str
    taps: int
    inputs: int
    axis: str = ""  # of a Fourier transform

    def __str__(self) -> str:
        return f"{self.family}{self.taps}of{self.inputs}{self.axis}"

    @property
    def outputs(self) -> int:
        return self.inputs - self.taps + 1

    @property
    def parts(self) -> int:
        """The floats in each input, tap and output. All real parts come first."""
        return 2 if self.axis in ("x", "z") else 1

    @property
    def points(self) -> int:
        return self.inputs * {"x": 2, "z": 3}.get(self.axis, 1)

    def values(self, role: str) -> int:
        """How many inputs, taps or outputs a role transforms."""
        return {"input": self.inputs, "filter": self.taps, "output": self.outputs}[role.partition("_")[0]]

    def stages(self, role: str) -> Stages:
        """The matrices for "input", "filter" or "output", or for the adjoint of one: "output_adjoint"."""
        name, _, adjoint = role.partition("_")
        stages = _matrices(self)[name]
        return _adjoint(stages) if adjoint else stages

    @functools.cached_property
    def growth(self) -> float:
        """The rounding error relative to that of a plain sum, for uncorrelated values."""
        if self.family != "winograd":
            return 1.0
        values, filters, results = (self.stages(role)[0] ** 2 for role in ("input", "filter", "output"))
        return float(np.sqrt((results @ (values.sum(1) * filters.sum(1))).max() / self.taps))


def real_algorithms(taps: int) -> list[Algorithm]:
    """The plain algorithm for a filter length, and the Winograd ones."""
    fast = [Algorithm("winograd", taps, size) for size in _WINOGRAD_POINTS if size > taps > 1]
    return [Algorithm("plain", taps, taps), *fast]


def fourier_algorithms(taps: int, axis: str) -> list[Algorithm]:
    if taps == 1:
        return [Algorithm("fourier", 1, 2 if axis == "y" else 1, axis)]
    return [Algorithm("fourier", taps, size, axis) for size in _FOURIER_SIZES if taps < size <= 4 * taps]


def _adjoint(stages: Stages) -> Stages:
    return tuple(stage.T for stage in reversed(stages))


@functools.cache
def _matrices(algorithm: Algorithm) -> dict[str, Stages]:
    if algorithm.family == "winograd":
        return _toom_cook(algorithm)
    if algorithm.family == "fourier":
        return _fourier(algorithm)
    identity = np.eye(algorithm.taps)
    return {"input": (identity,), "filter": (identity,), "output": (np.ones((1, algorithm.taps)),)}


def _toom_cook(algorithm: Algorithm) -> dict[str, Stages]:
    pairs = [sign * point for point in _WINOGRAD_POINTS[algorithm.inputs] for sign in (1, -1)]
    points = pairs if algorithm.inputs % 2 else [0.0, *pairs]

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
    size = algorithm.inputs
    spectrum = _complex_spectrum if algorithm.parts == 2 else _half_spectrum

    def stages(count: int, products: list[list[int]]) -> Stages:
        return spectrum(size, count) + ((np.kron(np.eye(size), products),) if algorithm.axis == "z" else ())

    # Correlation needs (a + bi)(c - di). With p = (a + b)c, q = b(c - d) and r = a(c + d),
    # that is (p - q) + (p - r)i.
    *first, last = stages(algorithm.taps, [[1, 0], [1, -1], [1, 1]])
    return {
        "input": stages(size, [[1, 1], [0, 1], [1, 0]]),
        "filter": (*first, last * (2 if algorithm.axis == "y" else 1) / size),
        "output": _adjoint(stages(algorithm.outputs, [[1, 1], [-1, 0], [0, -1]])),
    }


def _waves(frequencies: np.ndarray, size: int, count: int) -> np.ndarray:
    """For each frequency, the real and the imaginary part of exp(-2 pi i f j / size) for j below `count`."""
    angles = 2 * np.pi * np.outer(frequencies, np.arange(count)) / size
    return np.stack([np.cos(angles), -np.sin(angles)], axis=1).reshape(-1, count)


def _half_spectrum(size: int, count: int) -> Stages:
    """Of `count` real values, padded to `size`."""
    return (_waves(np.arange(size // 2) + 0.5, size, count),)


def _complex_spectrum(size: int, count: int) -> Stages:
    """Of `count` complex values: the spectra of both parts, and then their sum at each frequency f and -f."""
    waves = _waves(np.arange(size // 2 + 1), size, count)
    joined = np.zeros((size, 2, 2, len(waves)))  # frequency and part, from part and wave
    for frequency in range(size):
        wave, sign = (2 * frequency, 1) if 2 * frequency <= size else (2 * (size - frequency), -1)
        joined[frequency, :, :, wave] = [[1, 0], [0, 1]]
        joined[frequency, :, :, wave + 1] = [[0, -sign], [sign, 0]]
    needed = np.abs(waves).max(1) > 1e-9
    return np.kron(np.eye(2), waves[needed]), joined[..., needed].reshape(2 * size, -1)
