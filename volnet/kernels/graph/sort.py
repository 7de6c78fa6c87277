"""A stable, parallel radix sort of unsigned keys, from the lowest digit up."""

import numpy as np

from volnet.kernels.graph.running import loop, parts, run

DIGIT_BITS = 11  # the write positions of all 2,048 buckets stay in the nearest cache
_DIGIT = np.uint64(2**DIGIT_BITS - 1)


@loop
def _count(keys: np.ndarray, shift: int, counts: np.ndarray) -> None:
    for i in range(len(keys)):
        counts[(np.uint64(keys[i]) >> np.uint64(shift)) & _DIGIT] += 1


@loop
def _scatter(
    keys_out: np.ndarray,
    values_out: np.ndarray,
    shift: int,
    keys: np.ndarray,
    values: np.ndarray,
    places: np.ndarray,
) -> None:
    for i in range(len(keys)):
        digit = (np.uint64(keys[i]) >> np.uint64(shift)) & _DIGIT
        place = places[digit]
        places[digit] = place + 1
        keys_out[place] = keys[i]
        values_out[place] = values[i]


def sort_by_key(keys: np.ndarray, values: np.ndarray) -> np.ndarray:
    """The values in rising order of their keys. Both arrays are used as scratch space."""
    spare_keys, spare_values = np.empty_like(keys), np.empty_like(values)
    spans = [slice(*part) for part in parts(len(keys))]
    for shift in range(0, int(keys.max(initial=0)).bit_length(), DIGIT_BITS):
        counts = np.zeros((len(spans), 2**DIGIT_BITS), np.int64)
        run(_count, [(keys[span], shift, row) for span, row in zip(spans, counts, strict=True)])
        # Within a bucket, each thread writes after the threads before it, which keeps ties in order.
        places = np.ascontiguousarray(counts.T.cumsum().reshape(-1, len(spans)).T - counts)
        calls = [(keys[span], values[span], row) for span, row in zip(spans, places, strict=True)]
        run(_scatter, calls, spare_keys, spare_values, shift)
        keys, spare_keys, values, spare_values = spare_keys, keys, spare_values, values
    return values


def falling_keys(values: np.ndarray) -> np.ndarray:
    """Unsigned keys that rise as the values, which are bytes or floats without NaN, fall in size.

    The bits of a float without its sign are in the order of its size, so nothing is rounded.
    """
    if values.dtype == np.uint8:
        return np.subtract(255, values, dtype=np.uint32)
    keys = np.abs(values).view(f"u{values.itemsize}")
    return np.subtract(keys.max(initial=0), keys, out=keys)
