"""The regions that a part of the volume knows, as a table of nodes in the order of their ids.

    ID       the flat index of the region's first voxel, so that no table of all regions is needed
    SIZE     its voxels in the whole volume
    HEIGHT   the lowest level of the tree at which one part holds every cell that knows it

Row 0 is the background. A region is open in the parts below its height, where others may know more of it.
"""

from typing import NamedTuple, Self

import numpy as np

from volnet.segmentation.regions import merged_ids

ID, SIZE, HEIGHT = range(3)
BACKGROUND = np.array([[-1, 0, 0]])


class Grouping(NamedTuple):
    """Element `i` of a cell, such as a piece or a fragment, lies in the region `nodes[places[i]]`."""

    nodes: np.ndarray
    places: np.ndarray

    @classmethod
    def of(cls, nodes: np.ndarray) -> Self:
        """From the node of each element. Nodes of one id are alike."""
        order = np.argsort(nodes[:, ID], kind="stable")  # quick on runs that are in order
        ids, places = nodes[order, ID], np.empty(len(nodes), np.int64)
        is_new = np.concatenate([[True], ids[1:] != ids[:-1]])
        places[order] = np.cumsum(is_new) - 1
        return cls(nodes[order[is_new]], places)

    @classmethod
    def joining(cls, nodes: np.ndarray, pairs: np.ndarray) -> Self:
        """The nodes as elements, once these pairs of them are one."""
        places = merged_ids(len(nodes) - 1, pairs).astype(np.int64)
        joined = np.zeros((places.max() + 1, 3), np.int64)
        joined[:, ID] = np.iinfo(np.int64).max
        for column, combine in ((ID, np.minimum), (SIZE, np.add), (HEIGHT, np.maximum)):
            combine.at(joined[:, column], places, nodes[:, column])
        return cls(joined, places)

    def then(self, later: "Grouping") -> "Grouping":
        """Where `later` groups its nodes."""
        return Grouping(later.nodes, later.places[self.places])

    def without_small(self, least: int) -> "Grouping":
        """Regions of fewer voxels join the background."""
        stays = self.nodes[:, SIZE] >= least
        stays[0] = True
        return self.then(Grouping(self.nodes[stays], (np.cumsum(stays) - 1) * stays))
