"""A format is one `Format` in the registry: nothing else has to know of it."""

import shutil

import numpy as np
import pytest

from volnet import read_volume
from volnet.volumes import formats
from volnet.volumes.cutting import chunks_in
from volnet.volumes.flat import FlatArray
from volnet.volumes.formats.sidecar import SidecarWriter, read_sidecar


def read(name, options):
    shape = np.fromfile(name.path, "<u4", 3, offset=4).tolist()
    return FlatArray(name.path, shape, np.dtype("<u2"), 16).source("zyx", record=read_sidecar(name.path))


class Writer(SidecarWriter):
    title = "a .vol file"
    dtypes = ("uint16",)

    def create(self):
        self.staged.write_bytes(b"VOL1" + np.array(self.info.shape, "<u4").tobytes())

    def data_offset(self):
        return 16


@pytest.fixture
def added(monkeypatch):
    def add(**fields):
        format = formats.Format("vol", read, suffixes=(".vol",), marks=[(0, b"VOL1")], **fields)
        monkeypatch.setitem(formats.known(), "vol", format)

    return add


def test_a_new_format_is_written_read_and_recognised(added, cli, describe, refused, ramp):
    added(writer=Writer, side_files=lambda path: [path.with_name("v.npy")])
    np.save("v.npy", ramp())
    cli("convert", "v.npy", "v.vol", "--voxel-size", "40,4,4")
    cli("convert", "v.vol", "back.h5")
    np.testing.assert_array_equal(read_volume("back.h5"), ramp())
    assert describe("back.h5")["voxel_size"] == [40, 4, 4]
    assert describe(shutil.copy("v.vol", "no_ending"))["format"] == "vol"
    assert "is also the input" in refused("convert", "v.vol", "v.npy", "--overwrite")


def test_a_format_needs_no_writer(added, refused, ramp):
    added()
    np.save("v.npy", ramp())
    assert "does not write this format" in refused("convert", "v.npy", "v.vol")


@pytest.mark.parametrize("seed", range(5))
def test_the_chunks_of_a_region_make_it_up(ramp, seed):
    random, array = np.random.default_rng(seed), ramp((3, 5, 7, 11))
    steps = random.integers(1, 6, 4).tolist()
    index = tuple(slice(*np.sort(random.choice(size + 1, 2, replace=False))) for size in array.shape)
    found = np.zeros_like(array[index])
    for cell, into, within in chunks_in(index, steps):
        chunk = array[tuple(slice(at * step, (at + 1) * step) for at, step in zip(cell, steps, strict=True))]
        found[into] += chunk[within]
    np.testing.assert_array_equal(found, array[index])
