"""`volnet convert`: regions, types, joins, means and layouts."""

import itertools
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import tifffile
from volumes.listing import entries

import volnet
from volnet import InputError, read_volume, write_volume
from volnet.jobs import copying
from volnet.volumes import ArrayVolume
from volnet.volumes.combine import cast
from volnet.volumes.options import DTYPES

ZYX = [[-1, 0, 0], [0, -1, 0], [0, 0, -1]]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(copying, "BLOCK_BYTES", 100)


def test_a_region_keeps_its_place(cli, describe, ramp):
    write_volume("in.h5", ramp(), voxel_size=(40, 4, 5), offset=(400, 0, 10))
    cli("convert", "in.h5", "part.zarr", "--region", "1:4,2:,:5", "--chunks", "2,3,4")
    cli("convert", "in.h5", "same.npy", "--region-of", "part.zarr")
    for name in ("part.zarr", "same.npy"):
        np.testing.assert_array_equal(read_volume(name), ramp()[1:4, 2:, :5])
        assert describe(name)["offset"] == [440, 8, 10]
    assert describe("part.zarr")["chunks"] == [2, 3, 4]


def test_sections_become_deep_chunks_through_a_flat_copy(ramp, monkeypatch):
    monkeypatch.setattr(copying, "LARGEST_BLOCK_BYTES", 100)
    tifffile.imwrite("in.tif", ramp(), compression="zlib")
    tasks = set()
    volnet.convert("in.tif", "out.zarr", chunks=(5, 2, 2), progress=lambda update: tasks.add(update.task))
    np.testing.assert_array_equal(read_volume("out.zarr"), ramp())
    assert (tasks, entries()) == ({"Unpacking", "Converting"}, ["in.tif", "out.zarr"])


def test_a_cast_keeps_the_exact_value_or_is_refused():
    edges = [
        sign * 2**bits + step
        for bits in (0, 7, 8, 11, 15, 16, 24, 31, 32, 53, 63, 64)
        for sign in (1, -1)
        for step in (-1, 0, 1)
    ]

    def holds(dtype, value):
        if dtype.kind != "f":
            return np.iinfo(dtype).min <= value <= np.iinfo(dtype).max
        return abs(value) <= float(np.finfo(dtype).max) and Fraction(float(dtype.type(value))) == value

    for old, new in itertools.permutations(map(np.dtype, DTYPES), 2):
        if (old, new) == ("float32", "float16"):
            continue  # rounds, as the next test shows
        for value in (value for value in edges if holds(old, value)):
            view = cast(ArrayVolume(np.array([[value]], old)), new)
            if holds(new, value):
                assert view.read().item() == value
            else:
                with pytest.raises(InputError):
                    view.read()


def test_floats_round_to_shorter_floats_only(cli, refused):
    np.save("v.npy", np.array([[0.1, 2049, np.nan]], "float32"))
    cli("convert", "v.npy", "short.npy", "--dtype", "float16")
    np.testing.assert_array_equal(read_volume("short.npy"), np.array([[[0.1, 2048, np.nan]]], "float16"))
    assert "at z,y,x = 0,0,0, which int32 cannot" in refused("convert", "v.npy", "o.npy", "--dtype", "int32")
    np.save("v.npy", np.array([[1, 1e6]], "float32"))
    assert "wider --dtype" in refused("convert", "v.npy", "o.npy", "--dtype", "float16")


def test_a_corrected_command_needs_no_overwrite_after_a_refused_value(cli, refused, ramp):
    np.save("v.npy", ramp() * 2)
    assert "holds 256 at z,y,x = 3,0,2" in refused("convert", "v.npy", "o.h5", "--dtype", "uint8")
    cli("convert", "v.npy", "o.h5", "--dtype", "int16")


@pytest.mark.parametrize("axis", "czyx")
def test_concat(cli, ramp, axis):
    whole, at = ramp((4, 5, 6, 7)), "czyx".index(axis)
    for name, part in zip(("a.h5", "b.npy", "c.zarr"), np.split(whole, [1, 3], at), strict=True):
        write_volume(name, part)
    cli("convert", "a.h5", "b.npy", "c.zarr", "all.h5", "--concat", axis)
    np.testing.assert_array_equal(read_volume("all.h5"), whole)


def test_mean_brings_layouts_and_types_together(cli, describe):
    a, b = np.random.default_rng(0).integers(0, 256, (2, 3, 4, 5, 6), "uint8")
    write_volume("a.h5", a, offsets=ZYX)
    write_volume("b.h5", b, offsets=ZYX)
    cli("convert", "b.h5", "b.raw", "--dtype", "float32")
    cli("convert", "a.h5", "b.h5", "bytes.h5", "--mean")
    np.testing.assert_array_equal(read_volume("bytes.h5"), np.rint(a / 2 + b / 2))
    cli("convert", "a.h5", "b.raw", "floats.h5", "--mean", "--dtype", "float32")
    np.testing.assert_allclose(read_volume("floats.h5"), (a / 2 + b / 2) / 255, atol=1e-6)
    assert describe("floats.h5")["attrs"]["offsets"] == ZYX


def test_the_input_that_does_not_fit_is_named(refused, ramp):
    write_volume("a.h5", ramp(), voxel_size=4)
    write_volume("shape.h5", ramp((5, 6, 8)))
    write_volume("type.h5", ramp(dtype="int16"))
    write_volume("size.h5", ramp(), voxel_size=8)
    for odd, message in {"shape": "is 5 x 6 x 8", "type": "holds int16", "size": "has voxels of 8"}.items():
        for how in (["--mean"], ["--concat", "z"]):
            assert f"{odd}.h5 {message}" in refused("convert", "a.h5", "a.h5", f"{odd}.h5", "o.h5", *how)
    assert "--concat" in refused("convert", "a.h5", "a.h5", "o.h5")


def test_layouts(cli, describe):
    ours = volnet.affinities_from_labels(np.random.default_rng(0).integers(1, 3, (4, 5, 6))).astype("float32")
    write_volume("ours.h5", ours, offsets=ZYX)
    cli("convert", "ours.h5", "znn.bin")
    np.testing.assert_array_equal(np.fromfile("znn.bin", "<f4").reshape(ours.shape), ours[::-1])
    cli("convert", "znn.bin", "again.h5")
    np.testing.assert_array_equal(read_volume("again.h5"), ours)
    Path("znn.bin.json").unlink()
    assert "--layout znn" in cli("convert", "znn.bin", "as_it_is.h5").stderr
    cli("convert", "znn.bin", "elf.zarr", "--layout", "znn", "--to-layout", "elf")
    np.testing.assert_array_equal(read_volume("elf.zarr"), 1 - ours)
    cli("convert", "elf.zarr", "back.n5", "--to-layout", "volnet", "--dtype", "uint8")
    np.testing.assert_array_equal(read_volume("back.n5"), ours * 255)
    assert describe("back.n5")["attrs"] == {"offsets": ZYX}


def test_describe_shows_the_facts(cli):
    write_volume(
        "v.h5", np.array([[[0.5, np.nan, -2]]]), voxel_size=(40, 4, 4), offset=(1234567, 0, 0), chunks=1
    )
    shown = " ".join(cli("describe", "v.h5").stdout.split())
    for fact in (
        "1 x 1 x 3",
        "float64",
        "40 x 4 x 4 nm",
        "1234567, 0, 0 nm",
        "chunks 1 x 1 x 1",
        "-2 to 0.5, and 1 NaN",
    ):
        assert fact in shown


def test_neither_command_imports_torch(imports_torch, ramp):
    write_volume("v.h5", ramp((3, 2, 2, 2), "uint8"), offsets=ZYX)
    assert not imports_torch("convert", "v.h5", "v.raw")
    assert not imports_torch("describe", "v.raw")
