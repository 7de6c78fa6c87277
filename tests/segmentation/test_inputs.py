"""Every method on affinities as people really keep them."""

import numpy as np
import pytest
from affinity_samples import (
    LONG,
    NEAREST,
    blurred,
    cells,
    has_edge,
    in_scan_order,
    scipy_components,
    seeds,
    shapes,
)
from hypothesis import given

from volnet import InputError, affinities_from_labels, segment
from volnet.kernels.graph import indices

METHODS = ["agglomerate", "components", "watershed", "mutex"]
FORWARD = [(0, 1, 0), (1, 0, 0), (0, 0, 1)]


@pytest.fixture(scope="module")
def levels():
    return blurred(affinities_from_labels(cells()))


@pytest.mark.parametrize("method", METHODS)
@given(shape=shapes, seed=seeds)
def test_the_labels_pieces_come_back_in_every_layout(method, shape, seed):
    rng = np.random.default_rng(seed)
    labels = rng.integers(0, 4, shape) if seed % 2 else cells(shape, 4, seed) * (rng.random(shape) < 0.9)
    true = affinities_from_labels(labels)
    for affinities, options in [
        (true, {}),
        (true.astype(bool), {"layout": "waterz"}),
        (true[::-1], {"layout": "znn"}),
        (1 - true, {"layout": "elf"}),
        (affinities_from_labels(labels, offsets=FORWARD), {"offsets": FORWARD}),
    ]:
        np.testing.assert_array_equal(
            segment(affinities, method=method, **options), scipy_components(true > 0, has_edge(true))
        )


@pytest.mark.parametrize("method", METHODS)
def test_objects_come_back_with_long_range_channels_and_from_maps(method):
    labels = np.pad(np.kron(np.arange(1, 13).reshape(2, 2, 3), np.pad(np.ones((3, 4, 5), int), 1)), 1)
    for affinities, options in [
        (affinities_from_labels(labels, offsets=LONG), {"offsets": LONG}),
        (labels > 0, {"layout": "interior"}),
        ((labels == 0).astype(np.float32)[None], {"layout": "boundary", "offsets": LONG}),
    ]:
        np.testing.assert_array_equal(segment(affinities, method=method, **options), labels)


@pytest.mark.parametrize("method", METHODS)
def test_type_memory_order_and_threads_change_nothing(levels, method):
    expected = segment(levels, method=method, threshold=0.7, threads=1)
    assert expected.dtype == np.uint32 and 3 < expected.max() < expected.size / 4
    np.testing.assert_array_equal(expected, in_scan_order(expected))
    floats = levels / np.float32(255)
    floats.flags.writeable = False
    reversed_view = levels[:, ::-1, :, ::-1].copy()[:, ::-1, :, ::-1]
    for form in (
        floats,
        floats.astype(np.float16),
        floats.astype(">f4"),
        levels / 255,
        np.asfortranarray(levels),
        reversed_view,
    ):
        np.testing.assert_array_equal(segment(form, method=method, threshold=0.7, threads=5), expected)


@pytest.mark.parametrize("method", METHODS)
def test_values_outside_the_mask_or_the_volume_change_nothing(levels, method):
    mask = cells(count=4, seed=3) > 1
    other = np.where(mask, levels, 255 - levels)
    other[0, 0], other[1, :, 0], other[2, :, :, 0] = 255, 255, 255
    labels = segment(levels, method=method, mask=mask)
    np.testing.assert_array_equal(labels > 0, mask)
    np.testing.assert_array_equal(segment(other, method=method, mask=mask), labels)


@pytest.mark.parametrize("method", ["agglomerate", "mutex"])
def test_64_bit_indices_give_the_same_labels(levels, method, monkeypatch):
    expected = segment(levels, method=method)
    monkeypatch.setattr(indices, "NARROW_LIMIT", 0)
    labels = segment(levels, method=method)
    assert labels.dtype == np.uint64
    np.testing.assert_array_equal(labels, expected)


def with_nan(values):
    values[1, 2, 3, 4] = np.nan
    return values


@pytest.mark.parametrize(
    ("spoil", "options", "message"),
    [
        (lambda a: 12 * a - 6, {}, "logits: apply a sigmoid"),
        (lambda a: 255 * a, {}, "divide by 255"),
        (lambda a: (1000 * a).astype(np.uint16), {}, "uint16 up to only 1000.*as floats"),
        (lambda a: (255 * a).astype(np.uint16), {}, "look like bytes"),
        (with_nan, {}, "NaN, first at z,y,x = 2,3,4"),
        (lambda a: np.moveaxis(a, 0, -1), {}, "channels seem to come last.*moveaxis"),
        (lambda a: a[0], {}, "--layout boundary"),
        (lambda a: a[:2], {}, "Give --offsets"),
        (lambda a: a[:, :0], {}, "not empty"),
        (lambda a: a, {"offsets": LONG}, "3 channels for 6 offsets"),
        (lambda a: a, {"offsets": LONG[3:]}, "No offset links neighbouring voxels"),
        (lambda a: a, {"offsets": [[0, 0, 0.5]] * 3}, "cannot read the offsets"),
        (lambda a: a, {"offsets": NEAREST, "layout": "znn"}, "Leave one out"),
        (lambda a: a, {"layout": "boundary"}, "a boundary map has one"),
        (lambda a: a, {"method": "mutx"}, 'Did you mean "mutex"'),
        (lambda a: a, {"threshold": 128}, "from 0 to 1"),
        (lambda a: a, {"threshold": np.nan}, "from 0 to 1"),
        (lambda a: a, {"voxel_size": (4, 0, 4)}, "not a voxel size"),
        (lambda a: a, {"bias": -0.1}, "option of --method mutex"),
        (lambda a: a, {"method": "mutex", "bias": [0, 0]}, "one for each"),
        (lambda a: a, {"mask": np.ones((34, 30, 12))}, "transposed"),
    ],
)
def test_refusals_name_the_cause(levels, spoil, options, message):
    with pytest.raises(InputError, match=message):
        segment(spoil(levels / np.float32(255)), **options)


@pytest.mark.parametrize("dtype", ["u1", "u2", ">u2"])
def test_integers_that_hold_only_0_and_1_are_certainties(dtype):
    true = affinities_from_labels(cells())
    np.testing.assert_array_equal(segment(true.astype(dtype)), segment(true))
