"""What answers do to the segments."""

import networkx as nx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from project_samples import drawn_project, groups

from volnet.proofreading.answers import overruled
from volnet.proofreading.forest import Forest
from volnet.proofreading.starting import make_graph
from volnet.proofreading.trees import sums_below

RING = [[1, 2, 3, 7], [4, 5, 6, 7]]
STRENGTHS = {(1, 2): 0.95, (4, 5): 0.96, (1, 4): 0.97, (2, 5): 0.94, (3, 6): 0.98, (2, 3): 0.7, (5, 6): 0.6}


@pytest.fixture
def ring(tmp_path):
    """Fragments are numbered in scan order, so the drawn 7 is 4, and 4, 5 and 6 are 5, 6 and 7."""
    project = drawn_project(tmp_path, RING, STRENGTHS)
    assert groups(project) == [[1, 2, 3, 5, 6, 7], [4]]
    return project


def test_different_cuts_every_path_at_the_weakest_contacts(ring):
    assert [side.tolist() for side in ring.sides(1, 7)] == [[1, 2, 5, 6], [3, 7]]
    ring.answer(1, 7, False)
    assert groups(ring) == [[1, 2, 5, 6], [3, 7], [4]]
    assert ring.segments[[1, 4]].tolist() == [1, 2]
    assert ring.progress().items() >= {"cuts": 1, "joins": 0, "segments": 3}.items()


def test_a_cut_goes_around_what_is_the_same(ring):
    ring.answer(2, 3, True)
    ring.answer(1, 7, False)
    assert ring.segments[2] == ring.segments[3]
    assert ring.segments[1] != ring.segments[7]


def test_a_join_through_a_third_segment_keeps_different_ones_apart(ring):
    ring.answer(1, 4, False)
    ring.answer(4, 7, True)
    assert groups(ring) == [[1, 2, 5, 6], [3, 4, 7]]
    assert ring.contradictions == []


def test_a_later_cut_keeps_an_earlier_one(ring):
    ring.answer(1, 7, False)
    ring.answer(1, 2, False)
    assert groups(ring) == [[1, 5, 6], [2], [3, 7], [4]]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(1, 2, 1), (2, 1, 0)], {0: 1}),
        ([(1, 2, 0), (1, 2, 1), (1, 2, 0)], {1: 2}),
        ([(1, 2, 1), (2, 3, 1), (1, 3, 0)], {0: 2}),
        ([(1, 3, 0), (1, 2, 1), (2, 3, 1)], {0: 1}),
        ([(1, 2, 1), (1, 2, 1), (2, 3, 0), (1, 3, 0)], {}),
    ],
)
def test_the_later_of_contradictory_answers_counts(rows, expected):
    assert overruled(np.array(rows)) == expected


def random_graph(seed, count=14):
    """A grid of fragments in a few segments, and one in none."""
    rng, grid = (
        np.random.default_rng(seed),
        nx.convert_node_labels_to_integers(nx.grid_2d_graph(2, count // 2), 1),
    )
    pairs = np.array(sorted(map(sorted, grid.edges)))
    edges, levels = rng.integers(1, 9, len(pairs)), rng.integers(1, 255, len(pairs))
    kept = nx.Graph(pairs[(levels > 90) & (pairs[:, 1] != count)].tolist())
    kept.add_nodes_from(range(1, count))
    segments = np.zeros(count + 1, np.int64)
    for number, members in enumerate(nx.connected_components(kept), 1):
        segments[list(members)] = number
    rows = np.column_stack([pairs, edges, (levels + 1) << 54, edges * levels])
    return make_graph(np.append(0, rng.integers(1, 99, count)), segments, rows, 10)


def slow_standing(rows):
    standing, last = [], {frozenset(row[:2]): row[2] for row in rows}
    for row in reversed(rows):
        trial, sets = [row, *standing], nx.utils.UnionFind()
        for a, b, same in trial:
            sets.union(*(a, b)[: 1 + same])
        if last[frozenset(row[:2])] == row[2] and all(same or sets[a] != sets[b] for a, b, same in trial):
            standing = trial
    return standing


def slow_segments(graph, standing):
    trees = nx.empty_graph(range(1, len(graph.sizes)))
    trees.add_weighted_edges_from(
        (f, up, graph.tree.order[f]) for f, up in enumerate(graph.tree.parent) if up
    )
    for count, (a, b, same) in enumerate(standing, 1):
        if same:
            trees.add_edge(a, b, weight=-1)
            trees = nx.minimum_spanning_tree(trees)
        for x, y, alike in standing[:count]:
            if not alike and nx.has_path(trees, x, y):
                path = nx.utils.pairwise(nx.shortest_path(trees, x, y))
                trees.remove_edge(*max(path, key=lambda edge: trees.edges[edge]["weight"]))
    return sorted(map(sorted, nx.connected_components(trees)))


ROWS = st.tuples(st.integers(1, 14), st.integers(1, 14), st.integers(0, 1)).filter(
    lambda row: row[0] != row[1]
)


@given(st.integers(0, 99), st.lists(st.lists(ROWS, min_size=1, max_size=12), min_size=1, max_size=3))
def test_segments_equal_a_slow_replay_whatever_came_before(seed, files):
    graph = random_graph(seed)
    forest = Forest(graph)
    for rows in (file[:count] for file in files for count in (*range(1, len(file) + 1), len(file) // 2 + 1)):
        standing = np.delete(np.array(rows), list(overruled(np.array(rows))), axis=0)
        assert list(map(tuple, standing.tolist())) == slow_standing(rows)
        forest.follow(standing)
        found = forest.segments
        parts = sorted(np.flatnonzero(found[1:] == each).__add__(1).tolist() for each in set(found[1:]))
        assert parts == slow_segments(graph, standing.tolist())
        assert np.array_equal(found, Forest(graph).with_answers(standing))
        untouched = ~np.isin(graph.segments, graph.segments[standing[:, :2]])
        assert np.array_equal(found[untouched], graph.segments[untouched])
        assert not np.isin(found[~untouched], found[untouched & (found != 0)]).any()


@given(st.integers(0, 99))
def test_the_trees_span_the_segments_and_sum_up(seed):
    graph = random_graph(seed)
    tree, contacts = graph.tree, graph.contacts
    linked = np.flatnonzero(tree.parent)
    ends = np.column_stack([contacts.a, contacts.b])[tree.contact[linked]]
    assert np.array_equal(ends, np.sort(np.column_stack([linked, tree.parent[linked]])))
    inner = graph.segments[contacts.a] == graph.segments[contacts.b]
    assert tree.edges.sum() == contacts.edges[inner].sum()
    links = nx.empty_graph(len(graph.sizes), nx.DiGraph)
    links.add_edges_from(zip(tree.parent[linked], linked, strict=True))
    expected = [graph.sizes[[node, *nx.descendants(links, node)]].sum() for node in range(len(graph.sizes))]
    assert sums_below(tree.parent, graph.sizes).tolist() == expected
