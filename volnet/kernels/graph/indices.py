"""The type of indices and labels. This needs no numba, which a job with nothing to do should not load."""

import numpy as np

NARROW_LIMIT = 2**31 - 1  # the most things that 32-bit indices serve


def index_type(count: int) -> type[np.signedinteger]:
    """The narrowest type that indexes `count` things and leaves the sign free."""
    return np.int32 if count < NARROW_LIMIT else np.int64
