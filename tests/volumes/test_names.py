from pathlib import Path

import numpy as np
import pytest

from volnet import read_volume, write_volume
from volnet.volumes import output_format, parse_name, relative_name


@pytest.mark.parametrize(
    ("text", "location", "dataset", "channels"),
    [
        ("em.h5", "em.h5", None, None),
        ("em.H5:raw/", "em.H5", "/raw", None),
        ("em.h5:/a:b/c.h5@c=1", "em.h5", "/a:b/c.h5", slice(1, 2)),
        ("12:30/em.hdf5:/raw@c=:3", "12:30/em.hdf5", "/raw", slice(0, 3)),
        (r"C:\data\em.h5:/raw", r"C:\data\em.h5", "/raw", None),
        ("C:/data/stack.tif", "C:/data/stack.tif", None, None),
        ("run@c=2/em.tif", "run@c=2/em.tif", None, None),
        ("s.zarr:/raw", "s.zarr/raw", None, None),
        ("n5://gs://bucket/s/@c=0", "gs://bucket/s", None, slice(0, 1)),
    ],
)
def test_parts(text, location, dataset, channels):
    name = parse_name(text)
    assert (name.location, name.dataset, name.channels) == (location, dataset, channels)


def test_what_exists_is_meant_whatever_its_name(ramp):
    for name in ("v.h5:x.npy", "v@c=1"):
        with Path(name).open("wb") as file:
            np.save(file, ramp())
        np.testing.assert_array_equal(read_volume(name), ramp())
    write_volume("v.h5:/a/b", ramp())
    np.testing.assert_array_equal(read_volume("v.h5/a/b"), ramp())
    Path("v.h5").rename("project.ilp")
    np.testing.assert_array_equal(read_volume("project.ilp:/a/b"), ramp())


def test_the_format_of_an_output():
    names = {
        "a.BIN": "raw",
        "a.ome.zarr/labels/x": "zarr",
        "a.zarr/b.h5": "hdf5",
        "a": "slices",
        "a.b/": "slices",
    }
    assert {name: output_format(name).name for name in names} == names


def test_names_relative_to_a_folder():
    moved = {"em.h5:/raw@c=0": "specs/em.h5:/raw@c=0", "precomputed://layer": "precomputed://specs/layer"}
    kept = {name: name for name in ("/data/em.h5:/raw", "~/em.tif", "zarr://s3://bucket/em")}
    assert {name: relative_name(name, "specs") for name in moved | kept} == moved | kept
