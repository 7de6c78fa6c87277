"""The values of a table: against scikit-image and geometry, and the same for any blocks."""

import math
from fractions import Fraction

import numpy as np
import pytest
from cell_samples import cells
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import SphericalVoronoi
from skimage.measure import regionprops_table

import volnet
from volnet.geometry import Box
from volnet.objects.parts import Parts
from volnet.objects.tables import sums
from volnet.objects.tables.columns import Grid, columns_of
from volnet.objects.tables.surface import crofton


def assert_same(table, other):
    assert list(table) == list(other)
    for name in table:
        np.testing.assert_array_equal(table[name], other[name], name, strict=True)


def assert_like_skimage(table, labels, image, size):
    names = ["label", "area", "bbox", "centroid", "inertia_tensor_eigvals"]
    names += ["intensity_mean", "intensity_min", "intensity_max"]
    peer = regionprops_table(labels, np.moveaxis(image, 0, -1), names, spacing=np.divide(size, 1000))
    inertia = np.array([peer[f"inertia_tensor_eigvals-{at}"] for at in range(3)])
    expected = {"id": peer["label"], "volume_um3": peer["area"]}
    for at, (axis, name) in enumerate(zip("zyx", ("minor", "middle", "major"), strict=True)):
        expected[f"{axis}_um"] = peer[f"centroid-{at}"] + size[at] / 2000
        expected[f"{axis}0"], expected[f"{axis}1"] = peer[f"bbox-{at}"], peer[f"bbox-{at + 3}"]
        expected[f"{name}_axis_um"] = np.sqrt(10 * (inertia.sum(axis=0) - 2 * inertia[at]).clip(0))
    for kind in ("mean", "min", "max"):
        expected |= {f"intensity_{kind}_c{c}": peer[f"intensity_{kind}-{c}"] for c in range(len(image))}
    for name, values in expected.items():
        np.testing.assert_allclose(table[name], values, 1e-9, 1e-6 * ("axis" in name), err_msg=name)


@pytest.mark.parametrize("dtype", ["uint8", "float64"])
def test_it_agrees_with_scikit_image(dtype):
    labels = cells((13, 31, 42))
    image = np.random.default_rng(0).uniform(0, 255, (2, *labels.shape)).astype(dtype)
    table = volnet.measure(labels, raw=image, voxel_size=(40, 8, 5), block=(5, 16, 20))
    assert_like_skimage(table, labels, image, (40, 8, 5))
    inner = np.pad(np.ones(np.subtract(labels.shape, 2), bool), 1)
    assert set(table["id"][table["touches_edge"]]) == set(labels[~inner]) - {0} != set(table["id"])


def test_it_agrees_with_scikit_image_on_real_nuclei(shared):
    name = f"{shared}/data/nuclei.h5:/plant_a"
    labels, raw = (volnet.read_volume(f"{name}/{part}") for part in ("labels", "raw"))
    image = np.stack([raw, 255 - raw])
    table = volnet.measure(f"{name}/labels", raw=image)
    assert_like_skimage(table, labels, image, (284, 127, 127))
    peer = regionprops_table(labels, properties=["axis_major_length"], spacing=(0.284, 0.127, 0.127))
    np.testing.assert_allclose(table["major_axis_um"], peer["axis_major_length"])


@given(
    st.tuples(*[st.integers(1, 12)] * 3),
    st.tuples(*[st.integers(3, 9)] * 3),
    st.sampled_from([(1, 1, 1), (30, 6, 6), (5, 20, 9)]),
)
def test_blocks_change_no_bit(shape, block, size):
    rng = np.random.default_rng(shape)
    labels = rng.choice(np.array([0, 1, 2**53 + 1, 2**63, 2**64 - 1], np.uint64), shape)
    image = rng.normal(size=shape) * 10.0 ** rng.integers(-30, 30, shape)
    whole = volnet.measure(labels, raw=image, voxel_size=size)
    assert_same(volnet.measure(labels, raw=image, voxel_size=size, block=block), whole)

    assert whole["id"].tolist() == sorted(set(labels.ravel().tolist()) - {0})
    surface = crofton(size)
    padded = np.pad(labels, 16)
    for id, mean, area in zip(whole["id"], whole["intensity_mean"], whole["surface_um2"], strict=True):
        values = image[labels == id]
        assert mean == pytest.approx(math.fsum(values) / len(values), abs=1e-13 * abs(values).max())
        ends = [(padded[*(np.argwhere(padded == id) + offset).T] != id).sum() for offset in surface.offsets]
        assert area == pytest.approx(surface.weights @ ends * surface.unit / 1e6)


def test_full_tables_and_threads_change_nothing(monkeypatch):
    labels = cells((9, 30, 40))
    whole = volnet.measure(labels, raw=(image := cells(labels.shape, seed=1, dtype=np.uint8)))
    monkeypatch.setattr(sums, "_MOST_OBJECTS", 5)
    monkeypatch.setattr(sums, "_MOST_RUNS", 3)
    monkeypatch.setattr("volnet.kernels.graph.running.PART_SIZE", 100)
    assert_same(volnet.measure(labels, raw=image, threads=3), whole)


@pytest.mark.parametrize("size", [(1, 1, 1), (30, 6, 6), (5, 20, 9)])
def test_a_direction_weighs_as_much_as_its_cell_on_the_sphere(size):
    steps = (surface := crofton(size)).offsets * size
    lengths = np.linalg.norm(steps, axis=1)
    cells = SphericalVoronoi(np.concatenate([steps, -steps]) / np.tile(lengths, 2)[:, None]).calculate_areas()
    shares = surface.weights * surface.unit * lengths / (4 * math.prod(size))
    np.testing.assert_allclose(shares, cells[:13] / (2 * np.pi), atol=0.001)


def grid_of(size, radius, centre):
    steps = [np.arange(-radius // step - 2, radius // step + 3) for step in size]
    return np.meshgrid(
        *((at + shift) * step for at, shift, step in zip(steps, centre, size, strict=True)),
        indexing="ij",
        sparse=True,
    )


@pytest.mark.parametrize("centre", [(0, 0, 0), (0.5, 0.5, 0.5), (0.3, 0.1, 0.8)])
@pytest.mark.parametrize(
    ("size", "radius"),
    [((10, 10, 10), 60), ((10, 10, 10), 205), ((30, 6, 6), 150), ((40, 4, 4), 200), ((284, 127, 127), 1500)],
)
def test_the_surface_of_a_ball_is_within_3_percent(size, radius, centre):
    z, y, x = grid_of(size, radius, centre)
    table = volnet.measure((z**2 + y**2 + x**2 <= radius**2).astype(np.uint32), voxel_size=size)
    assert table["surface_um2"] == pytest.approx(4 * np.pi * radius**2 / 1e6, rel=0.03)
    assert table["sphericity"] == pytest.approx(1, abs=0.03)
    assert table["minor_axis_um"] == pytest.approx(2 * radius / 1000, rel=0.03)


@pytest.mark.parametrize("along", [(1, 0, 0), (0, 0, 1), (0.6, 0, 0.8), (0.48, 0.6, 0.64)])
def test_a_rod_has_its_surface_in_any_direction_between_thick_sections(along):
    z, y, x = grid_of((30, 6, 6), 450, (0.2, 0.3, 0.4))
    t = (z * along[0] + y * along[1] + x * along[2]).clip(-330, 330)
    rod = (z - t * along[0]) ** 2 + (y - t * along[1]) ** 2 + (x - t * along[2]) ** 2 <= 120**2
    area = volnet.measure(rod.astype(np.uint32), voxel_size=(30, 6, 6))["surface_um2"]
    assert area == pytest.approx((2 * np.pi * 120 * 660 + 4 * np.pi * 120**2) / 1e6, rel=0.05)


def test_moments_beyond_64_bits_stay_exact():
    """Two blocks that one object fills, as far apart as only a huge volume allows."""
    far, ones = 10**9, np.ones((2, 3, 4), np.uint32)
    boxes = Box.of(ones.shape), Box.of(ones.shape, (0, 0, far))
    parts = [sums.block_parts(ones, np.zeros(0, np.uint8), box, box, crofton((1, 1, 1))) for box in boxes]
    table = columns_of(sums.totals(Parts.joined(parts)), Grid(boxes[0].union(boxes[1]), None, (0, 0, 0), ()))
    variance = Fraction(far, 2) ** 2 + Fraction(5, 4)
    assert table["major_axis_voxels"] == pytest.approx(math.sqrt(20 * variance), rel=1e-12)
    assert table["x_voxels"] == far / 2 + 2


def test_values_that_are_not_finite_show_in_their_object_alone():
    labels = np.repeat(np.arange(1, 6, dtype=np.uint32), 4).reshape(1, 1, -1)
    image = np.array([1, np.nan, 2, 3, 1, np.inf, 2, 3, -np.inf, 0, 0, np.inf, 0, -0.0, 0, 0, 1, 2, 3, 4.0])
    for block in (1, 20):
        table = volnet.measure(labels, raw=image.reshape(labels.shape), block=block)
        np.testing.assert_array_equal(table["intensity_mean"], [np.nan, np.inf, np.nan, 0, 2.5])
        np.testing.assert_array_equal(table["intensity_min"], [np.nan, 1, -np.inf, 0, 1])


def test_without_a_voxel_size_no_column_says_um():
    labels = np.zeros((6, 7), np.uint32)
    labels[1:3, 2:5], labels[5, 0] = 8, 3
    table = volnet.measure(labels)
    assert [name for name in table if "um" in name] == []
    picked = ("id", "voxels", "z_voxels", "y_voxels", "x_voxels", "touches_edge")
    assert [table[name].tolist() for name in picked] == [
        [3, 8],
        [1, 6],
        [0.5] * 2,
        [5.5, 2],
        [0.5, 3.5],
        [1, 0],
    ]
