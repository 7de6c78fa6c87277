"""Files that other programs wrote."""

import h5py
import numpy as np
import pytest
import tifffile
from PIL import Image

from volnet import read_volume

KNOWN = [
    ("tiff/test-volume.tif", [15, 512, 512], "uint8", [50, 4, 4], 507550674),
    ("tiff/train-labels.tif", [32, 160, 160], "uint8", None, 11470529),
    ("tiff/3d_c.tif", [3, 5, 16, 16], "uint8", [13e7, 11, 2000], None),
    ("tiff/multi-channel-z-series.ome.tif", [3, 5, 167, 439], "int8", None, None),
    ("slices/label", [30, 512, 512], "uint8", None, None),
    ("hdf5/train-gt.lzf.h5", [50, 100, 200], "int32", None, None),
    ("hdf5/3d_Probabilities.h5", [2, 50, 60, 55], "float32", None, None),
    ("matlab/testfile14.mat", [2, 4, 1, 3], "float64", None, None),
    ("mrc/EMD-3197.map", [20, 20, 20], "float32", [1.14] * 3, None),
    ("precomputed/simple_ng_dataset/color", [3, 24, 24, 24], "uint8", [1, 1, 1], 5287680),
    ("zarr2/3d.chunked.mixed.i2.F", [3, 3, 3], "int16", None, 351),
    ("zarr3/3d.chunked.compressed.sharded.i2", [4, 4, 4], "int16", None, 2016),
    ("zarr2/simple_0.4", [1, 10, 10], "uint16", [4, 4, 30], 4950),
    ("zarr3/simple_0.5", [1, 10, 10], "uint16", [4, 4, 30], 4950),
]


@pytest.mark.parametrize(
    ("name", "shape", "dtype", "voxel_size", "total"), KNOWN, ids=[row[0] for row in KNOWN]
)
def test_shape_type_voxel_size_and_sum(shared, describe, name, shape, dtype, voxel_size, total):
    found = describe(shared / "formats" / name)
    assert (found["array_shape"], found["dtype"], found["voxel_size"]) == (shape, dtype, voxel_size)
    assert found["shape"] == shape[-3:]
    if total:
        assert read_volume(shared / "formats" / name).sum() == total


def test_foreign_orders_become_czyx(shared):
    folder = shared / "formats"
    stack = folder / "tiff/3d_c.tif"
    np.testing.assert_array_equal(read_volume(stack), tifffile.imread(stack).swapaxes(0, 1))
    ome = folder / "tiff/multi-channel-z-series.ome.tif"
    np.testing.assert_array_equal(
        read_volume(ome, region="1:4,9:50,7:"), tifffile.imread(ome)[:, 1:4, 9:50, 7:]
    )
    with h5py.File(folder / "hdf5/3d_Probabilities.h5") as file:
        np.testing.assert_array_equal(read_volume(file.filename), np.moveaxis(file["exported_data"], 3, 0))
    n5 = read_volume(folder / "n5/simple_n5_dataset/color/1", axes="zyxc")
    assert (n5.shape, n5.dtype, n5.sum()) == ((3, 24, 24, 24), np.uint32, 5287680)
    np.testing.assert_array_equal(n5, read_volume(folder / "precomputed/simple_ng_dataset/color"))
    zarr = pytest.importorskip("zarr")
    for name in ("zarr2/3d.chunked.mixed.i2.F", "zarr3/3d.chunked.compressed.sharded.i2"):
        np.testing.assert_array_equal(read_volume(folder / name), zarr.open(folder / name, mode="r"))


def test_slices_are_in_natural_order(shared):
    folder = shared / "formats/slices/label"
    expected = np.stack([Image.open(folder / f"{z}.png") for z in range(30)])
    np.testing.assert_array_equal(read_volume(folder), expected)
    np.testing.assert_array_equal(read_volume(f"{folder}/1?.png"), expected[10:20])


def test_a_coarser_ome_level_shares_the_finest_corner(shared, describe):
    level = describe(shared / "formats/zarr2/simple_0.4/scale1/image")
    assert (level["voxel_size"][1:], level["offset"]) == ([8, 60], None)


def test_znn_tensor(shared):
    tensor = read_volume(shared / "znn/cases/tensor.bin")
    assert tensor.dtype == np.float64
    np.testing.assert_array_equal(tensor, np.load(shared / "znn/cases/tensor.npz")["array"])


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("data/fib25.h5:/test/raw", "image"),
        ("data/fib25.h5:/test/labels", "labels"),
        ("data/fib25_affinities.h5@c=0:3", "affinities"),
        ("data/isbi2012.h5:/membrane", "mask"),
        ("data/gala_train.h5:/boundary_probability", "probabilities"),
        ("data/snemi_mini.h5:/probabilities", "probabilities"),
        ("data/nuclei.h5:/plant_a/raw", "image"),
        ("data/snemi_mini.h5:/fragments", "labels"),
        ("formats/tiff/train-labels.tif", "labels"),
        ("formats/tiff/test-volume.tif", "image"),
        ("formats/mrc/EMD-3197.map", "image"),
    ],
)
def test_what_real_volumes_seem_to_be(shared, describe, name, kind):
    assert describe(f"{shared}/{name}")["kind"] == kind


@pytest.mark.parametrize("gain", [1, 3])
@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("scale", [1, 1 / 255])
def test_fluorescence_is_an_image_however_it_is_scaled(shared, describe, gain, channels, scale):
    raw = read_volume(f"{shared}/data/nuclei.h5:/plant_a/raw").astype(int)
    saturated = ((raw - 20) * gain).clip(0, 255).astype("uint8")
    np.save("v.npy", np.stack([saturated * scale] * channels))
    assert describe("v.npy")["kind"] == "image"
