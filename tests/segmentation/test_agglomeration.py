import numpy as np
import pytest
from affinity_samples import LONG, NEAREST, blurred, cells, seeds, shapes, slow_merge
from hypothesis import given
from hypothesis import strategies as st

from volnet import affinities_from_labels, evaluate, segment


@given(
    shapes,
    seeds,
    st.sampled_from([None, None, 0.0, 0.5, 0.75]),
    st.booleans(),
    st.integers(1, 3),
    st.sampled_from([0, 1, 5]),
)
def test_given_fragments_merge_as_in_the_slow_twin(shape, seed, quantile, long_range, threads, favour):
    rng = np.random.default_rng(seed)
    fragments = cells(shape, 25, seed).astype(np.uint64) * (rng.random(shape) < 0.9) * np.uint64(2**58 + 1)
    levels = rng.integers(0, 6, (6, *shape)).astype(np.uint8) * 51  # few values, so many ties
    options = {"quantile": quantile, "long_range": long_range, "threads": threads, "favour_small": favour}
    labels = segment(levels, offsets=LONG, fragments=fragments, threshold=0.6, **options)
    expected = slow_merge(
        fragments, levels, LONG if long_range else NEAREST, floor=0.6, quantile=quantile, favour=favour
    )
    np.testing.assert_array_equal(labels, expected)


@given(seeds, st.sampled_from(["agglomerate", "components", "watershed", "mutex"]), st.integers(2, 12))
def test_small_segments_join_their_best_neighbour(seed, method, min_size):
    levels = np.random.default_rng(seed).integers(0, 256, (3, 3, 5, 6)).astype(np.uint8)
    options = {"method": method, "threshold": 0.7}
    expected = slow_merge(segment(levels, **options), levels, NEAREST, floor=-1, small=min_size)
    labels = segment(levels, min_size=min_size, **options)
    np.testing.assert_array_equal(labels, expected)
    assert np.bincount(labels.ravel())[1:].min() >= min_size


@pytest.mark.parametrize("options", [{}, {"favour_small": 0}, {"favour_small": 4000, "threshold": 0.7}])
def test_small_cells_are_recovered_from_noisy_affinities(options):
    """They have about 1,400 voxels, so to favour 4,000 needs a higher threshold."""
    truth = cells()
    scores = evaluate(segment(blurred(affinities_from_labels(truth)), **options), truth)
    assert scores["voi"] < 0.25


def test_a_higher_threshold_only_splits():
    levels = np.random.default_rng(0).integers(0, 256, (6, 8, 30, 31)).astype(np.uint8)
    coarse, fine = (
        segment(levels, offsets=LONG, long_range=True, favour_small=0, threshold=t) for t in (0.49, 0.52)
    )
    assert fine.max() > coarse.max() > 1
    assert evaluate(fine, coarse)["voi_merge"] == 0


def test_many_contacts_outgrow_the_first_hash_table():
    fragments = np.arange(1, 20 * 30 * 31 + 1).reshape(20, 30, 31)
    truth = cells(fragments.shape)
    true = affinities_from_labels(truth)
    np.testing.assert_array_equal(
        segment(true, fragments=fragments, threads=1), segment(true, method="components", background=-1)
    )
