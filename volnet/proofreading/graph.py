"""A project's graph: the fragments, their contacts, and a tree of merges that spans each segment.

Agglomeration joins two groups of fragments at each step. The tree has one link for that merge: the best of
the contacts between the groups. So the weakest link on the
way between two fragments is the merge that first joined them, and without it the segment falls into two
parts.
"""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import DTypeLike
from scipy import sparse
from scipy.sparse import csgraph

from volnet.errors import InputError
from volnet.files.atomic import saving
from volnet.kernels import graph as kernels


@dataclass(frozen=True)
class Contacts:
    """The fragments `a` and `b` share `edges` of this `mean` affinity. The strongest is at `place`."""

    a: np.ndarray
    b: np.ndarray
    edges: np.ndarray
    mean: np.ndarray
    peak: np.ndarray
    """The strongest's affinity, in 255ths."""
    place: np.ndarray
    """The flat index of a voxel."""

    @classmethod
    def of(cls, rows: np.ndarray, index: DTypeLike) -> "Contacts":
        """From a table of `kernels.graph.pairs`."""
        a, b, edges, marks, total = rows.T
        mean, peak = total / (255 * edges), (marks >> kernels.pairs.POSITION_BITS) - 1
        numbers = a.astype(index), b.astype(index), edges.astype(np.float32), mean.astype(np.float32)
        return cls(*numbers, peak.astype(np.uint8), kernels.pairs.marked_position(marks))

    def table(self) -> np.ndarray:
        marks = kernels.pairs.remarked(
            (self.peak.astype(np.int64) + 1) << kernels.pairs.POSITION_BITS, self.place
        )
        total = np.rint(self.edges.astype(float) * self.mean * 255)
        return np.stack([self.a, self.b, self.edges, marks, total], axis=1, dtype=np.int64, casting="unsafe")

    def take(self, rows: np.ndarray) -> "Contacts":
        return Contacts(*(column[rows] for column in vars(self).values()))

    def merit(self, sizes: np.ndarray) -> np.ndarray:
        """How well each stands for a larger contact: its area, where weak edges and slivers count little."""
        smaller = np.minimum(sizes[self.a], sizes[self.b])
        return self.edges * np.square(np.square(self.mean + 0.01)) * np.sqrt(smaller, dtype=np.float32)


@dataclass(frozen=True)
class Tree:
    """For each fragment, the link to its `parent`, which is 0 for the largest fragment of a segment.

    The link is the row `contact`, and stands for the merge number `order`. That joined groups of `small` and
    `large` voxels, which shared `edges` of this `mean`.
    """

    parent: np.ndarray
    contact: np.ndarray
    order: np.ndarray
    small: np.ndarray
    large: np.ndarray
    edges: np.ndarray
    mean: np.ndarray


@dataclass(frozen=True)
class Graph:
    """The voxels and the segment of each fragment before any answer, from the fragment 0.

    Contacts are sorted by `a`, and `by_b` sorts them by `b`. `starts` has where each fragment's begin in
    both.
    """

    sizes: np.ndarray
    segments: np.ndarray
    starts: np.ndarray
    by_b: np.ndarray
    contacts: Contacts
    tree: Tree

    @classmethod
    def of(cls, sizes: np.ndarray, segments: np.ndarray, contacts: Contacts, merges: np.ndarray) -> "Graph":
        """From the `merges` that make the segments: pairs of fragments, in order."""
        starts = np.cumsum(
            [np.bincount(ends + 1, minlength=len(sizes) + 1) for ends in (contacts.a, contacts.b)], axis=1
        )
        by_b = np.argsort(contacts.b, kind="stable")
        return cls(sizes, segments, starts, by_b, contacts, _span(sizes, segments, contacts, merges))

    def contacts_of(self, fragments: np.ndarray) -> np.ndarray:
        """The rows with an end among these, each once."""
        own = np.zeros(len(self.sizes), bool)
        own[fragments] = True
        as_a, as_b = (_ranges(starts[fragments], starts[fragments + 1]) for starts in self.starts)
        as_b = self.by_b[as_b]
        return np.concatenate([as_a, as_b[~own[self.contacts.a[as_b]]]])

    def save(self, folder: Path) -> None:
        own = {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        for prefix, columns in {"": own, "contact_": vars(self.contacts), "tree_": vars(self.tree)}.items():
            for name, column in columns.items():
                with saving(folder / f"{prefix}{name}.npy") as file:
                    np.save(file, column)

    @classmethod
    def load(cls, folder: Path) -> "Graph":
        """The arrays are mapped, so the workers of a machine share them."""

        def load(name: str) -> np.ndarray:
            try:
                return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            except (OSError, ValueError, EOFError):
                raise InputError(
                    f"{folder / name}.npy is missing or damaged. Copy the project again, or start a new one "
                    "from the same affinities and copy answers.csv into it."
                ) from None

        contacts = Contacts(*(load(f"contact_{each.name}") for each in dataclasses.fields(Contacts)))
        tree = Tree(*(load(f"tree_{each.name}") for each in dataclasses.fields(Tree)))
        return cls(load("sizes"), load("segments"), load("starts"), load("by_b"), contacts, tree)


def _ranges(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    counts = stops - starts
    return np.arange(counts.sum()) + np.repeat(stops - np.cumsum(counts), counts)


def best_of(groups: np.ndarray, merit: np.ndarray, count: int) -> np.ndarray:
    """For each of `count` groups, the first index with its highest merit, or -1 if it is empty."""
    highest, found = np.zeros(count, merit.dtype), np.full(count, -1)
    np.maximum.at(highest, groups, merit)
    best = np.flatnonzero(merit == highest[groups])[::-1]
    found[groups[best]] = best
    return found


def _span(sizes: np.ndarray, segments: np.ndarray, contacts: Contacts, merges: np.ndarray) -> Tree:
    above, when, sides = _dendrogram(sizes, merges)
    inner = np.flatnonzero((segments[contacts.a] == segments[contacts.b]) & (segments[contacts.a] != 0))
    own = contacts.take(inner)
    merge = _joining_merges(above, when, own.a, own.b)
    edges = np.bincount(merge, own.edges, len(merges))
    mean = np.bincount(merge, own.edges * own.mean, len(merges)) / edges
    link = inner[best_of(merge, own.merit(sizes), len(merges))]

    # A search from the fragment 0, which is linked to each segment's largest, points every link to a root.
    a, b = contacts.a[link], contacts.b[link]
    roots = best_of(segments, sizes, int(segments.max()) + 1)[1:]
    roots = roots[roots > 0]
    ends = np.concatenate([a, roots]), np.concatenate([b, np.zeros_like(roots)])
    links = sparse.csr_array((np.ones(len(ends[0])), ends), (len(sizes),) * 2)
    parent = csgraph.breadth_first_order(links, 0, directed=False)[1].clip(0)
    child = np.where(parent[a] == b, a, b)

    def by_child(values: np.ndarray) -> np.ndarray:
        column = np.zeros(len(sizes), values.dtype)
        column[child] = values
        return column

    columns = link, np.arange(1, len(merges) + 1), *sides.T, edges.astype(np.float32), mean.astype(np.float32)
    return Tree(parent, *map(by_child, columns))


def _dendrogram(sizes: np.ndarray, merges: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Union by size, with no path compression: what each fragment hangs below, and since which merge.

    Also the voxels of each merge's smaller and larger side.
    """
    above, when, voxels = list(range(len(sizes))), [len(merges)] * len(sizes), sizes.tolist()
    sides: list[int] = []
    for merge, (a, b) in enumerate(zip(*merges.T.tolist(), strict=True)):
        while above[a] != a:
            a = above[a]
        while above[b] != b:
            b = above[b]
        if voxels[a] > voxels[b]:
            a, b = b, a
        sides += voxels[a], voxels[b]
        above[a], when[a], voxels[b] = b, merge, voxels[a] + voxels[b]
    return np.array(above), np.array(when), np.array(sides, np.int64).reshape(-1, 2)


def _joining_merges(above: np.ndarray, when: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The merge that first joined each pair. Of the two, the one that was hung earlier climbs."""
    found, left = np.zeros(len(a), np.int64), np.arange(len(a))
    while len(left):
        swap = when[a] > when[b]
        a, b = np.where(swap, b, a), np.where(swap, a, b)
        found[left], a = when[a], above[a]
        apart = a != b
        left, a, b = left[apart], a[apart], b[apart]
    return found
