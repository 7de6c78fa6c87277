import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from inference_samples import ramp

from volnet import InputError
from volnet.geometry import Box
from volnet.inference.images import statistics
from volnet.inference.images.scaling import measure_scaling, read_normalized
from volnet.spec.normalization import Normalization
from volnet.volumes import ArrayVolume

IMAGE = np.stack([ramp((5, 7, 9)), ramp((5, 7, 9), seed=1) // 2])


def normalized(array, method, box=None, **options):
    volume = ArrayVolume(array, name="em.h5")
    scaling = measure_scaling(volume, Normalization.model_validate(method), **options)
    return read_normalized(volume, scaling, box or volume.info.box)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(statistics, "piece_shape", lambda *_: (2, 3, 4))


@pytest.mark.parametrize(("method", "axes"), [("section", (2, 3)), ("volume", (1, 2, 3))])
def test_tiles_add_up_to_the_mean_and_deviation(small_tiles, method, axes):
    expected = (IMAGE - IMAGE.mean(axes, keepdims=True)) / IMAGE.std(axes, keepdims=True)
    np.testing.assert_allclose(normalized(IMAGE, method), expected, atol=1e-5)
    far_from_zero = IMAGE.astype(np.int32) + 2**30
    np.testing.assert_allclose(normalized(far_from_zero, method), expected, atol=1e-5)


def test_ranges_go_to_minus_one_and_one(small_tiles):
    low, high = IMAGE.min((1, 2, 3), keepdims=True), IMAGE.max((1, 2, 3), keepdims=True)
    np.testing.assert_allclose(normalized(IMAGE, "Range"), (IMAGE - low) / (high - low) * 2 - 1, atol=1e-6)
    np.testing.assert_allclose(normalized(IMAGE, {"range": [0, 200]}), IMAGE / 100 - 1, atol=1e-6)
    np.testing.assert_array_equal(normalized(IMAGE, "none"), IMAGE)


@pytest.mark.parametrize("level", [0, 0.1, 255])
def test_a_blank_section_becomes_zero(small_tiles, level):
    image = IMAGE.astype(float)
    image[:, 2] = level
    values = normalized(image, "section")
    assert np.isfinite(values).all()
    assert not values[:, 2].any()


@given(st.integers(-12, 12), st.integers(1, 14))
def test_a_box_beyond_the_volume_is_mirrored_with_its_own_sections_scaling(start, depth):
    box = Box.of((depth, 12, 4), (start, -3, 7))
    padded = np.pad(normalized(IMAGE, "section"), [(0, 0), (30, 30), (30, 30), (30, 30)], "symmetric")
    values = normalized(IMAGE, "section", box, needed=box)
    np.testing.assert_array_equal(values, padded[:, *box.shift(30).slices])


def test_only_voxels_in_the_mask_count_but_a_section_that_it_misses_is_measured_whole(small_tiles):
    image, mask = IMAGE[0], np.zeros((5, 7, 9), bool)
    mask[1:4, 3:, :6] = True
    inside = normalized(image, "volume", mask=ArrayVolume(mask))[0][mask]
    np.testing.assert_allclose([inside.mean(), inside.std()], [0, 1], atol=1e-5)
    for values, marked in zip(normalized(image, "section", mask=ArrayVolume(mask))[0], mask, strict=True):
        counted = values[marked] if marked.any() else values
        np.testing.assert_allclose([counted.mean(), counted.std()], [0, 1], atol=1e-5)
    with pytest.raises(InputError, match="mask is 0 everywhere"):
        normalized(image, "volume", mask=ArrayVolume(mask & False))


@pytest.mark.parametrize("method", ["section", "volume", "none"])
@pytest.mark.parametrize(("value", "shown"), [(np.nan, "NaN"), (-np.inf, "-inf")])
def test_a_voxel_that_is_no_number_is_refused_by_position(small_tiles, method, value, shown):
    image = IMAGE.astype(np.float32)
    image[1, 3, 4, 5] = value
    with pytest.raises(InputError, match=f"em.h5 holds {shown} at z,y,x = 3,4,5"):
        normalized(image, method, Box((-2, 2, 1), (9, 9, 9)))


@pytest.mark.parametrize(
    "scaling",
    [
        {"method": "volume"},
        {"method": "section"},
        {"method": "range"},
        {"range": [0, 255]},
        {"method": "none"},
    ],
)
@pytest.mark.parametrize(
    ("dtype", "factor"), [(">u2", 257), ("u2", 256), ("u2", 1), ("i2", 1), ("f4", 1), ("f4", 1 / 255)]
)
def test_8_bit_data_in_a_wider_type_gives_the_same_values(scaling, dtype, factor):
    trained = scaling | {"dtype": "uint8"}
    wider = (IMAGE.astype(float) * factor).astype(dtype)
    np.testing.assert_allclose(normalized(wider, trained), normalized(IMAGE, trained), atol=1e-4)


def test_a_fixed_scaling_refuses_a_type_whose_unit_is_unknown():
    with pytest.raises(InputError, match="is uint16, but the model was trained on uint8"):
        normalized(IMAGE.astype(np.uint16) * 16 + 3, {"range": [0, 255], "dtype": "uint8"})


@pytest.mark.parametrize("given", [{"range": [3, 3]}, {"method": "volume", "range": [0, 1]}, "sections"])
def test_a_scaling_that_makes_no_sense_is_refused(given):
    with pytest.raises(ValueError, match=r"range|section"):
        Normalization.model_validate(given)
