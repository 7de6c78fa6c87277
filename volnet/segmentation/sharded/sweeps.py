"""A pass up the tree: each part settles what it can, and hands the rest to its parent.

Nothing is handed down. A task stores which nodes it joined, and a cell looks its own up in its ancestors.
"""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from volnet.segmentation.budget import LINK_BYTES
from volnet.segmentation.regions import merged_ids
from volnet.segmentation.sharded.nodes import HEIGHT, ID, Grouping
from volnet.segmentation.sharded.steps import Steps, Stored, Table

Children = Callable[[], Iterator[Stored]]


def changes(nodes: np.ndarray, joined: Grouping) -> Table:
    """What a task stores of the `nodes` that it joined to others."""
    changed = np.flatnonzero(np.bincount(joined.places)[joined.places] > 1)
    return {"changed": nodes[changed, ID], "became": joined.places[changed], "joined": joined.nodes}


def handed_up(nodes: np.ndarray, pairs: np.ndarray) -> np.ndarray:
    """The nodes that these pairs name. The pairs are changed to number just those."""
    named = np.zeros(len(nodes), bool)
    named[0] = named[pairs[:, 0]] = named[pairs[:, 1]] = True
    numbers = np.cumsum(named) - 1
    for side in pairs.T:
        side[:] = numbers[side]
    return nodes[named]


def pooled(tables: list[Table]) -> Table:
    """The "nodes" and "rows" of several parts as those of one, with any other columns of the rows."""
    starts = np.cumsum([0, *(len(each["nodes"]) for each in tables)])
    nodes, places = Grouping.of(np.concatenate([each.pop("nodes") for each in tables]))
    for start, each in zip(starts, tables, strict=False):
        for side in each["rows"][:, :2].T:
            side[:] = places[side + start]
    names = list(tables[0])
    return {name: np.concatenate([each.pop(name) for each in tables]) for name in names} | {"nodes": nodes}


class Sweep:
    """`settle(level, part, the tables of its children)` gives a part's table, with its `changes`."""

    def __init__(
        self,
        steps: Steps,
        title: str,
        settle: Callable[[int, int, Children], Table | None],
        weight: float,
    ) -> None:
        self.tree = tree = steps.tree

        def task(level: int, part: int) -> Table | None:
            return settle(level, part, lambda: (self.files[level - 1][i] for i in tree.children(level, part)))

        self.files = [
            steps.add(
                title, tree.parts(level), functools.partial(task, level), weight / 4 if level else weight
            )
            for level in range(len(tree.levels))
        ]

    def ancestors(self, cell: int) -> Iterator[Stored]:
        """The tables of the cell, and of each part above it."""
        return (files[part] for files, part in zip(self.files, self.tree.ancestors[:, cell], strict=True))

    def resolved(self, cell: int, nodes: np.ndarray, *, above: bool = False) -> Grouping:
        """What became of nodes that a cell knew before the sweep, or with `above` after its own task."""
        found = Grouping(nodes, np.arange(len(nodes)))
        for stored in list(self.ancestors(cell))[above:]:
            if len(changed := stored["changed"]):
                at = np.searchsorted(changed, found.nodes[:, ID]).clip(max=len(changed) - 1)
                hits, nodes = changed[at] == found.nodes[:, ID], found.nodes.copy()
                nodes[hits] = stored["joined"][stored["became"][at[hits]]]
                found = found.then(Grouping.of(nodes))
        return found


def _united(nodes: np.ndarray, links: np.ndarray, level: int) -> Table:
    """The closed nodes of each set become one, and only its links to the set's open nodes go up."""
    sets, own = merged_ids(len(nodes) - 1, links), np.arange(len(nodes))
    is_open = nodes[:, HEIGHT] > level
    hubs = np.full(sets.max() + 1, 2 * len(nodes))
    np.minimum.at(hubs, sets, own + len(nodes) * is_open)  # the first closed node, or else the first
    spokes = np.stack([hubs[sets] % len(nodes), own], axis=1)
    joined = Grouping.joining(nodes, spokes[~is_open])
    rows = joined.places[spokes[is_open & (spokes[:, 0] != own)]]
    return changes(nodes, joined) | {"nodes": handed_up(joined.nodes, rows), "rows": rows}


def uniting(steps: Steps, title: str, start: Callable[[int], Table], weight: float) -> Sweep:
    """Union-find. `start` gives a cell's "nodes", and pairs of them as "rows". Its other arrays are kept."""

    def settle(level: int, part: int, children: Children) -> Table:
        if level:
            count = sum(len(child["rows"]) for child in children())
            steps.limit.require(count * LINK_BYTES, f"joining of {count} regions across faces")
            table = pooled([{name: child[name] for name in ("nodes", "rows")} for child in children()])
        else:
            table = start(part)
        return table | _united(table["nodes"], table["rows"], level)

    return Sweep(steps, title, settle, weight)
