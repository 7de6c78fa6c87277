"""Volumes on another grid, against Pillow, SciPy and a loop over labels."""

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from volnet.errors import InputError
from volnet.geometry import Box
from volnet.volumes import ArrayVolume, View, VolumeInfo, resampling
from volnet.volumes.cutting import cut
from volnet.volumes.resampling import resampled

SIZE = (40.0, 6.0, 5.0)
GRIDS = [(13, 6, 5), (80, 12, 10), (17, 14.2, 1.9), (120, 2, 15), (41, 5.9, 170)]


def noise(shape=(7, 23, 38), dtype=np.float32):
    return ArrayVolume((np.random.default_rng(0).random(shape) * 250).astype(dtype), voxel_size=SIZE)


def cells(shape=(7, 23, 38)):
    ids = np.random.default_rng(1).integers(0, 5, shape).astype(np.uint64)
    return ArrayVolume(ndimage.median_filter(ids, 2) + np.uint64(2**64 - 5), voxel_size=SIZE)


def centres(volume):
    axes = zip(volume.info.shape, volume.info.voxel_size, SIZE, strict=True)
    return np.meshgrid(*((np.arange(n) + 0.5) * new / old - 0.5 for n, new, old in axes), indexing="ij")


@pytest.mark.parametrize("height, width", [(11, 19), (5, 77), (50, 3), (23, 37)])
def test_sections_are_resized_as_by_pillow(height, width):
    image = noise()
    expected = [Image.fromarray(each).resize((width, height), Image.BILINEAR) for each in image.array]
    found = resampled(image, shape=(7, height, width))
    np.testing.assert_allclose(found.read(), expected, atol=1e-3)
    np.testing.assert_allclose(np.multiply(found.info.shape, found.info.voxel_size), (280, 138, 190))
    turned = resampled(ArrayVolume(image.array.T), shape=(width, height, 7))
    np.testing.assert_allclose(turned.read().T, expected, atol=1e-3)


def test_enlarging_is_trilinear_and_integers_are_rounded():
    image = noise(dtype=np.uint8)
    found = resampled(image, (13, 4.1, 1.9))
    expected = ndimage.map_coordinates(image.array, centres(found), float, order=1, mode="nearest")
    assert (found.info.shape, found.info.voxel_size) == ((22, 34, 100), (13, 4.1, 1.9))
    assert found.info.dtype == np.uint8 and np.abs(found.read() - expected).max() < 0.501


@pytest.mark.parametrize("size", GRIDS)
def test_each_voxel_takes_the_label_of_most_weight(size):
    labels = cells()
    found = resampled(labels, size, labels=True)
    ids, at = np.unique(labels.array), centres(found)
    weights = [ndimage.map_coordinates(labels.array == each, at, float, 1, "nearest") for each in ids]
    taken = sum((found.read() == each) * weight for each, weight in zip(ids, weights, strict=True))
    np.testing.assert_allclose(taken, np.max(weights, axis=0), atol=1e-5)


@pytest.mark.parametrize("size", GRIDS)
@pytest.mark.parametrize("labels", [False, True])
def test_any_box_reads_the_same_bits(size, labels, monkeypatch):
    volume = cells((2, 7, 23, 38)) if labels else noise((2, 7, 23, 38))
    if not labels:
        volume.array[0, 3, 5, 7], volume.array[1, 4, 10, 20] = np.nan, np.inf
    view = resampled(volume, size, labels=labels)
    whole = view.read()
    monkeypatch.setattr(resampling, "READ_BYTES", 9000)
    monkeypatch.setattr(resampling, "TILE_VOXELS", 700)
    monkeypatch.setattr(resampling, "VOTE_VOXELS", 100)
    for box in [*cut(view.info.box, (5, 13, 29)), *(Box.of((1, 1, 1), (0, y, 0)) for y in range(9))]:
        np.testing.assert_array_equal(view.read(box), whole[..., *box.slices])


def test_labels_return_to_their_grid_with_smooth_edges():
    z, y, x = np.indices((41, 50, 47))
    ball = (z - 20.3) ** 2 + (y - 24) ** 2 + (x - 25) ** 2 < 17**2
    mask = ArrayVolume(ball.astype(np.uint8) * 255, voxel_size=1, offset=(3, 4, 5))
    coarse = resampled(mask, (3, 3, 3), labels=True)
    back = resampled(coarse, (1, 1, 1), shape=ball.shape, labels=True)
    assert back.info == mask.info and set(np.unique(back.read())) == {0, 255}
    blocks = np.kron(coarse.read(), np.ones((3, 3, 3)))[:41, :50, :47]
    assert ((back.read() > 0) != ball).sum() < 0.8 * ((blocks > 0) != ball).sum()
    np.testing.assert_allclose(ndimage.center_of_mass(back.read()), (20.3, 24, 25), atol=0.2)


def test_constants_and_the_neighbours_of_nan_are_kept():
    array = np.full((9, 9, 9), 0.1, np.float32)
    array[4, 4, 4] = np.nan
    found = resampled(ArrayVolume(array, voxel_size=3), (1, 3, 4.3)).read()
    assert set(found[~np.isnan(found)]) == {array[0, 0, 0]}
    assert np.isnan(found).any(axis=(0, 2)).tolist() == [y == 4 for y in range(9)]


@pytest.mark.parametrize("labels", [False, True])
def test_any_factor_reads_little_at_once(labels, monkeypatch):
    monkeypatch.setattr(resampling, "READ_BYTES", 100_000)
    sizes = []

    def ramp(box):
        sizes.append(box.size)
        return np.broadcast_to(np.arange(box.start[2], box.stop[2], dtype=np.float32), box.shape)

    volume = View(noise(), VolumeInfo((3, 300, 1500), np.float32, voxel_size=1), ramp)
    found = resampled(volume, (1000, 300, 300), labels=labels).read()
    assert found.shape == (1, 1, 5) and max(sizes) <= 25_000
    np.testing.assert_allclose(found[0, 0, 1:4], [449.5, 749.5, 1049.5], atol=3)  # 1% of a voxel


def test_the_grid_and_the_method_are_part_of_the_identity():
    image = noise()
    views = [resampled(image, size, labels=labels) for size in GRIDS[:2] for labels in (False, True)]
    assert len({view.identity() for view in views}) == 4
    assert resampled(image, SIZE) is image
    with pytest.raises(InputError, match="--voxel-size"):
        resampled(ArrayVolume(image.array), SIZE)
