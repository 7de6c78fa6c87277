"""Reading each time point of a series, and writing labels with a time axis."""

import h5py
import numpy as np
import pytest
import tifffile
import zarr

from volnet import convert
from volnet.errors import InputError
from volnet.jobs.copying import copy_volume
from volnet.volumes import ArrayVolume, WriteOptions, open_volume
from volnet.volumes.time_series import open_series, stacked_in_time

SERIES = np.arange(3 * 2 * 4 * 5 * 7, dtype=np.uint16).reshape(3, 2, 4, 5, 7)  # t, c, z, y, x


def save_imagej(path):
    tifffile.imwrite(path, SERIES.swapaxes(1, 2), imagej=True, metadata={"axes": "TZCYX"})


def save_ome(path):
    tifffile.imwrite(path, SERIES, ome=True, metadata={"axes": "TCZYX"}, compression="zlib")


def save_hdf5(path):
    with h5py.File(path, "w") as file:
        file["raw"] = SERIES
        file["raw"].attrs["axis_names"] = list("tczyx")


@pytest.mark.parametrize("name, save", [("a.tif", save_imagej), ("a.ome.tif", save_ome), ("a.h5", save_hdf5)])
def test_each_time_point_is_a_volume(tmp_path, name, save):
    save(path := tmp_path / name)
    with open_series(path) as frames:
        for frame, expected in zip(frames, SERIES, strict=True):
            with frame, open_volume(frame.name) as alone:
                np.testing.assert_array_equal(frame.read(), expected)
                assert frame.identity() == alone.identity()
    with open_series(f"{path}@c=1") as frames:
        np.testing.assert_array_equal([frame.read() for frame in frames], SERIES[:, 1])
    with open_series(f"{path}@t=2@c=0") as frames:
        np.testing.assert_array_equal([frame.read() for frame in frames], SERIES[2:, 0])


def test_a_stack_is_one_time_point(tmp_path):
    np.save(path := tmp_path / "a.npy", SERIES[0, 0])
    with open_series(path) as (frame,), open_volume(path) as alone:
        assert (frame.name, frame.identity()) == (alone.name, alone.identity())


def in_time(labels):
    return stacked_in_time([ArrayVolume(each, voxel_size=(40, 4, 5), offset=(80, 8, 5)) for each in labels])


@pytest.mark.parametrize("depth", [1, 4])
@pytest.mark.parametrize(
    "name, dtype, options",
    [
        ("a.tif", "uint32", {}),
        ("a.tif", "uint16", {"compression": "gzip"}),
        ("a.tif", "uint64", {}),
        ("a.ome.tif", "uint32", {}),
        ("a.h5", "uint32", {"compression": "none"}),
        ("a.h5", "uint32", {"chunks": (3, 2, 4), "compression": "gzip"}),
        ("a.zarr", "uint32", {"chunks": (3, 2, 4), "pyramid": True}),
        ("a.zarr", "uint32", {"zarr_shards": (3, 4, 4)}),
        ("a.zarr", "uint64", {"zarr_format": 2}),
    ],
)
def test_labels_are_written_with_a_time_axis(tmp_path, name, dtype, options, depth):
    labels, path = SERIES[:, 0, :depth].astype(dtype), tmp_path / name
    copy_volume(in_time(labels), path, WriteOptions(**options))
    read = {".tif": tifffile.imread, ".h5": lambda path: h5py.File(path)["main"][:]}
    stored = read.get(path.suffix, lambda path: zarr.open_array(path / "0")[:])(path)
    np.testing.assert_array_equal(stored.squeeze(), labels.squeeze(), strict=True)
    with open_series(path) as frames:
        np.testing.assert_array_equal([frame.read() for frame in frames], labels)
        info = frames[2].info
    assert (info.voxel_size, info.offset, info.attrs) == ((40, 4, 5), (80, 8, 5), {})
    convert(f"{path}@t=1", tmp_path / "one.npy")
    np.testing.assert_array_equal(np.load(tmp_path / "one.npy"), labels[1])


def test_a_pyramid_keeps_the_time_points_apart(tmp_path):
    labels = np.ones((3, 4, 8, 8), np.uint32) * np.uint32([3, 50, 7])[:, None, None, None]
    copy_volume(in_time(labels), tmp_path / "a.zarr", WriteOptions(chunks=(4, 4, 4), pyramid=True))
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "a.zarr/1")[:], labels[..., ::2, ::2])


@pytest.mark.parametrize("name", ["a.npy", "a.n5", "a.mrc", "slices/"])
def test_a_format_without_time_is_refused(tmp_path, name):
    with pytest.raises(InputError, match="time axis"):
        copy_volume(in_time(SERIES[:, 0]), f"{tmp_path}/{name}")
    assert not list(tmp_path.iterdir())
