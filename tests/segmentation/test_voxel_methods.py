import numpy as np
import pytest
from affinity_samples import (
    LONG,
    NEAREST,
    blurred,
    cells,
    edge_list,
    has_edge,
    in_scan_order,
    scipy_components,
    seeds,
    shapes,
)
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from volnet import affinities_from_labels, segment
from volnet.kernels.graph import height, running
from volnet.kernels.graph.sort import falling_keys, sort_by_key


@given(shapes, seeds, st.sampled_from([0.0, 0.2, 0.6, 0.8, 1.0]), st.integers(1, 7), st.booleans())
def test_components_equal_scipys(shape, seed, threshold, threads, masked):
    rng = np.random.default_rng(seed)
    levels = rng.integers(0, 6, (3, *shape)).astype(np.uint8) * 51  # many are exactly at the threshold
    mask = rng.random(shape) < 0.8 if masked else None
    expected = scipy_components(levels / 255 > threshold, has_edge(levels) & (True if mask is None else mask))
    for affinities in (levels, levels / np.float32(255), (levels / 255).astype(np.float16)):
        labels = segment(affinities, method="components", threshold=threshold, mask=mask, threads=threads)
        np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize("case", ["2d", "3d", "3d_small", "background"])
def test_components_equal_znns(shared, case):
    znn = np.load(shared / f"znn/cases/zalis_{case}.npz")
    for affinities, threshold, expected in [
        ("true_affs", 0.5, "true_seg"),
        ("affs", 0.5, "seg_default"),
        ("affs", float(znn["seg_threshold"]), "seg_at_threshold"),
    ]:
        labels = segment(
            znn[affinities], method="components", threshold=threshold, layout="znn", singletons="background"
        )
        np.testing.assert_array_equal(labels, znn[expected])


@given(seeds, st.integers(0, 3000), st.integers(1, 4), st.sampled_from([np.uint8, np.float32]))
def test_the_sort_is_stable(seed, count, threads, dtype):
    rng = np.random.default_rng(seed)
    values = rng.choice(rng.random(100) * 255, count).astype(dtype)
    with running.using_threads(threads):
        order = sort_by_key(falling_keys(values), np.arange(count, dtype=np.int32))
    np.testing.assert_array_equal(order, np.argsort(-values.astype(float), kind="stable"))


def slow_mutex(weights, offsets, used):
    shape = weights.shape[1:]
    labels, parted = np.arange(1, weights[0].size + 1).reshape(shape), []
    edges = [edge for edge in edge_list(shape, offsets) if used(*edge)]
    for channel, u, v in sorted(edges, key=lambda edge: -abs(weights[edge[0]][edge[1]])):
        if weights[channel][u] <= 0:
            parted.append((u, v))
        elif not any({labels[a], labels[b]} == {labels[u], labels[v]} for a, b in parted):
            labels[labels == labels[u]] = labels[v]
    return labels


@given(shapes, seeds, st.integers(1, 3))
def test_mutex_with_ties_bias_strides_and_mask_equals_its_twin(shape, seed, threads):
    rng = np.random.default_rng(seed)
    levels, mask = rng.integers(0, 16, (6, *shape)).astype(np.uint8) * 17, rng.random(shape) < 0.9
    weights = levels / 255 - np.array([0.4] * 3 + [0.4 + 0.25] * 3).reshape(6, 1, 1, 1)
    weights = weights.round(12)
    expected = slow_mutex(
        weights,
        LONG,
        lambda c, u, v: (
            mask[u] and mask[v] and (c < 3 or (min(u[1], v[1]) % 2, min(u[2], v[2]) % 3) == (0, 0))
        ),
    )
    options = {"threshold": 0.4, "bias": -0.25, "strides": (1, 2, 3), "mask": mask, "threads": threads}
    labels = segment(levels, method="mutex", offsets=LONG, **options)
    np.testing.assert_array_equal(labels, in_scan_order(expected * mask))


@pytest.mark.parametrize("strides", [(1, 1, 1), (1, 2, 3)])
def test_mutex_equals_mwatersheds(strides):
    mwatershed = pytest.importorskip("mwatershed")
    shape = (6, 7, 12, 17)
    count = np.prod(shape)
    affinities = (
        ((np.random.default_rng(0).permutation(count) + 0.25) / count).reshape(shape).astype(np.float32)
    )
    theirs = mwatershed.agglom(
        affinities.astype(float) - 0.5, LONG, strides=[[1, 1, 1]] * 3 + [list(strides)] * 3
    )
    theirs = np.where(
        theirs == 0, 10**6 + np.arange(theirs.size).reshape(theirs.shape), theirs
    )  # its singletons
    ours = segment(affinities, method="mutex", offsets=LONG, strides=strides)
    assert 1 < ours.max() < ours.size / 4
    np.testing.assert_array_equal(ours, in_scan_order(theirs))


def test_distances_are_euclidean_in_the_voxel_size():
    inside = np.random.default_rng(0).random((9, 41, 45)) > 0.0005
    squared = height.squared_distances(inside, {0: 3, 1: 1, 2: 1})
    expected = np.rint(ndimage.distance_transform_edt(inside, sampling=(3, 1, 1)) ** 2).clip(0, 255)
    np.testing.assert_array_equal(squared, expected)


def test_the_watershed_parts_two_cells_at_a_hole_in_their_membrane():
    labels = np.ones((17, 19, 30), np.uint8)
    labels[:, :, 14:] = 2
    affinities = 0.95 * affinities_from_labels(np.pad(labels, 1))
    affinities[2, 8:10, 9:11, 15] = 0.97
    inner = np.s_[1:-1, 1:-1, 1:-1]
    assert len(np.unique(segment(affinities, method="components")[inner])) == 1
    np.testing.assert_array_equal(in_scan_order(segment(affinities, method="watershed")[inner]), labels)


def test_the_watershed_is_local():
    """A block with enough context has the volume's fragments, or parts of them, in its core."""
    affinities = blurred(affinities_from_labels(cells((6, 20, 120), 30)))
    whole = segment(affinities, method="watershed")[:, :, 45:75]
    block = segment(affinities[..., 20:100], method="watershed")[:, :, 25:55]
    assert len(np.unique(whole)) > 5
    for axis in range(3):
        np.testing.assert_array_equal(np.diff(whole, axis=axis) == 0, np.diff(block, axis=axis) == 0)


def test_fragments_per_section_keep_to_their_section():
    affinities = blurred(affinities_from_labels(cells()))
    labels = segment(affinities, method="watershed", fragments_per_section=True)
    for z, section in enumerate(labels):
        alone = segment(affinities[1:, z : z + 1], method="watershed", offsets=NEAREST[1:])
        np.testing.assert_array_equal(section - labels[:z].max(initial=0), alone[0])
