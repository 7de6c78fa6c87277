"""Ids from 1 in scan order, with no table of all segments: each bucket ranks a range of first voxels."""

from collections.abc import Callable

import numpy as np

from volnet.segmentation.sharded.exchange import Exchange, Sent
from volnet.segmentation.sharded.nodes import ID, Grouping
from volnet.segmentation.sharded.steps import Steps, Table

_TITLE = "Numbering"


def _ranked(sent: Table, senders: np.ndarray) -> Table:
    ids, ranks = np.unique(sent["ids"], return_inverse=True)
    return {"ranks": ranks + 1, "count": np.array(len(ids))}


class Numbering:
    """Of the regions that `grouping` gives for each cell. `check` is told how many there are."""

    def __init__(
        self, steps: Steps, grouping: Callable[[int], Grouping], check: Callable[[int], None]
    ) -> None:
        cells, self._check = steps.tree.cells, check

        def send(cell: int) -> Sent:
            nodes, places = grouping(cell)
            return Sent({"ids": nodes[1:, ID]}, nodes[1:, ID] // width, {"places": places})

        width = -(-steps.tree.tiling.box.size // cells)
        self._exchange = Exchange(steps, _TITLE, send, _ranked, weight=1)
        self._offsets = steps.add(_TITLE, 1, self._summed)

    def _summed(self, _: int) -> Table:
        offsets = np.cumsum([0, *self._exchange.counts()])
        self._check(int(offsets[-1]))
        return {"offsets": offsets}

    @property
    def count(self) -> int:
        return int(self._offsets[0]["offsets"][-1])

    def numbers(self, cell: int) -> np.ndarray:
        """The id of each of the cell's elements."""
        kept = self._exchange.kept[cell]
        before = np.repeat(self._offsets[0]["offsets"][:-1], np.diff(kept["starts"]))
        return np.concatenate([[0], before + self._exchange.answers(cell)["ranks"]])[kept["places"]]
