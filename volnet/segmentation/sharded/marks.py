"""MARKs that tell the contacts of fragments apart, so that a merge can be traced to the one that it goes by.

Up to three contacts share the voxel of their strongest edge. So each voxel gets four places in a MARK.
"""

import numpy as np

from volnet.kernels.graph.pairs import marked_position, remarked

_PLACES = 4


def widened(marks: np.ndarray) -> np.ndarray:
    return remarked(marks, marked_position(marks) * _PLACES)


def plain(marks: np.ndarray) -> np.ndarray:
    """As `kernels.graph.pairs` has them."""
    return remarked(marks, marked_position(marks) // _PLACES)


def distinct(marks: np.ndarray) -> np.ndarray:
    """The widened marks of a cell's whole contacts, each in a place of its own."""
    order = np.argsort(marks, kind="stable")
    rising, found = marks[order], np.empty_like(marks)
    found[order] = rising - (np.arange(len(marks)) - np.searchsorted(rising, rising)) * (rising > 0)
    return found
