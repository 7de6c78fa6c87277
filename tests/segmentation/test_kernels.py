"""The kernels' words, pieces and strips, on volumes that are large enough to have several."""

import subprocess
import threading

import numpy as np
import pytest
from affinity_samples import NEAREST, in_scan_order, scipy_components
from scipy import ndimage

from volnet.affinities.edges import edge_ends
from volnet.geometry import Box
from volnet.kernels import compiler
from volnet.kernels.graph import ascent, components, height, pairs, relabelling, running
from volnet.segmentation.compiling import compiling_ahead

SHAPES = [(1, 1, 200), (3, 2, 64), (2, 5, 65), (5, 64, 1), (70, 1, 3), (4, 9, 127)]


@pytest.fixture(params=[1, 5], autouse=True)
def threads(request):
    with running.using_threads(request.param):
        yield request.param


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("cut", [60, 170])
def test_components_cross_words(shape, cut):
    rng = np.random.default_rng(0)
    levels = rng.integers(0, 256, (3, *shape), np.uint8)
    strided = (rng.random((*shape, 2)) < 0.9)[..., 0]
    for mask in (None, strided):
        expected = scipy_components(levels > cut, np.ones(shape, bool) if mask is None else mask)
        np.testing.assert_array_equal(components.label_above(levels, cut, mask), expected)


def test_distances_cross_groups_of_sections(monkeypatch):
    monkeypatch.setattr(height, "_CACHED", 2 * 19 * 37)
    inside = np.random.default_rng(0).random((21, 19, 37)) > 0.0004
    expected = np.rint(ndimage.distance_transform_edt(inside, sampling=(1, 2, 1)) ** 2).clip(0, 255)
    np.testing.assert_array_equal(height.squared_distances(inside, {0: 1, 1: 2, 2: 1}), expected)


def slow_basins(levels, level):
    """For edges that are not 0, and cubic voxels."""
    index = np.arange(level.size).reshape(level.shape)
    moves, strongest = [], np.zeros(level.shape)
    for backward in (True, False):
        for axis, offset in enumerate(NEAREST):
            later, earlier = edge_ends(level.shape, offset)
            here, there = (later, earlier) if backward else (earlier, later)
            moves.append((here, there, levels[axis][later].astype(float), 0.5 if backward else -0.5))
            strongest[here] = np.maximum(strongest[here], levels[axis][later])
    steepest, pointers = np.zeros(level.shape), index.copy()
    for here, there, edges, nudge in moves:
        slope = (level[there].astype(float) - level[here] + nudge) * (edges + 1) ** 4
        better = (slope > steepest[here]) & (strongest[here] - edges < ascent.CLIFF)
        steepest[here][better], pointers[here][better] = slope[better], index[there][better]
    for _ in range(level.size.bit_length()):
        pointers = pointers.take(pointers)
    return in_scan_order(pointers + 1)


@pytest.mark.parametrize("shape", SHAPES)
def test_basins_equal_their_twin(shape):
    rng = np.random.default_rng(0)
    levels = rng.choice(np.uint8([15, 127, 255]), (3, *shape))  # whose slopes need no rounding
    level = ndimage.uniform_filter(rng.integers(0, 50, shape, np.uint16), 5)
    labels = ascent.basins(levels, level, np.array(shape) > 1, (1, 1, 1), None, Box.of(shape))
    np.testing.assert_array_equal(labels, slow_basins(levels, level))


def test_contacts_overlaps_and_sizes_equal_numpys():
    rng = np.random.default_rng(0)
    shape = 3, 7, 12_001
    labels, other = rng.integers(0, 300, (2, *shape), np.int32).repeat(3, axis=-1)[..., : shape[-1]].copy()
    levels = rng.integers(0, 256, (3, *shape), np.uint8)
    counts, totals = np.zeros((2, 300, 300), int)
    for channel, offset in zip(levels, NEAREST, strict=True):
        near, far = edge_ends(shape, offset)
        pair = np.minimum(labels[near], labels[far]), np.maximum(labels[near], labels[far])
        np.add.at(counts, pair, (pair[0] != 0) & (pair[0] != pair[1]))
        np.add.at(totals, pair, channel[near])
    a, b = np.nonzero(counts)
    rows = pairs.contacts(labels, levels, np.array(NEAREST))
    np.testing.assert_array_equal(rows[:, [0, 1, 2, 4]].T, [a, b, counts[a, b], totals[a, b]])

    keys, firsts, counts = np.unique(labels * 300 + other, return_index=True, return_counts=True)
    a, b, found, marks, _ = pairs.overlaps(labels, other, outside=True).T
    expected = np.array([keys, counts, firsts])[:, keys > 0]
    np.testing.assert_array_equal([a * 300 + b, found, pairs.marked_position(marks)], expected)
    np.testing.assert_array_equal(relabelling.label_sizes(labels), [0, *np.bincount(labels.ravel())[1:]])


def test_a_failure_is_raised_once_nothing_runs():
    begun, ended = [], []

    def work(index):
        begun.append(index)
        threading.Event().wait(0.01 * index)
        ended.append(index)
        if index == 1:
            raise KeyError

    with pytest.raises(KeyError):
        running.run(work, [(index,) for index in range(6)])
    assert sorted(begun) == sorted(ended)


def test_only_a_caches_first_job_with_a_spare_thread_compiles_ahead(threads, tmp_path, monkeypatch):
    started, start = [], subprocess.Popen
    monkeypatch.setattr(compiler, "family_folder", lambda _: tmp_path)
    monkeypatch.setattr(subprocess, "Popen", lambda *given, **named: started.append(start(*given, **named)))
    for _ in range(2):
        with compiling_ahead():
            assert [process.wait() for process in started] == [0] * (threads > 1)
