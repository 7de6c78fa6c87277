"""Views, and volumes placed against each other."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from volnet import InputError, write_volume
from volnet.geometry import Box
from volnet.volumes import ArrayVolume, ReadOptions, align, crop, open_volume, read_padded, resolve_region


def triples(low, high):
    return st.tuples(*[st.integers(low, high)] * 3)


@given(triples(1, 4), triples(-12, 8), triples(1, 12), st.sampled_from(["symmetric", "constant"]))
def test_padding_is_numpys(ramp, shape, start, size, mode):
    array, box = ramp((2, *shape)) + 1, Box.of(size, start)
    padded = np.pad(array, [(0, 0)] + [(20, 20)] * 3, mode)
    np.testing.assert_array_equal(
        read_padded(ArrayVolume(array), box, mode), padded[:, *box.shift(20).slices]
    )


@given(triples(1, 3), triples(-1, 3), triples(2, 4))
def test_a_coarser_volume_gives_each_voxel_the_value_at_its_centre(ramp, factor, start, shape):
    size = np.array([40, 4, 5])
    fine = ArrayVolume(np.zeros((5, 6, 7)), voxel_size=size, offset=size * 100)
    coarse = ArrayVolume(ramp(shape) + 1, voxel_size=size * factor, offset=size * np.add(start, 100))
    expected = np.zeros((5, 6, 7))
    for voxel in np.ndindex(5, 6, 7):
        place = np.subtract(voxel, start) // factor
        if all(0 <= at < n for at, n in zip(place, shape, strict=True)):
            expected[voxel] = coarse.array[*place]
    placed, box = align(fine, coarse, resample=True)
    np.testing.assert_array_equal(placed.read(), expected)
    assert expected[box.slices].all()
    assert box.size == np.count_nonzero(expected)


@pytest.mark.parametrize("voxel_size", [None, (40, 4, 5), (3.3, 0.7, 1.14)])
def test_a_crop_finds_its_way_back(ramp, voxel_size):
    whole, box = ArrayVolume(ramp(), voxel_size=voxel_size), Box((1, 2, 3), (4, 6, 5))
    assert resolve_region(whole, None, crop(whole, box)) == box
    placed, covered = align(crop(whole, box), whole)
    np.testing.assert_array_equal(placed.read(), ramp()[box.slices])
    assert covered == Box.of(box.shape)


@pytest.mark.parametrize(
    ("shape", "place", "message"),
    [
        ((7, 6, 5), {}, "transposed.*--axes xyz"),
        ((5, 7, 6), {"voxel_size": 4}, "transposed.*--axes zxy"),
        ((5, 6, 6), {"voxel_size": 4}, "is 5 x 6 x 7, but the array is 5 x 6 x 6"),
        ((5, 6, 7), {"voxel_size": 8}, "voxels of 4 x 4 x 4 nm"),
        ((2, 2, 2), {"voxel_size": 4, "offset": (1, 2, 3)}, "between voxels"),
        ((2, 2, 2), {"voxel_size": 4, "offset": (400, 0, 0)}, "do not overlap"),
    ],
)
def test_what_cannot_be_aligned(ramp, shape, place, message):
    with pytest.raises(InputError, match=message):
        align(ArrayVolume(ramp(), voxel_size=4), ArrayVolume(ramp(shape), **place))


def test_a_given_voxel_size_overrules_the_input_but_not_its_mask(ramp):
    write_volume("v.h5", ramp(), voxel_size=8, offset=(16, 0, 0))
    options = ReadOptions(voxel_size=(4, 4, 4))
    with open_volume("v.h5", options) as first, open_volume("v.h5", options.secondary()) as mask:
        assert (first.info.voxel_size, first.info.offset) == ((4, 4, 4), (8, 0, 0))
        assert (mask.info.voxel_size, mask.info.offset) == ((8, 8, 8), (16, 0, 0))
