"""Contacts made whole: each is summed over all cells, and kept by the one that holds its strongest edge."""

from collections.abc import Callable

import numpy as np

from volnet.kernels.graph.pairs import COUNT, MARK, TOTAL, A, B
from volnet.segmentation.sharded.exchange import Exchange, Sent, scattered
from volnet.segmentation.sharded.nodes import HEIGHT, ID
from volnet.segmentation.sharded.steps import Steps, Table


def _summed(sent: Table, senders: np.ndarray) -> Table:
    """The row with a pair's highest MARK gets the sums, and the others a COUNT of 0."""
    rows = sent["rows"]
    order = np.lexsort((-rows[:, MARK], rows[:, B], rows[:, A]))
    firsts = np.flatnonzero(np.diff(rows[order, :2], axis=0, prepend=-1).any(axis=1))
    for column in (rows[:, COUNT], rows[:, TOTAL], *([sent["bins"]] if "bins" in sent else ())):
        totals = np.add.reduceat(column[order], firsts)
        column[:] = 0
        column[order[firsts]] = totals
    return sent | {"rows": rows[:, COUNT:]}


class WholeContacts:
    """`gather` gives a cell's "nodes", a row for each pair in order, perhaps "bins", and more to keep."""

    def __init__(self, steps: Steps, title: str, gather: Callable[[int], Table], weight: float) -> None:
        def send(cell: int) -> Sent:
            table = gather(cell)
            rows, ids, is_open = table["rows"], table["nodes"][:, ID], table["nodes"][:, HEIGHT] > 0
            shared = np.flatnonzero(is_open[rows[:, A]] & is_open[rows[:, B]])
            sent: Table = {name: table[name][shared] for name in ("rows", "bins") if name in table}
            pairs = sent["rows"][:, :2] = ids[sent["rows"][:, :2]]
            buckets = scattered(3 * pairs[:, A] + pairs[:, B], steps.tree.cells)
            return Sent(sent, buckets, table | {"shared": shared})

        self._exchange = Exchange(steps, title, send, _summed, weight=weight)
        self.kept = self._exchange.kept

    def graph(self, cell: int, *, bins: bool = False) -> Table:
        """Its "nodes" and "rows", and if asked any "bins"."""
        kept, answers = self.kept[cell], self._exchange.answers(cell)
        table, shared = {"rows": kept["rows"]}, kept["shared"]
        table["rows"][shared, COUNT:] = answers["rows"]
        if bins and "bins" in kept:
            table["bins"] = kept["bins"]
            table["bins"][shared] = answers["bins"]
        own = table["rows"][:, COUNT] != 0
        return {name: table.pop(name).compress(own, axis=0) for name in list(table)} | {
            "nodes": kept["nodes"]
        }
