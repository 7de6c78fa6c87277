"""Each format reads as the program that wrote it reads it."""

import json
import re
import shlex
from pathlib import Path

import h5py
import mrcfile
import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from volnet import convert, read_volume, write_volume
from volnet.geometry import Box
from volnet.volumes import as_labels, open_volume, resolve_region

BYTES = (np.arange(210).reshape(5, 6, 7) + 30).astype("uint8")


@pytest.mark.parametrize(
    ("stored", "flags", "header", "expected"),
    [
        (BYTES ^ 128, 1, {}, BYTES),
        (BYTES, 0, {}, BYTES),
        (BYTES, None, {"dmin": 30, "dmax": 239}, BYTES),
        (BYTES, None, {"dmin": 0, "dmax": 0, "nversion": 0}, BYTES),
        (BYTES, None, {"nversion": 0}, BYTES.view("int8")),
        (BYTES, None, {"dmin": 0, "dmax": -1}, BYTES.view("int8")),
    ],
)
def test_mrc_bytes(stored, flags, header, expected):
    with mrcfile.new("v.mrc", stored.view("int8")) as file:
        for key, value in header.items():
            file.header[key] = value
    if flags is not None:
        with Path("v.mrc").open("r+b") as file:
            file.seek(152)
            file.write(b"IMOD" + flags.to_bytes(4, "little"))
    np.testing.assert_array_equal(read_volume("v.mrc"), expected, strict=True)
    np.testing.assert_array_equal(read_volume("v.mrc", input_dtype="int8"), stored.view("int8"))
    np.testing.assert_array_equal(read_volume("v.mrc", input_dtype="uint8"), BYTES)


@pytest.mark.parametrize(("size", "offset"), [(0, [1, 2, 3]), (1, [1, 2, 3]), (40, [4, 8, 12])])
def test_mrc_start(describe, size, offset):
    with mrcfile.new("v.mrc", BYTES.astype("int16")) as file:
        file.voxel_size, file.nstart = size, (3, 2, 1)
    assert describe("v.mrc")["offset"] == offset


BDV_XML = """<SpimData><SequenceDescription><ViewSetups>
<ViewSetup><id>1</id><voxelSize><unit>nm</unit><size>1 1 1</size></voxelSize></ViewSetup>
<ViewSetup><id>0</id><voxelSize><unit>µm</unit><size>0.005 0.004 0.04</size></voxelSize></ViewSetup>
</ViewSetups></SequenceDescription></SpimData>"""


def test_bigdataviewer_hdf5(describe):
    data = BYTES.astype("uint16") * 257
    with h5py.File("v.h5", "w") as file:
        file["s00/resolutions"], file["s00/subdivisions"] = [[1.0, 1, 1], [2, 2, 1]], [[8, 8, 8]] * 2
        file["t00000/s00/0/cells"], file["t00000/s00/1/cells"] = data.view("int16"), BYTES[:, ::2, ::2]
    np.testing.assert_array_equal(read_volume("v.h5"), data, strict=True)
    Path("v.xml").write_text(BDV_XML, encoding="utf-8")
    assert describe("v.h5")["voxel_size"] == [40, 4, 5]
    assert describe("v.h5:/t00000/s00/1/cells")["voxel_size"] == [40, 8, 10]
    with h5py.File("v.h5", "a") as file:
        file["s00"].attrs["dataType"] = "int16"
    assert read_volume("v.h5").dtype == "int16"


def n5(folder, array, **attrs):
    """One raw block, by the specification."""
    own = {"dimensions": array.shape[::-1], "blockSize": array.shape[::-1], "dataType": "uint8"}
    block = Path(folder, *"0" * array.ndim)
    block.parent.mkdir(parents=True)
    Path(folder, "attributes.json").write_text(json.dumps(own | {"compression": {"type": "raw"}} | attrs))
    block.write_bytes(np.array([array.ndim, *array.shape[::-1]], ">u4").tobytes() + array.tobytes())


def test_bigdataviewer_n5(describe):
    n5("v.n5/setup0/timepoint0/s0", BYTES)
    n5("v.n5/setup0/timepoint0/s1", BYTES[:, ::2, ::2])
    Path("v.n5/setup0/attributes.json").write_text('{"downsamplingFactors": [[1, 1, 1], [2, 2, 1]]}')
    Path("v.n5/setup0/timepoint0/attributes.json").write_text('{"resolution": [0.005, 0.004, 0.04]}')
    assert describe("v.n5")["voxel_size"] is None
    Path("v.xml").write_text(BDV_XML, encoding="utf-8")
    assert describe("v.n5")["voxel_size"] == [40, 4, 5]
    assert describe("v.n5/setup0/timepoint0/s1")["voxel_size"] == [40, 8, 10]


def test_n5_viewer_takes_defaults_from_the_root(describe):
    for level in range(3):
        n5(f"v.n5/c0/s{level}", BYTES)
    root = {"scales": [[1, 1, 1], [2, 2, 1]], "pixelResolution": {"unit": "um", "dimensions": [0.5, 0.4, 2]}}
    Path("v.n5/attributes.json").write_text(json.dumps(root))
    sizes = [describe(f"v.n5/c0/s{level}")["voxel_size"] for level in range(3)]
    assert sizes == [[2000, 400, 500], [2000, 800, 1000], None]


@pytest.mark.parametrize("stated", [{}, {"order": "C"}, {"order": "F"}, {"ordering": "F"}], ids=str)
def test_cosems_transform_places_voxel_centres(stated):
    def save(folder, array, scale, translate):
        lists = {"axes": list("zyx"), "units": ["nm"] * 3, "scale": scale, "translate": translate}
        step = -1 if "F" in stated.values() else 1
        n5(folder, array, transform=stated | {key: values[::step] for key, values in lists.items()})

    save("v.n5/raw", np.zeros((8, 16, 20), "uint8"), [40, 4, 5], [0, 0, 0])
    # Its first voxel covers the voxels 2:4, 4:8 and 8:12, whose middle lies at 2.5, 5.5 and 9.5.
    save("v.n5/mask", np.ones((1, 2, 3), "uint8"), [80, 16, 20], [100, 22, 47.5])
    with open_volume("v.n5/raw") as raw:
        assert (raw.info.shape, raw.info.voxel_size) == ((8, 16, 20), (40, 4, 5))
        assert str(resolve_region(raw, region_of="v.n5/mask")) == "2:4,4:12,8:20"


@pytest.mark.parametrize("container", ["v.n5", "v.zarr", "v.h5"])
@pytest.mark.parametrize("counts", [(1, 5, 2), (1, 1, 2), (1, 5, 1), (3, 5, 2), (3, 1, 1)], ids=str)
def test_fijis_export(describe, refused, ramp, container, counts):
    whole = ramp((*counts, 6, 7), "uint8")
    attrs = dict(zip(("numFrames", "numSlices", "numChannels"), counts, strict=True))
    attrs |= {
        "pixelWidth": 0.005,
        "pixelHeight": 0.004,
        "pixelDepth": 0.04,
        "pixelUnit": "micron",
        "xOrigin": -2,
    }
    if container == "v.n5":
        n5(container, whole.squeeze(), **attrs)
    elif container == "v.zarr":
        zarr.create_array(container, data=whole.squeeze(), attributes=attrs)
    else:
        with h5py.File(container, "w") as file:
            file.create_dataset("v", data=whole.squeeze()).attrs.update(attrs)
    if counts[0] > 1:
        assert "@t=0" in refused("describe", container)
    name = f"{container}@t={counts[0] - 1}"
    expected = whole[-1].swapaxes(0, 1)
    np.testing.assert_array_equal(read_volume(name), expected if counts[2] > 1 else expected[0])
    assert (describe(name)["voxel_size"][1:], describe(name)["offset"]) == ([4, 5], [0, 0, 10])
    assert "time point(s)" in refused("describe", f"{container}@t=3")


def test_imaris(describe):
    def note(item, **values):
        item.attrs.update({key: np.frombuffer(str(value).encode(), "S1") for key, value in values.items()})

    with h5py.File("v.ims", "w") as file:
        for level, data in enumerate([BYTES[:4, :, :6], BYTES[:4, ::2, :6:2]]):
            group = file.create_group(f"DataSet/ResolutionLevel {level}/TimePoint 0/Channel 0")
            group["Data"] = np.pad(data, [(0, 8 - size) for size in data.shape])
            note(group, **{f"ImageSize{axis}": size for axis, size in zip("ZYX", data.shape, strict=True)})
        file["Thumbnail/Data"] = BYTES[0]
        ends = {"ExtMin0": 1, "ExtMax0": 4, "ExtMin1": 0, "ExtMax1": 2.4, "ExtMin2": -2, "ExtMax2": 6}
        note(file.create_group("DataSetInfo/Image"), Unit="um", **ends)
    np.testing.assert_array_equal(read_volume("v.ims"), BYTES[:4, :, :6])
    assert (describe("v.ims")["voxel_size"], describe("v.ims")["offset"]) == (
        [2000, 400, 500],
        [-2000, 0, 1000],
    )
    assert describe("v.ims:/DataSet/ResolutionLevel 1/TimePoint 0/Channel 0")["voxel_size"] == [
        2000,
        800,
        1000,
    ]


def ome(folder, shape, size, centre):
    steps = [{"type": "scale", "scale": list(size)}]
    steps += [] if centre is None else [{"type": "translation", "translation": list(centre)}]
    axes = [{"name": name, "type": "space", "unit": "nanometer"} for name in "zyx"]
    multiscale = {"axes": axes, "datasets": [{"path": "0", "coordinateTransformations": steps}]}
    group = zarr.open_group(folder, mode="w", attributes={"ome": {"multiscales": [multiscale]}})
    group["0"] = np.ones(shape, "uint8")


def region_of(image, part):
    with open_volume(image) as volume:
        return resolve_region(volume, None, part)


def translations(folder):
    levels = zarr.open_group(folder).attrs["ome"]["multiscales"][0]["datasets"]
    return [level["coordinateTransformations"][1]["translation"] for level in levels]


@given(
    st.tuples(*[st.integers(1, 4)] * 3), st.tuples(*[st.integers(0, 9)] * 3), st.sampled_from([0, 2, -7.5])
)
def test_ome_translations_place_centres(factor, start, first):
    size = np.array([40.0, 4, 5])
    ome("raw.zarr", (20, 20, 20), size, [first] * 3)
    ome("mask.zarr", (1, 2, 2), size * factor, first + size * (start + (np.array(factor) - 1) / 2))
    assert region_of("raw.zarr", "mask.zarr") == Box.of(np.multiply((1, 2, 2), factor), start)


def test_an_ome_image_keeps_its_place_through_other_formats(cli):
    ome("raw.zarr", (24, 24, 24), [4] * 3, None)
    ome("mask.zarr", (4, 4, 4), [16] * 3, [22] * 3)
    write_volume("raw.h5", np.ones((24, 24, 24), "uint8"), voxel_size=4)
    convert("mask.zarr", "part.tif", region="1:,1:,1:")
    cli("convert", "part.tif", "part.zarr", "--pyramid", "--chunks", 2)
    assert translations("part.zarr") == [[38] * 3, [46] * 3]
    for raw in ("raw.zarr", "raw.h5"):
        for part, side in (("part.tif", 12), ("part.zarr", 12), ("part.zarr/1", 16)):
            assert region_of(raw, part) == Box.of((side,) * 3, 8)
    convert("part.zarr/1", "level.zarr")
    assert translations("level.zarr") == [[46] * 3]
    assert region_of("raw.zarr", "level.zarr") == Box.of((16,) * 3, 8)


def test_offsets_of_other_formats_mean_the_same_in_zarr():
    ome("foreign.zarr", (24, 24, 24), [4] * 3, [0] * 3)
    write_volume("raw.zarr", np.ones((24, 24, 24), "uint8"), voxel_size=4)
    for mask in ("mask.h5", "mask.zarr"):
        write_volume(mask, np.ones((1, 1, 1), "uint8"), voxel_size=32, offset=(32, 32, 32))
        assert region_of("raw.zarr", mask) == region_of("foreign.zarr", mask) == Box.of((8, 8, 8), 8)


def test_a_region_that_reaches_outside(cli, refused):
    write_volume("v.h5", BYTES, voxel_size=4)
    write_volume("off.h5", BYTES[:2], voxel_size=4, offset=(16, 0, 0))
    write_volume("coarse.h5", BYTES[:1, :3, :4], voxel_size=8, offset=(0, 0, 0))
    advice = re.search(r"--region \S+", refused("convert", "v.h5", "o.h5", "--region-of", "off.h5"))[0]
    cli("convert", "v.h5", "o.h5", *advice.split())
    np.testing.assert_array_equal(read_volume("o.h5"), BYTES[4:])
    assert region_of("v.h5", "coarse.h5") == Box.of((2, 6, 7))


def test_channels_last_must_be_named(cli, refused, ramp):
    np.save("v.npy", ramp((5, 6, 7, 3)))
    assert "--axes zyxc" in refused("convert", "v.npy", "o.h5")
    assert "--axes zyxc" in cli("describe", "v.npy").stderr
    np.testing.assert_array_equal(read_volume("v.npy", axes="zyxc"), np.moveaxis(ramp((5, 6, 7, 3)), 3, 0))
    np.testing.assert_array_equal(read_volume("v.npy", axes="czyx"), ramp((5, 6, 7, 3)))


@pytest.mark.parametrize(
    "patterns",
    [
        ("em{:02}.tif", "em{:02}_masks.tif"),
        ("{}.png", "{}.tiff"),
        ("Run2_c0_z{}.TIF", "Run2_c1_z{}.TIF"),
        ("z{}_ch0 [a].png", "z{}_ch1 [a].png", "z{}_ch10 [a].png"),
        tuple(f"t{time}_z{{}}.png" for time in range(6)),
    ],
    ids=lambda patterns: patterns[0],
)
def test_each_suggested_glob_picks_one_series(refused, patterns):
    Path("s").mkdir()
    for number, pattern in enumerate(patterns):
        for z, section in enumerate(BYTES + number):
            Image.fromarray(section).save(Path("s", pattern.format(z + 8)))
    for name in ("s", "s/*"):
        globs = [shlex.split(line)[0] for line in refused("describe", name).splitlines()[1:]]
        for number, glob in zip(range(len(patterns)), globs, strict=True):
            np.testing.assert_array_equal(read_volume(glob), BYTES + number)


def test_a_glob_stacks_what_a_folder_does_not(refused):
    for folder, names in (("a", ["raw", "truth"]), ("b", ["0", "1_fixed", "2"])):
        Path(folder).mkdir()
        for name, section in zip(names, BYTES, strict=False):
            Image.fromarray(section).save(f"{folder}/{name}.png")
        refused("describe", folder)
        np.testing.assert_array_equal(read_volume(f"{folder}/*"), BYTES[: len(names)])
    np.testing.assert_array_equal(read_volume("b/[0].png"), BYTES[:1])


@pytest.mark.parametrize("name", ["v[1].zarr", "v[1].h5", "v[1].tif", "v[1]", "s/v[1]_*.png"])
def test_square_brackets(name):
    write_volume("v1.tif", BYTES + 1)
    convert("v1.tif", "in[1].npy")
    convert("in[1].npy", name)
    np.testing.assert_array_equal(read_volume(name), BYTES + 1)
    assert Path(name).exists() or "*" in name


@pytest.mark.parametrize("options", [{"imagej": True}, {"ome": True}, {}], ids=str)
def test_slices_that_kept_their_stacks_description(options):
    tifffile.imwrite("v.tif", BYTES, metadata={"axes": "ZYX"}, **options)
    Path("s").mkdir()
    for z, section in enumerate(BYTES):
        tifffile.imwrite(f"s/{z}.tif", section, description=tifffile.tiffcomment("v.tif"), metadata=None)
    np.testing.assert_array_equal(read_volume("s"), BYTES)


def test_what_is_transparent_is_0():
    indexed = Image.fromarray(np.array([[0, 1, 2]], "uint8"))
    indexed.putpalette([255, 0, 0, 0, 255, 0, 0, 0, 255])
    indexed.save("p.png", transparency=2)
    Image.fromarray(np.array([[[7, 255], [255, 0]]], "uint8")).save("la.png")
    assert (read_volume("p.png").tolist(), read_volume("la.png").tolist()) == ([[[2, 1, 0]]], [[[7, 0]]])


def test_imagejs_signed_integers():
    signed = BYTES.astype("int16") - 100
    stored = (signed.astype(int) + 32768).astype("uint16")
    stated = {"axes": "ZYX", "cf": 0, "c0": -32768.0, "c1": 1.0}
    tifffile.imwrite("v.tif", stored, imagej=True, byteorder=">", metadata=stated)
    np.testing.assert_array_equal(read_volume("v.tif"), signed, strict=True)
    np.testing.assert_array_equal(read_volume("v.tif", input_dtype="uint16"), stored)


@pytest.mark.parametrize("optimised", [False, True])
def test_slices_with_palettes(optimised):
    Path("s").mkdir()
    ids, colours = np.array([[0, 1, 2]], "uint8"), np.array([[0, 0, 0], [9, 0, 0], [0, 0, 7]], "uint8")
    for z, order in enumerate(np.array([[0, 1, 2], [0, 2, 1] if optimised else [0, 1, 2]], "uint8")):
        picture = Image.fromarray(order[ids])
        picture.putpalette(colours[order].tobytes())
        picture.save(f"s/{z}.png")
    with open_volume("s") as volume:
        first, second = as_labels(volume).read()[:, 0].tolist()
    assert first == second == ([0, 9 << 16, 7] if optimised else [0, 1, 2])
