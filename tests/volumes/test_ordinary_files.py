"""Files as people really save them."""

import itertools
import json
from pathlib import Path

import h5py
import hdf5plugin
import imagecodecs
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from PIL import Image

from volnet import InputError, read_volume, write_volume
from volnet.volumes import as_image, as_labels, as_mask, open_volume


def viewed(view, name):
    with open_volume(name) as volume:
        return view(volume).read()


@pytest.mark.parametrize(
    "options",
    [
        {"byteorder": ">"},
        {"bigtiff": True},
        {"compression": "lzw", "rowsperstrip": 7, "byteorder": ">"},
        {"compression": "zlib", "predictor": True},
        {"compression": "packbits"},
        {"tile": (16, 32)},
        {"tile": (2, 16, 16), "volumetric": True, "compression": "zlib"},
        {"metadata": None},
        {"imagej": True, "metadata": {"axes": "ZYX"}, "truncate": True},
        {"ome": True, "metadata": {"axes": "ZYX"}, "compression": "zstd"},
    ],
    ids=str,
)
def test_tiff_layouts(ramp, options):
    array = ramp((5, 37, 41))
    tifffile.imwrite("V.TIF", array, **options)
    np.testing.assert_array_equal(read_volume("V.TIF"), array)
    np.testing.assert_array_equal(read_volume("V.TIF", region="1:4,15:33,17:40"), array[1:4, 15:33, 17:40])


def test_tiff_pages_appended_one_by_one(ramp):
    for section in ramp():
        tifffile.imwrite("v.tif", section, append=True)
    np.testing.assert_array_equal(read_volume("v.tif"), ramp())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "shape", [(3, 6, 7), (4, 6, 7), (2, 5, 6, 7), (5, 6, 7, 1), (1, 5, 6, 7), (3, 5, 6, 7)]
)
def test_an_array_saved_with_tifffiles_defaults(ramp, shape):
    tifffile.imwrite("v.tif", ramp(shape, "uint8"))
    np.testing.assert_array_equal(read_volume("v.tif"), ramp(shape, "uint8").squeeze())


@pytest.mark.parametrize(
    "filter",
    [{"compression": "gzip", "shuffle": True}, {"compression": "lzf"}, hdf5plugin.Blosc(), hdf5plugin.Zstd()],
)
def test_hdf5_filters(ramp, filter):
    with h5py.File("V.HDF", "w") as file:
        file.create_dataset("a/b", data=ramp(dtype=">i4"), **filter)
        file["names"], file["times"] = ["x", "y"], [1, 2]
    array = read_volume("V.HDF")
    assert array.dtype == np.dtype("=i4")
    np.testing.assert_array_equal(array, ramp())


@pytest.mark.parametrize(
    "shape", [(6, 7), (1, 5, 6, 7), (5, 6, 7, 1), (1, 1, 5, 6, 7), (1, 5, 6, 7, 1), (5, 1, 6, 7)]
)
def test_a_section_or_a_spare_axis(ramp, shape):
    np.save("v.npy", np.asfortranarray(ramp(shape)))
    np.testing.assert_array_equal(read_volume("v.npy"), ramp(shape).reshape(-1, 6, 7))


def test_axes_reorder_the_voxel_size_too(describe, ramp):
    with h5py.File("v.h5", "w") as file:
        file["v"] = ramp().T
        file["v"].attrs["resolution"] = [5, 4, 40]
    found = describe("v.h5", "--axes", "xyz")
    assert (found["shape"], found["voxel_size"]) == ([5, 6, 7], [40, 4, 5])
    np.testing.assert_array_equal(read_volume("v.h5", axes="x,y,z"), ramp())


def test_grey_saved_as_colour(cli, ramp):
    grey = ramp(dtype="uint8")
    tifffile.imwrite("v.tif", np.stack([grey] * 3, -1), photometric="rgb")
    for mode in ("RGB", "RGBA", "LA", "P"):
        Path(mode).mkdir()
        for z, section in enumerate(grey):
            image = Image.fromarray(section)
            if mode == "P":  # a palette in another order than the greys
                image = Image.fromarray(255 - section)
                image.putpalette(np.arange(255, -1, -1, dtype="uint8").repeat(3).tobytes())
            image.convert(mode).save(f"{mode}/{z}.PNG")
    cli("convert", "RGB", "kept.h5")
    for name in ("v.tif", "RGB", "RGBA", "LA", "P", "kept.h5"):
        np.testing.assert_array_equal(viewed(as_image, name), grey)


def test_colour_that_the_sample_missed_is_not_dropped_silently():
    colours = np.zeros((40, 4, 4, 3), "uint8")
    colours[6, 1, 2, 1] = 9
    tifffile.imwrite("v.tif", colours, photometric="rgb")
    with pytest.raises(InputError, match="6,1,2"):
        viewed(as_image, "v.tif")


def test_labels_as_colours_booleans_and_floats():
    colours = np.array([[[0, 0, 0], [255, 0, 0], [0, 255, 0], [0, 0, 255]]], "uint8")
    Image.fromarray(colours).save("v.png")
    assert viewed(as_labels, "v.png").tolist() == [[[0, 0xFF0000, 0xFF00, 0xFF]]]
    assert viewed(as_mask, "v.png").tolist() == [[[False, True, True, True]]]
    Path("deep.png").write_bytes(imagecodecs.png_encode(colours.astype("uint16")))
    assert len(np.unique(viewed(as_labels, "deep.png"))) == 4
    Image.fromarray(np.eye(2, dtype=bool)).save("bits.png")
    tifffile.imwrite("bits.tif", np.eye(2, dtype=bool))
    for name in ("bits.png", "bits.tif"):
        assert viewed(as_labels, name).tolist() == [[[1, 0], [0, 1]]]
    np.save("v.npy", np.array([[0, 3, 2**53]], float))
    assert viewed(as_labels, "v.npy").tolist() == [[[0, 3, 2**53]]]
    for wrong in (0.5, 1e30):
        np.save("v.npy", np.array([[0, 3, wrong]]))
        with pytest.raises(InputError, match="0,0,2"):
            viewed(as_labels, "v.npy")


def test_stray_files_among_slices(ramp):
    Path("s [1]").mkdir()
    for z, section in enumerate(ramp((11, 6, 7))):
        tifffile.imwrite(f"s [1]/Run2_z{z + 1}.{'TIF' if z % 2 else 'tiff'}", section)
    for stray in ("Thumbs.db", ".DS_Store", "._Run2_z1.tiff", "notes.txt", "overview.png"):
        Path("s [1]", stray).write_text("stray")
    for name in ("s [1]", "s [1]/", "s [1]/Run2*"):
        np.testing.assert_array_equal(read_volume(name), ramp((11, 6, 7)))


@pytest.mark.parametrize("version", [2, 3])
def test_funlib_arrays(describe, ramp, version):
    group = zarr.open_group("s.zarr", zarr_format=version)
    attrs = {
        "voxel_size": [40, 4, 5],
        "offset": [80, 8, 0],
        "axis_names": ["c^", "z", "y", "x"],
        "units": ["nm"] * 3,
    }
    group.create_array(
        "volumes/raw", data=ramp((2, 5, 6, 7), ">u2" if version == 2 else "u2"), attributes=attrs
    )
    for name in ("s.zarr", "s.zarr/volumes/raw", "s.zarr:/volumes/raw"):
        assert (describe(name)["voxel_size"], describe(name)["offset"]) == ([40, 4, 5], [80, 8, 0])
        np.testing.assert_array_equal(read_volume(name), ramp((2, 5, 6, 7)))


@pytest.mark.parametrize("version", [2, 3])
def test_ome_zarr_in_micrometres_with_five_axes(describe, ramp, version):
    axes = [{"name": "t", "type": "time", "unit": "second"}, {"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "micrometer"} for name in "zyx"]
    level = {
        "path": "s0",
        "coordinateTransformations": [{"type": "scale", "scale": [1, 1, 0.02, 0.004, 0.005]}],
    }
    ome = {
        "multiscales": [
            {
                "axes": axes,
                "datasets": [level],
                "coordinateTransformations": [{"type": "scale", "scale": [9, 1, 2, 1, 1]}],
            }
        ]
    }
    group = zarr.open_group(
        "s.ome.zarr", zarr_format=version, attributes={"ome": ome} if version == 3 else ome
    )
    group.create_array("s0", data=ramp((1, 1, 5, 6, 7)))
    for name in ("s.ome.zarr", "s.ome.zarr/s0"):
        assert (describe(name)["shape"], describe(name)["voxel_size"]) == ([5, 6, 7], [40, 4, 5])


@pytest.mark.parametrize(
    ("own", "group"),
    [
        ({"resolution": [5, 4, 40]}, {}),
        ({"pixelResolution": {"dimensions": [0.005, 0.004, 0.04], "unit": "um"}}, {}),
        (
            {
                "transform": {
                    "axes": ["z", "y", "x"],
                    "scale": [40, 4, 5],
                    "translate": [0] * 3,
                    "units": ["nm"] * 3,
                }
            },
            {},
        ),
        ({}, {"resolution": [2.5, 2, 40], "units": ["nm"] * 3, "downsamplingFactors": [[2, 2, 1]]}),
    ],
)
def test_n5_conventions(describe, ramp, own, group):
    write_volume("s.n5/raw/s0", ramp())
    path = Path("s.n5/raw/s0/attributes.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    Path("s.n5/raw/attributes.json").write_text(json.dumps(group))
    assert describe("s.n5")["voxel_size"] == describe("s.n5/raw/s0")["voxel_size"] == [40, 4, 5]


def test_mrc_big_endian_and_transposed(ramp):
    with mrcfile.new("v.mrc", ramp(dtype=">i2").swapaxes(1, 2)) as file:
        file.header.mapc, file.header.mapr = 2, 1
    np.testing.assert_array_equal(read_volume("v.mrc"), ramp())


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "uint32", "uint64", "float32", "float64"])
def test_a_raw_tensor_that_states_no_type(cli, ramp, dtype):
    ramp(dtype=dtype).tofile("v.image")
    np.array([7, 6, 5], "<u4").tofile("v.image.size")
    assert f"Reading it as {dtype}" in cli("describe", "v.image").stderr
    np.testing.assert_array_equal(read_volume("v.image"), ramp(dtype=dtype))
    signed = f"int{8 * np.dtype(dtype).itemsize}"
    assert read_volume("v.image", input_dtype=signed).dtype == signed


def test_one_voxel_size_in_every_format_and_a_notice_for_none(cli, describe, ramp):
    np.save("v.npy", ramp())
    assert "no voxel size" in cli("convert", "v.npy", "unknown.zarr").stderr
    assert describe("unknown.zarr")["voxel_size"] is None
    cli("convert", "v.npy", "a.zarr", "--zarr-format", "2", "--voxel-size", "40,4,5")
    chain = [
        "a.zarr",
        "b.zarr",
        "c.n5/v",
        "d.tif",
        "e.ome.tif",
        "f.mrc",
        "g.precomputed",
        "h/",
        "i.raw",
        "j.h5",
    ]
    for source, target in itertools.pairwise(chain):
        cli("convert", source, target)
        assert describe(target)["voxel_size"] == [40, 4, 5]
