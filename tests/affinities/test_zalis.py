import itertools

import numpy as np
import pytest
from affinity_samples import LONG, NEAREST, cells, edge_list, seeds
from hypothesis import given
from hypothesis import strategies as st

from volnet import InputError, affinities_from_labels, zalis

small_shapes = st.tuples(st.integers(1, 3), st.integers(1, 4), st.integers(1, 5))


def brute_force(edges, labels):
    """Give each pair to the last edge on its best path, by Floyd and Warshall. `edges` come best first."""
    index = {voxel: i for i, voxel in enumerate(np.ndindex(*labels.shape))}
    worst = np.full((labels.size, labels.size), len(edges))
    for rank, (_, u, v) in enumerate(edges):
        worst[index[u], index[v]] = worst[index[v], index[u]] = rank
    for k in range(labels.size):
        worst = np.minimum(worst, np.maximum(worst[:, k, None], worst[k]))
    counts, ids = np.zeros((2, 3, *labels.shape), np.int64), labels.ravel()
    for i, j in itertools.combinations(np.flatnonzero(ids), 2):
        if worst[i, j] < len(edges):
            channel, voxel, _ = edges[worst[i, j]]
            counts[int(ids[i] == ids[j]), channel, *voxel] += 1
    return counts


@given(small_shapes, seeds, st.booleans(), st.sampled_from([None, "voxels", "edges"]), st.booleans())
def test_counts_equal_a_brute_force_search(shape, seed, constrained, masked, ties):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 5, shape).astype(np.uint64) * np.uint64(2**61 + 1)
    affinities = rng.random((3, *shape), np.float32)
    affinities = np.rint(3 * affinities) / 3 if ties else affinities
    mask = masked and rng.random(shape if masked == "voxels" else affinities.shape) < 0.8
    edges = sorted(edge_list(shape, NEAREST), key=lambda edge: -affinities[edge[0]][edge[1]])
    if masked:
        edges = [
            (c, u, v) for c, u, v in edges if (mask[u] and mask[v] if masked == "voxels" else mask[c][u])
        ]
    if constrained:
        true = [(c, u, v) for c, u, v in edges if labels[u] == labels[v] != 0]
        expected = (
            brute_force(true + [e for e in edges if e not in true], labels)[0],
            brute_force(true, labels)[1],
        )
    else:
        expected = brute_force(edges, labels)
    result = zalis(affinities, labels, constrained, mask=mask)
    assert result.merger.dtype == result.splitter.dtype == np.int64
    np.testing.assert_array_equal([result.merger, result.splitter], expected)


@pytest.fixture(params=["2d", "3d", "3d_small", "background"])
def znn(shared, request):
    return np.load(shared / f"znn/cases/zalis_{request.param}.npz")


@pytest.mark.parametrize(("run", "normalization"), [("plain", "none"), ("frac", "frac")])
def test_plain_runs_equal_znns(znn, run, normalization):
    result = zalis(znn["affs"], znn["true_seg"], layout="znn", normalization=normalization)
    ours = {"merger": result.merger, "splitter": result.splitter, "rand_error": result.rand_error}
    ours |= {"TP": result.tp, "TN": result.tn, "FP": result.fp, "FN": result.fn, "num_non_bdr": result.voxels}
    for name, value in ours.items():
        np.testing.assert_allclose(value, znn[f"{run}/{name}"], rtol=1e-5, atol=1e-9, err_msg=name)


def test_constrained_passes_equal_znns(znn):
    result = zalis(znn["affs"], znn["true_seg"], True, layout="znn")
    np.testing.assert_array_equal(result.merger, znn["full_merger_pass/merger"])
    np.testing.assert_array_equal(result.splitter, znn["full_splitter_pass/splitter"])
    assert (result.fp, result.tn) == (znn["full_merger_pass/FP"], znn["full_merger_pass/TN"])
    assert (result.tp, result.fn) == (znn["full_splitter_pass/TP"], znn["full_splitter_pass/FN"])


@pytest.mark.parametrize("normalization", ["none", "frac", "num", "pair"])
def test_weights_equal_znns(znn, normalization):
    result = zalis(znn["affs"], znn["true_seg"], layout="znn", normalization=normalization)
    np.testing.assert_allclose(result.weights, znn[f"weight/{normalization}"], rtol=1e-5, atol=1e-12)


def test_a_map_weighs_the_voxels_that_set_its_edges(znn):
    interior, labels = znn["boundary_map"].clip(0, 1), znn["true_seg"]
    edges = zalis(znn["boundary_map_affs"][::-1], labels)
    expected = np.zeros(labels.shape, np.int64)
    for channel, u, v in edge_list(labels.shape, NEAREST):
        expected[u if interior[u] < interior[v] else v] += edges.merger[channel][u]
    np.testing.assert_array_equal(zalis(interior, labels, layout="interior").merger, expected)
    assert zalis(1 - interior, labels, layout="boundary").fp == edges.fp


def test_arms_that_meet_outside_the_patch_are_neither_pulled_nor_pushed():
    labels = np.array([[[1, 0, 1]] * 4])
    affinities = np.random.default_rng(0).random((3, *labels.shape), np.float32)
    assert zalis(affinities, labels).splitter.sum() == 28
    constrained = zalis(affinities, labels, True)
    assert constrained.splitter.sum() == constrained.splitter[1].sum() == 2 * 6
    assert not constrained.merger.any()


def test_2d_arrays_other_offsets_and_other_types_give_the_same_counts():
    labels = cells((1, 11, 13), 5)
    levels = np.random.default_rng(0).integers(0, 256, (6, *labels.shape)).astype(np.uint8)
    expected = zalis(levels[:3], labels, True).weights
    np.testing.assert_array_equal(zalis(levels[1:3, 0], labels[0], True).weights, expected[1:, 0])
    np.testing.assert_array_equal(
        zalis(levels[2:0:-1, 0], labels[0], True, layout="znn").weights, expected[:0:-1, 0]
    )
    floats = levels / 255
    floats.flags.writeable = False
    np.testing.assert_array_equal(
        zalis(floats, labels, True, offsets=LONG).weights, [*expected, *0 * expected]
    )
    forward = np.roll(levels[1:3], -1, axis=-1)
    forward[0] = levels[1]
    weights = zalis(forward, labels, True, offsets=[(0, -1, 0), (0, 0, 1)]).weights
    np.testing.assert_array_equal(weights, [expected[1], np.roll(expected[2], -1, axis=-1)])


@pytest.mark.parametrize("normalization", ["none", "frac", "num", "pair"])
@pytest.mark.parametrize("label", [0, 7])
def test_a_patch_of_one_label_has_finite_weights(label, normalization):
    result = zalis(
        np.zeros((3, 2, 3, 4), np.float32), np.full((2, 3, 4), label), True, normalization=normalization
    )
    assert np.isfinite(result.weights).all() and not result.merger.any()
    assert result.weights.any() == bool(label)


def test_counts_beyond_32_bits_are_exact():
    labels = np.ones((10, 120, 125), np.uint8)
    labels[5:] = 2
    result = zalis(affinities_from_labels(labels), labels, True)
    assert result.merger.max() == result.tn == 75_000**2
    assert (result.tp, result.rand_error) == (75_000 * 74_999, 0)


def test_bad_input_is_refused():
    affinities, labels = np.zeros((3, 2, 3, 4), np.float32), np.ones((2, 3, 4), int)
    with pytest.raises(InputError, match="logits"):
        zalis(affinities - 100, labels)
    with pytest.raises(InputError, match="transposed"):
        zalis(affinities, labels.T)
    with pytest.raises(InputError, match='Did you mean "pair"'):
        zalis(affinities, labels, normalization="pairs")
