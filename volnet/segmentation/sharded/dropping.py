"""Which objects stay, with no table of them all: runs of written blocks count, and buckets of ids decide."""

from collections.abc import Callable

import numpy as np

from volnet.jobs.tiling import Tiling
from volnet.segmentation.dropping import DropOptions
from volnet.segmentation.sharded.exchange import Exchange, Sent, scattered
from volnet.segmentation.sharded.steps import Steps, Table
from volnet.volumes import Volume


class Dropping:
    def __init__(
        self, steps: Steps, options: DropOptions, labels: Callable[[], Volume], written: Tiling
    ) -> None:
        self._run = run = -(-len(written) // steps.tree.cells)
        runs = -(-len(written) // run)

        def count(index: int) -> Sent:
            found = options.tally(labels(), written, range(len(written))[index * run : (index + 1) * run])
            found["touching"] = np.isin(found["ids"], found["touching"])
            return Sent(found, scattered(found["ids"], runs), {"ids": found["ids"]})

        def decide(sent: Table, senders: np.ndarray) -> Table:
            ids, which = np.unique(sent["ids"], return_inverse=True)
            sizes, touching = (np.bincount(which, sent[name], len(ids)) for name in ("sizes", "touching"))
            stays = options.stays(ids, sizes, touching > 0)
            return {"stays": stays[which], "count": stays.sum()}

        self._exchange = Exchange(steps, "Counting objects", count, decide, count=runs, weight=8)

    def kept(self, block: int) -> np.ndarray:
        """Ids that stay, in rising order. Those of this written block are among them."""
        run = block // self._run
        return self._exchange.kept[run]["ids"][self._exchange.answers(run)["stays"]]

    @property
    def count(self) -> int:
        return sum(self._exchange.counts())
