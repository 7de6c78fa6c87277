"""What volnet writes, as h5py, zarr-python, an OME-Zarr validator, tifffile, mrcfile and Pillow see it."""

import gzip
import io
import json
import struct
from pathlib import Path

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from PIL import Image

from volnet import convert, write_volume

PLACE = {"voxel_size": (40, 4, 5), "offset": (80, 12, 20)}


@pytest.mark.parametrize("chunks", [None, (2, 4, 4)])
def test_hdf5(ramp, chunks):
    array, offsets = ramp((2, 5, 6, 7), "float32") ** 0.5, [[-1, 0, 0], [0, 0, -9]]
    write_volume("v.h5", array, offsets=offsets, chunks=chunks, **PLACE)
    with h5py.File("v.h5") as file:
        np.testing.assert_array_equal(file["main"], array)
        assert file["main"].chunks == (chunks and (1, *chunks))
        found = [file["main"].attrs[key].tolist() for key in ("resolution", "offset", "offsets")]
    assert found == [[40, 4, 5], [80, 12, 20], offsets]


def test_hdf5_is_compressed_where_that_pays():
    write_volume("v.h5:/labels", np.ones((8, 64, 64), "uint64"))
    write_volume("v.h5:/noise", np.random.default_rng(0).random((8, 64, 64)))
    with h5py.File("v.h5") as file:
        assert (file["labels"].compression, file["noise"].compression) == ("gzip", None)
        assert (file["labels"][:] == 1).all()


def test_raw_and_npy(ramp):
    array = ramp((3, 2, 4, 5), "float64")
    write_volume("v.bin", array)
    write_volume("v.npy", array)
    assert Path("v.bin").read_bytes() == array.astype("<f8").tobytes()
    assert Path("v.bin.size").read_bytes() == struct.pack("<4I", 5, 4, 2, 3)
    np.testing.assert_array_equal(np.load("v.npy"), array)


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("shape", [(5, 12, 14), (2, 5, 12, 14)])
def test_ome_zarr_and_its_pyramid(cli, describe, ramp, version, shape):
    array = ramp(shape, "float32") + 0.25
    write_volume("in.h5", array, voxel_size=(8, 4, 4), offset=(80, 12, 20))
    cli("convert", "in.h5", "s.zarr/deep/v", "--pyramid", "--chunks", "4", "--zarr-format", version)
    yaozarrs.validate_zarr_store("s.zarr/deep/v")
    group = zarr.open_group("s.zarr", mode="r")["deep"]["v"]
    assert group.metadata.zarr_format == version
    np.testing.assert_array_equal(group["0"], array)
    np.testing.assert_array_equal(group["1"], array.reshape(*shape[:-2], 6, 2, 7, 2).mean((-3, -1)))
    assert group["2"].shape[-3:] == (3, 3, 4)
    multiscale = (group.attrs["ome"] if version == 3 else group.attrs)["multiscales"][0]
    assert multiscale["axes"][-1] == {"name": "x", "type": "space", "unit": "nanometer"}
    scale, shift = multiscale["datasets"][1]["coordinateTransformations"]
    assert (scale["scale"][-3:], shift["translation"][-3:]) == ([8, 8, 8], [80, 14, 22])
    level = describe("s.zarr/deep/v/2")
    assert (level["voxel_size"], level["offset"]) == ([16, 16, 16], [80, 12, 20])


def test_a_pyramid_of_labels_invents_no_id(cli):
    np.save("in.npy", np.array([3, 9, 200], "uint8").repeat(5) * np.ones((4, 6, 1), "uint8"))
    cli("convert", "in.npy", "v.zarr", "--pyramid", "--chunks", "2")
    assert set(np.unique(zarr.open_array("v.zarr/1"))) == {3, 9, 200}


def test_n5_by_its_specification(ramp):
    write_volume("s.n5/v", ramp(), **PLACE)
    assert "n5" in json.loads(Path("s.n5/attributes.json").read_text())
    attrs = json.loads(Path("s.n5/v/attributes.json").read_text())
    assert [attrs[key] for key in ("dimensions", "resolution", "offset")] == [
        [7, 6, 5],
        [5, 4, 40],
        [20, 12, 80],
    ]
    block = Path("s.n5/v/0/0/0").read_bytes()
    assert struct.unpack(">2H3I", block[:16]) == (0, 3, 7, 6, 5)
    assert gzip.decompress(block[16:]) == ramp().astype(">u2").tobytes()


def test_precomputed_by_its_specification(ramp):
    write_volume("precomputed://v", ramp((2, 5, 6, 7)), **PLACE)
    (scale,) = json.loads(Path("v/info").read_text())["scales"]
    assert [scale[key] for key in ("size", "resolution", "voxel_offset")] == [
        [7, 6, 5],
        [5, 4, 40],
        [4, 3, 2],
    ]
    assert Path("v", scale["key"], "4-11_3-9_2-7").read_bytes() == ramp((2, 5, 6, 7), "<u2").tobytes()


def test_tiff(ramp):
    array = ramp((2, 5, 6, 7))
    write_volume("v.tif", array, **PLACE)
    with tifffile.TiffFile("v.tif") as file:
        np.testing.assert_array_equal(file.asarray(), array.swapaxes(0, 1))
        assert [file.imagej_metadata[key] for key in ("unit", "spacing", "channels", "zorigin")] == [
            "micron",
            0.04,
            2,
            -2,
        ]
        assert file.pages[0].resolution == (200, 250)
    for dtype in ("uint32", "uint64"):
        write_volume(f"{dtype}.tif", array.astype(dtype), **PLACE)
        np.testing.assert_array_equal(tifffile.imread(f"{dtype}.tif"), array)
    assert 'PhysicalSizeX="5.0" PhysicalSizeXUnit="nm"' in tifffile.tiffcomment("uint32.tif")


@pytest.mark.parametrize("compression", ["auto", "gzip"])
def test_labels_are_a_calibrated_stack_for_imagej(ramp, compression):
    ids = ramp(dtype="uint32") + 2**31
    write_volume("v.npy", ids, **PLACE)
    convert("v.npy", "v.tif", compression=compression)
    with tifffile.TiffFile("v.tif") as file:
        np.testing.assert_array_equal(file.asarray(), ids, strict=True)
        stated, page = file.imagej_metadata, file.pages[0]
        assert [stated[key] for key in ("images", "slices", "unit", "spacing")] == [5, 5, "micron", 0.04]
        assert (page.resolution, page.resolutionunit, len(file.pages)) == ((200, 250), 1, 5)


def test_slices(ramp):
    write_volume("tiffs", ramp())
    write_volume("pngs/z*.png", ramp())
    np.testing.assert_array_equal(tifffile.imread("tiffs/0003.tif"), ramp()[3])
    np.testing.assert_array_equal(Image.open("pngs/z0003.png"), ramp()[3])


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_mrc(ramp, dtype):
    write_volume("v.mrc", ramp(dtype=dtype), **PLACE)
    assert mrcfile.validate("v.mrc", report := io.StringIO()), report.getvalue()
    with mrcfile.open("v.mrc") as file:
        np.testing.assert_array_equal(file.data, ramp(dtype=dtype))
        assert (file.voxel_size.tolist(), file.header.origin.tolist()) == ((50, 40, 400), (200, 120, 800))
        assert file.header.dmax == 209
