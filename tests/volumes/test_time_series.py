"""Reading each time point of a series, and writing labels with a time axis."""

import h5py
import numpy as np
import pytest
import tifffile

from volnet.volumes import open_volume
from volnet.volumes.time_series import open_series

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
