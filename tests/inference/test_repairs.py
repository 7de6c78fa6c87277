"""Images that are not clean reach the net about as the clean one does. No net is needed to see that."""

import io

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from inference_samples import tissue
from PIL import Image
from scipy import ndimage

from volnet.files.recipe import plain
from volnet.geometry import Box
from volnet.inference.images import defects, statistics
from volnet.inference.images.contrast import is_inverted, polarity, reversal
from volnet.inference.images.scaling import Scaling, read_normalized, repaired_scaling
from volnet.jobs.tiling import Tiling
from volnet.spec.normalization import Normalization
from volnet.volumes import ArrayVolume

IMAGE = tissue((20, 56, 72))
Z, Y, X = np.ogrid[:20, :56, :72]
CHANCE = np.random.default_rng(0).random(IMAGE.shape)
RAGGED = (Y < Z % 7 * 2) | (X >= 70 - Z % 5 * 3) | (X + Y < Z)


def seen(array, method="volume", **options):
    """The net's input, the voxels where no object may lie, and the scaling."""
    volume = ArrayVolume(array)
    scaling = repaired_scaling(volume, Normalization.model_validate(method), **options)
    box = volume.info.box
    return read_normalized(volume, scaling, box)[0], scaling.repairs.outside(volume, box), scaling


def error(found, expected):
    return np.sqrt(np.mean((found - expected) ** 2))


def standard(image, axes=None):
    return (image - image.mean(axes, keepdims=True)) / image.std(axes, keepdims=True)


CLEAN = standard(IMAGE)


@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("volume", CLEAN),
        ("section", standard(IMAGE, (1, 2))),
        ("range", (IMAGE - IMAGE.min()) / np.ptp(IMAGE) * 2 - 1),
        ({"range": [0, 200]}, IMAGE / 100 - 1),
    ],
)
def test_a_clean_image_is_only_scaled(monkeypatch, method, expected):
    monkeypatch.setattr(statistics, "piece_shape", lambda *_: (7, 30, 50))
    values, outside, _ = seen(IMAGE, method)
    np.testing.assert_allclose(values, expected, atol=1e-4)
    assert not outside.any()


@pytest.mark.parametrize("method", ["volume", "section", "range"])
@pytest.mark.parametrize(
    ("where", "value"),
    [
        (CHANCE < 1e-4, 65535),
        (CHANCE < 0.03, 65535),
        (CHANCE < 0.01, 2000 + CHANCE * 1e6),
        (CHANCE < 0.01, 0),
        ((Y == 9) & (X == 30), 4095),
        ((Y // 2 == 9) & (X // 2 == 20), 65535),
        ((X == 31) | (Y == 20), 65535),
        (Y // 2 == 12, 0),
        (ndimage.maximum_filter(CHANCE < 5e-4, (1, 4, 4)), 60000 + CHANCE * 5000),
    ],
    ids=["few", "many", "uneven", "dead", "fixed", "cluster", "cross", "dead rows", "specks"],
)
def test_hot_and_dead_pixels_take_their_neighbours_values(method, where, value):
    image = IMAGE.astype(np.uint16) + 500
    where = np.broadcast_to(where, IMAGE.shape)
    (values, outside, _), clean = (
        seen(np.where(where, value, image).astype(np.uint16), method),
        seen(image, method)[0],
    )
    assert error(values[~where], clean[~where]) < 0.06
    assert np.abs(values).max() < 8
    assert error(values[where], clean[where]) < 1 or ndimage.minimum_filter(where, (1, 3, 3)).any()
    assert not outside.any()


@pytest.mark.parametrize("value", [0, 255, 140])
def test_a_margin_is_outside_and_mirrors_the_image(value):
    widths = ((3, 4), (5, 12), (40, 1))
    values, outside, _ = seen(np.pad(IMAGE, widths, constant_values=value))
    expected = np.pad(np.zeros(IMAGE.shape, bool), widths, constant_values=True)
    assert outside[expected].all() and outside[~expected].mean() < 0.002
    assert error(values[..., 24:], np.pad(CLEAN, widths, "symmetric")[..., 24:]) < 0.1
    assert not values[..., :23].any()


@pytest.mark.parametrize("fill", [0, 250 - Z, np.float32(-0.1)])
def test_ragged_margins_of_any_value_change_no_other_voxel(fill):
    values, outside, _ = seen(np.where(RAGGED, fill, IMAGE.astype(np.float32)))
    np.testing.assert_allclose(values[~RAGGED], standard(IMAGE[~RAGGED]), atol=0.02)
    assert outside[RAGGED].mean() > 0.98 and not outside[~RAGGED].any()


def compressed(section):
    Image.fromarray(section.astype(np.uint8)).save(file := io.BytesIO(), "JPEG", quality=85)
    return np.array(Image.open(file))


NEARLY_FLAT = {
    "compressed": lambda blank: np.stack([compressed(each) for each in np.where(blank, 0, IMAGE)]),
    "interpolated": lambda blank: ndimage.shift(np.where(blank, 0.0, IMAGE), (0, 0, 0.1), mode="nearest"),
    "noise": lambda blank: np.where(blank, np.random.default_rng(0).poisson(3, IMAGE.shape), IMAGE),
    "resin": lambda blank: np.where(blank, np.random.default_rng(0).normal(210, 4, IMAGE.shape), IMAGE),
}


@pytest.mark.parametrize("kind", NEARLY_FLAT)
@pytest.mark.parametrize(
    "blank",
    [X < 21, (X > 66 - Z % 5 * 3) | (Y < 3 + Z % 7), X + Y / 4 < Z + 10, Z < 12],
    ids=["straight", "jittered", "slanted", "sections"],
)
def test_a_margin_that_is_only_nearly_flat_is_outside(kind, blank):
    blank = np.broadcast_to(blank, IMAGE.shape)
    values, outside, _ = seen(NEARLY_FLAT[kind](blank))
    assert outside[blank].mean() > 0.98 and outside[~blank].mean() < 0.01
    assert error(values[~blank & ~outside], standard(IMAGE[~blank])[~outside[~blank]]) < 0.25


@pytest.mark.parametrize(
    "distance",
    [np.hypot(Y, X) - 30, np.hypot(Y - 28, X + 60) - 85, X - 20],
    ids=["corner", "side", "straight"],
)
def test_a_lumen_is_part_of_the_image(distance):
    image = np.where(distance < 0, 208 + CHANCE * 10, np.where(distance < 3, 80 + CHANCE * 20, IMAGE))
    assert not seen(image)[1].any()


def test_sections_that_were_rotated_with_blending_have_margins():
    turned = np.stack([ndimage.rotate(each, 3 * z - 30, order=1)[:56, :72] for z, each in enumerate(IMAGE)])
    values, outside, _ = seen(turned)
    assert outside[turned == 0].mean() > 0.97 and not outside[turned > 0].any()
    assert abs(values[turned > 0].std() - 1) < 0.02


@pytest.mark.parametrize("method", ["volume", "section"])
@pytest.mark.parametrize("blank", [0, 255, 250 + CHANCE * 5, 130 + CHANCE * 5])
@pytest.mark.parametrize("sources", [{7: 6}, {0: 1, 19: 18}, {8: 7, 9: 7, 10: 12, 11: 12}])
def test_a_lost_section_is_bridged_from_the_nearest(method, blank, sources):
    values, outside, _ = seen(np.where(np.isin(Z, list(sources)), blank, IMAGE).astype(np.uint8), method)
    assert error(values, seen(IMAGE, method)[0][[sources.get(z, z) for z in range(20)]]) < 0.03
    assert not outside.any()


def test_the_blank_half_of_a_section_is_bridged():
    torn = np.broadcast_to((Z == 7) & (X < 36), IMAGE.shape)
    values, outside, _ = seen(np.where(torn, 0, IMAGE))
    assert error(values[7], np.where(torn[7], CLEAN[6], CLEAN[7])) < 0.05
    assert not outside.any()


@pytest.mark.parametrize("lost", [abs(Z - 9) < 5, Z >= 0])
def test_a_gap_too_long_to_bridge_is_outside(lost):
    values, outside, _ = seen(np.where(lost, 7, IMAGE))
    assert (outside == lost).all() and np.isfinite(values).all()


@pytest.mark.parametrize(
    ("gain", "shift"),
    [(1 - Z / 28, 0), (1, 4 * Z), (np.where(Z < 8, 1, 0.5), 0), (1 + (Z == 5), -30 * (Z % 2))],
)
def test_drift_and_jumps_are_levelled(gain, shift):
    drifted = IMAGE * np.float32(gain) + shift
    assert error(seen(drifted)[0], CLEAN) < 0.13 < error(standard(drifted), CLEAN) / 3


def test_a_section_so_bright_that_it_saturates_is_levelled_where_it_does_not():
    image = (IMAGE + 82.0 * (Z % 5 == 2)).clip(0, 255).round()
    assert error(seen(image)[0][image < 255], CLEAN[image < 255]) < 0.15


def nuclei(noise=30, background=200):
    balls = np.zeros((24, 64, 80))
    balls[5, 20, 20] = balls[6, 44, 60] = balls[18, 30, 40] = 1
    balls = ndimage.distance_transform_edt(balls == 0) < 5
    return ndimage.gaussian_filter(balls * 800.0, 0.8) + np.random.default_rng(0).normal(
        background, noise, balls.shape
    )


@pytest.mark.parametrize(
    "image",
    [
        nuclei(),
        nuclei(background=0).clip(0),
        nuclei(background=-150).clip(0),
        np.where(nuclei(0) > 500, nuclei(), 0),
        nuclei(0.4, 3).round(),
        nuclei().clip(0, 600),
    ],
    ids=["sparse", "half clipped", "clipped", "cut away", "smooth", "saturated"],
)
def test_a_few_objects_on_a_background_are_left_alone(image):
    values, outside, _ = seen(image)
    assert np.corrcoef(values.ravel(), image.ravel())[0, 1] > 0.998
    assert error(values, standard(image)) < 0.1
    assert not outside.any()


def test_a_background_that_dims_with_its_objects_is_levelled():
    image = nuclei()
    dimmed = image * np.linspace(1, 0.3, 24)[:, None, None]
    assert error(seen(dimmed, level_objects=True)[0], standard(image)) < 0.15


@pytest.mark.parametrize(("count", "fall"), [(0, 1), (1, 1), (2, 0.3), (25, 0.3)])
@pytest.mark.parametrize("detector", ["camera", "counting", "clipped", "deconvolved"])
def test_fluorescence_with_empty_ends_that_dims_with_depth_is_only_scaled(detector, count, fall):
    random, centres = np.random.default_rng(count), np.zeros((30, 64, 80), bool)
    centres[random.integers(10, 20, count), random.integers(0, 64, count), random.integers(0, 80, count)] = 1
    objects = ndimage.gaussian_filter(ndimage.binary_dilation(centres, iterations=6) * 300.0, 1)
    light = np.linspace(1, fall, 30)[:, None, None]
    image = {
        "camera": random.poisson((objects + 20) * light) + random.normal(100, 2, objects.shape),
        "counting": random.poisson((objects + 0.5) * light),
        "clipped": (random.poisson((objects + 10) * light) - 15).clip(0),
        "deconvolved": random.poisson(objects * light + (count == 0)),
    }[detector].astype(float)
    values, outside, scaling = seen(image)
    assert not outside.any() and not scaling.repairs.bridged.any() and not np.ptp(scaling.gain)
    assert np.mean(np.abs(values - scaling.apply(image[None], 0)[0]) > 1e-3) < 0.003
    assert reversal(ArrayVolume(image)) is None


def test_only_voxels_in_the_mask_are_measured():
    mask = np.broadcast_to((X > 30) & (Z > 3), IMAGE.shape)
    values = seen(np.where(X > 30, IMAGE, IMAGE // 4), mask=ArrayVolume(mask))[0]
    np.testing.assert_allclose(values[mask], standard(IMAGE[mask]), atol=0.02)


SPOILT = np.where(CHANCE < 0.01, 9999, IMAGE * (1 - Z / 40)).astype(np.uint16)
SPOILT = np.where(RAGGED | (X == 40) | np.isin(Z, (8, 9)) | ((Z == 14) & (Y > 20)), 0, SPOILT)
SPOILT = np.pad(np.tile(SPOILT, (1, 2, 2)), ((4, 0), (0, 45), (0, 0)))
WHOLE = seen(SPOILT)


@settings(max_examples=40, deadline=None)
@given(st.tuples(*(st.integers(0, size - 1) for size in SPOILT.shape)), st.tuples(*[st.integers(1, 30)] * 3))
def test_any_box_has_the_values_of_the_whole(start, shape):
    volume, (values, outside, scaling) = ArrayVolume(SPOILT), WHOLE
    box, scaling = Box.of(shape, start).intersect(volume.info.box), Scaling.from_json(plain(scaling))
    np.testing.assert_array_equal(read_normalized(volume, scaling, box)[0], values[box.slices])
    np.testing.assert_array_equal(scaling.repairs.outside(volume, box), outside[box.slices])


def test_any_box_has_the_nearly_flat_margins_of_the_whole():
    volume = ArrayVolume(NEARLY_FLAT["noise"]((X + Y / 4 < Z + 10) | (Y > 50 - Z % 4)))
    values, outside, scaling = seen(volume.array)
    scaling = Scaling.from_json(plain(scaling))
    for box in Tiling(volume.info.box, (7, 25, 13)):
        np.testing.assert_array_equal(read_normalized(volume, scaling, box)[0], values[box.slices])
        np.testing.assert_array_equal(scaling.repairs.outside(volume, box), outside[box.slices])


def test_flat_voxels_are_those_in_long_runs():
    image = np.random.default_rng(0).random((1, 2, 37, 53)) < 0.08
    expected = np.zeros(image.shape[1:], bool)
    for z, y, x in np.ndindex(expected.shape):
        for run in (np.s_[z, y, x : x + defects.RUN], np.s_[z, y : y + defects.RUN, x]):
            expected[run] |= image[0][run].size == defects.RUN and len(set(image[0][run])) == 1
    np.testing.assert_array_equal(defects.flat_voxels(image, edges=False), expected)


@pytest.mark.parametrize("shape", [(1, 1, 1), (9, 1, 1), (1, 40, 1), (2, 3, 40), (3, 2, 5, 20)])
def test_tiny_volumes_and_channels_are_scaled(shape):
    image = np.random.default_rng(0).normal(2**30, 50, shape).astype(np.int32)
    first = image.reshape(-1, *shape[-3:])[0]
    np.testing.assert_allclose(seen(image)[0], standard(first) if first.size > 1 else [[[0]]], atol=1e-3)


@pytest.mark.parametrize(
    "name",
    [
        "fib25.h5:/train/raw",
        "isbi2012.h5:/raw",
        "snemi3d.h5:/train/raw",
        "mitochondria.h5:/train/raw",
        "nuclei.h5:/plant_a/raw",
        "nuclei.h5:/embryo_8/raw",
        "nuclei.h5:/lightsheet/raw",
    ],
)
def test_real_images_lose_nothing_and_differ_from_their_negatives(shared, name):
    path, _, key = name.partition(":")
    with h5py.File(shared / "data" / path) as file:
        image = file[key][:20, :256, :256]
    found = []
    for part in (image[:10], image[10:], image.max() - image[10:]):
        values, outside, scaling = seen(part)
        assert not outside.any() and not scaling.repairs.bridged.any() and not reversal(ArrayVolume(part))
        assert np.mean(np.abs(values - scaling.apply(part[None], 0)[0]) > 1e-4) < 0.003
        found.append(polarity(ArrayVolume(part), scaling))
    assert not is_inverted(found[1], found[:1]) and is_inverted(found[2], found[:1])


@pytest.mark.parametrize("shape", [(2, 5, 7), (3, 1, 4), (1, 2, 2), (2, 3, 1)])
def test_neighbours_equal_the_sorted_values_of_a_reflected_window(shape):
    image = np.random.default_rng(0).integers(0, 50, shape)
    padded, at = np.pad(image, ((0, 0), (1, 1), (1, 1)), "reflect"), np.nonzero(np.ones(shape))
    windows = [np.delete(padded[z, y : y + 3, x : x + 3], 4) for z, y, x in zip(*at, strict=True)]
    np.testing.assert_array_equal(np.transpose(defects.neighbours(image, *at)), np.sort(windows))
