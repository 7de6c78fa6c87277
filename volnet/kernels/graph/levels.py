"""Affinities from 0 to 1, as bytes."""

import numpy as np

from volnet.kernels.graph.running import at, loop, parts, run


@loop
def _round(values: np.ndarray, levels: np.ndarray, least: int, start: int, stop: int) -> None:
    for i in range(start, stop):
        value = values[at(i)]
        levels[at(i)] = max(np.int32(np.rint(value * np.float32(255))), np.int32(least if value > 0 else 0))


def round_to_bytes(values: np.ndarray, least: int) -> np.ndarray:
    """A value above 0 gets at least the level `least`."""
    levels = np.empty(values.shape, np.uint8)
    for floats, out in zip(values, levels, strict=True) if values.itemsize == 2 else [(values, levels)]:
        flat = floats.astype(np.result_type(floats, np.float32), copy=False).reshape(-1)
        run(_round, parts(flat.size), flat, out.reshape(-1), least)
    return levels
